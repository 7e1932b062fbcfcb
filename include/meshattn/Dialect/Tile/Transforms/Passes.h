//===- Passes.h - Passes on tile programs ---------------------------------===//

#ifndef MESHATTN_DIALECT_TILE_TRANSFORMS_PASSES_H
#define MESHATTN_DIALECT_TILE_TRANSFORMS_PASSES_H

#include "meshattn/Dialect/Tile/IR/Tile.h"
#include "mlir/Pass/Pass.h"

namespace meshattn::tile {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "meshattn/Dialect/Tile/Transforms/Passes.h.inc"

/// A target's choices for one program.
struct Layouts {
  /// How many indices the tiles of a loop have.
  llvm::function_ref<int64_t(mlir::Operation *loop)> size;
  /// The layout of a load's or a product's result, or null for `usual`.
  llvm::function_ref<mlir::Attribute(mlir::Operation *)> of;
  mlir::Attribute usual;
};

/// Gives every tile its sides and its layout. What is computed from a matrix
/// has that one's layout, and a sum has that of the product which adds to it.
void assignLayouts(KernelOp program, const Layouts &layouts);
/// Has `use` take its tile in another layout, through a `tile.convert`.
void convertLayout(mlir::OpOperand &use, mlir::Attribute layout);

} // namespace meshattn::tile

#endif // MESHATTN_DIALECT_TILE_TRANSFORMS_PASSES_H
