//===- Matmul.h - The matrix product on mma.sync or FMAs ------------------===//

#ifndef MESHATTN_LIB_TARGET_AMPERE_MATMUL_H
#define MESHATTN_LIB_TARGET_AMPERE_MATMUL_H

#include "Kernels/Matmul/Matmul.h"

namespace meshattn::kernels::gpu {

Resources matmulResources(const MatmulConfig &config);
int64_t matmulBlockCount(const MatmulConfig &config, IntegerLookup integer);
mlir::OwningOpRef<mlir::ModuleOp> generateMatmul(mlir::MLIRContext *context,
                                                 const Kernel &kernel,
                                                 const MatmulConfig &config);

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_AMPERE_MATMUL_H
