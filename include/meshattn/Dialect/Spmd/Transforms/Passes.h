//===- Passes.h - Passes of the spmd dialect ------------------------------===//

#ifndef MESHATTN_DIALECT_SPMD_TRANSFORMS_PASSES_H
#define MESHATTN_DIALECT_SPMD_TRANSFORMS_PASSES_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace meshattn::spmd {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "meshattn/Dialect/Spmd/Transforms/Passes.h.inc"

} // namespace meshattn::spmd

#endif // MESHATTN_DIALECT_SPMD_TRANSFORMS_PASSES_H
