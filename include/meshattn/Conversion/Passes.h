//===- Passes.h - Conversions between dialects ----------------------------===//

#ifndef MESHATTN_CONVERSION_PASSES_H
#define MESHATTN_CONVERSION_PASSES_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace meshattn {

/// On an argument or a result: the strides of each device's shard, in elements.
inline constexpr llvm::StringLiteral kStrides = "exec.strides";

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "meshattn/Conversion/Passes.h.inc"

} // namespace meshattn

#endif // MESHATTN_CONVERSION_PASSES_H
