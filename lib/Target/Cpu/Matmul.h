//===- Matmul.h - The matrix product on the CPU ---------------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_MATMUL_H
#define MESHATTN_LIB_TARGET_CPU_MATMUL_H

#include "Kernels/Matmul/Matmul.h"

namespace meshattn::kernels::cpu {

Resources matmulResources(const MatmulConfig &config, const Target &target);
int64_t matmulBlockCount(const MatmulConfig &config, IntegerLookup integer);
mlir::OwningOpRef<mlir::ModuleOp> generateMatmul(mlir::MLIRContext *context,
                                                 const Kernel &kernel,
                                                 const MatmulConfig &config,
                                                 const Target &target);

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_MATMUL_H
