//===- Forward.h - The forward schedule for vector units ------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_FORWARD_H
#define MESHATTN_LIB_TARGET_CPU_FORWARD_H

#include "Kernels/Attention/Forward.h"

namespace meshattn::kernels::cpu {

Resources forwardResources(const ForwardConfig &config, const Target &target);

int64_t forwardBlockCount(const ForwardConfig &config, const Target &target,
                          IntegerLookup integer);

/// `kernel` gives the entry point's name and parameters.
mlir::OwningOpRef<mlir::ModuleOp> generateForward(mlir::MLIRContext *context,
                                                  const Kernel &kernel,
                                                  const ForwardConfig &config,
                                                  const Target &target);

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_FORWARD_H
