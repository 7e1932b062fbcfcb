//===- Backward.h - The backward schedule for vector units ----------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_BACKWARD_H
#define MESHATTN_LIB_TARGET_CPU_BACKWARD_H

#include "Kernels/Attention/BackwardConfig.h"

namespace meshattn::kernels::cpu {

Resources backwardResources(const BackwardConfig &config, const Target &target);

int64_t backwardBlockCount(const BackwardConfig &config, const Target &target,
                           IntegerLookup integer);

int64_t backwardPhaseCount(const BackwardConfig &config, const Target &target,
                           IntegerLookup integer);

/// `kernel` gives the entry point's name and parameters.
mlir::OwningOpRef<mlir::ModuleOp> generateBackward(mlir::MLIRContext *context,
                                                   const Kernel &kernel,
                                                   const BackwardConfig &config,
                                                   const Target &target);

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_BACKWARD_H
