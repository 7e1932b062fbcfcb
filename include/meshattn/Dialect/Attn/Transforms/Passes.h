//===- Passes.h - Passes of the attn dialect ------------------------------===//

#ifndef MESHATTN_DIALECT_ATTN_TRANSFORMS_PASSES_H
#define MESHATTN_DIALECT_ATTN_TRANSFORMS_PASSES_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace meshattn::attn {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "meshattn/Dialect/Attn/Transforms/Passes.h.inc"

} // namespace meshattn::attn

#endif // MESHATTN_DIALECT_ATTN_TRANSFORMS_PASSES_H
