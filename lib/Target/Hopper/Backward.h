//===- Backward.h - The backward kernel for Hopper ------------------------===//

#ifndef MESHATTN_LIB_TARGET_HOPPER_BACKWARD_H
#define MESHATTN_LIB_TARGET_HOPPER_BACKWARD_H

#include "Kernels/Attention/BackwardConfig.h"

namespace meshattn::kernels::gpu::hopper {

// These do the work of the plain kernel's `tunings` and `tuned`.

std::vector<Tuning> backwardTunings(const BackwardConfig &config,
                                    const Target &target);

std::unique_ptr<Kernel>
tuneBackward(const Kernel &plain, const BackwardConfig &config,
             const Tuning &tuning,
             llvm::function_ref<mlir::InFlightDiagnostic()> emitError);

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_BACKWARD_H
