//===- Backward.h - The backward schedules for GPUs -----------------------===//

#ifndef MESHATTN_LIB_TARGET_AMPERE_BACKWARD_H
#define MESHATTN_LIB_TARGET_AMPERE_BACKWARD_H

#include "Kernels/Attention/Backward.h"

namespace meshattn::kernels::gpu {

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

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_AMPERE_BACKWARD_H
