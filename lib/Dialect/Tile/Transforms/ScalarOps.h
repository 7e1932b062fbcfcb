//===- ScalarOps.h - The ops of a user's function, in a kernel ------------===//
//
// A function also runs on padding and on hidden pairs, so every op is total:
// dividing by 0 gives 0, long shifts shift everything out, and conversions to
// integers saturate. An op on f16 or bf16 works in f32 and rounds its result.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_DIALECT_TILE_TRANSFORMS_SCALAROPS_H
#define MESHATTN_LIB_DIALECT_TILE_TRANSFORMS_SCALAROPS_H

#include "Dialect/Tile/Builder/Tiles.h"
#include "llvm/Support/Error.h"

namespace meshattn::kernels {

/// Whether a function may have values of this type.
bool isReplayable(mlir::Type type);

/// Says why, if `replay` cannot take the op.
llvm::Error checkReplayable(mlir::Operation *op);

/// Does what `op` does to scalar `operands`, in arithmetic that every target
/// has.
Expr replay(Emitter &emit, mlir::Operation *op, llvm::ArrayRef<Expr> operands);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_DIALECT_TILE_TRANSFORMS_SCALAROPS_H
