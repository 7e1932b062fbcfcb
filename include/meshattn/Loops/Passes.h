//===- Passes.h - Passes on loop nests ------------------------------------===//

#ifndef MESHATTN_LOOPS_PASSES_H
#define MESHATTN_LOOPS_PASSES_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace meshattn::loops {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "meshattn/Loops/Passes.h.inc"

/// What `--loops-normalize` does, within `root`.
void normalize(mlir::Operation *root);

/// Erases the ops within `root` that have no effect and no use.
void eraseUnused(mlir::Operation *root);

} // namespace meshattn::loops

#endif // MESHATTN_LOOPS_PASSES_H
