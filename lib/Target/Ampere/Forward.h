//===- Forward.h - The forward schedules for GPUs -------------------------===//

#ifndef MESHATTN_LIB_TARGET_AMPERE_FORWARD_H
#define MESHATTN_LIB_TARGET_AMPERE_FORWARD_H

#include "Kernels/Attention/Forward.h"

namespace meshattn::kernels::gpu {

Resources forwardResources(const ForwardConfig &config, const Target &target);

int64_t forwardBlockCount(const ForwardConfig &config, const Target &target,
                          IntegerLookup integer);

/// `kernel` gives the entry point's name and parameters.
mlir::OwningOpRef<mlir::ModuleOp> generateForward(mlir::MLIRContext *context,
                                                  const Kernel &kernel,
                                                  const ForwardConfig &config,
                                                  const Target &target);

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_AMPERE_FORWARD_H
