//===- Decode.h - The decode schedule for vector units --------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_DECODE_H
#define MESHATTN_LIB_TARGET_CPU_DECODE_H

#include "Kernels/Attention/Decode.h"

namespace meshattn::kernels::cpu {

Resources decodeResources(const DecodeConfig &config, const Target &target);

int64_t decodeBlockCount(IntegerLookup integer);

/// `kernel` gives the entry point's name and parameters.
mlir::OwningOpRef<mlir::ModuleOp> generateDecode(mlir::MLIRContext *context,
                                                 const Kernel &kernel,
                                                 const DecodeConfig &config,
                                                 const Target &target);

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_DECODE_H
