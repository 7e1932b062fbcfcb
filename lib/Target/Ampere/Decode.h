//===- Decode.h - The decode kernel's grid on GPUs ------------------------===//

#ifndef MESHATTN_LIB_TARGET_AMPERE_DECODE_H
#define MESHATTN_LIB_TARGET_AMPERE_DECODE_H

#include "Kernels/Attention/Decode.h"

namespace meshattn::kernels::gpu {

Resources decodeResources(const DecodeConfig &config, const Target &target);

int64_t decodeBlockCount(const DecodeConfig &config, const Target &target,
                         IntegerLookup integer);

/// `kernel` gives the entry point's name and parameters.
mlir::OwningOpRef<mlir::ModuleOp> generateDecode(mlir::MLIRContext *context,
                                                 const Kernel &kernel,
                                                 const DecodeConfig &config,
                                                 const Target &target);

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_AMPERE_DECODE_H
