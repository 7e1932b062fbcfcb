//===- Matmul.h - The matrix product for Hopper ---------------------------===//

#ifndef MESHATTN_LIB_TARGET_HOPPER_MATMUL_H
#define MESHATTN_LIB_TARGET_HOPPER_MATMUL_H

#include "Kernels/Matmul/Matmul.h"

namespace meshattn::kernels::gpu::hopper {

std::vector<Tuning> matmulTunings(const MatmulConfig &config);

/// Returns the kernel, or null after a diagnostic about the tuning.
std::unique_ptr<Kernel> getMatmul(const MatmulConfig &config,
                                  const Tuning &tuning, ErrorEmitter emitError);

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_MATMUL_H
