//===- Passes.h - Passes of the exec dialect ------------------------------===//

#ifndef MESHATTN_DIALECT_EXEC_TRANSFORMS_PASSES_H
#define MESHATTN_DIALECT_EXEC_TRANSFORMS_PASSES_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace meshattn::exec {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "meshattn/Dialect/Exec/Transforms/Passes.h.inc"

} // namespace meshattn::exec

#endif // MESHATTN_DIALECT_EXEC_TRANSFORMS_PASSES_H
