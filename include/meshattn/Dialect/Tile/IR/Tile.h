//===- Tile.h - The tile dialect ------------------------------------------===//

#ifndef MESHATTN_DIALECT_TILE_IR_TILE_H
#define MESHATTN_DIALECT_TILE_IR_TILE_H

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/BuiltinOps.h"

#include "meshattn/Dialect/Tile/IR/TileDialect.h.inc"
#include "meshattn/Dialect/Tile/IR/TileEnums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "meshattn/Dialect/Tile/IR/TileAttrs.h.inc"
#define GET_TYPEDEF_CLASSES
#include "meshattn/Dialect/Tile/IR/TileTypes.h.inc"
#define GET_OP_CLASSES
#include "meshattn/Dialect/Tile/IR/TileOps.h.inc"

namespace meshattn::tile {

/// Rows and columns, either of which may be dynamic.
using Shape = std::array<int64_t, 2>;

inline bool isTile(mlir::Value value) {
  return mlir::isa<mlir::RankedTensorType>(value.getType());
}
/// A scalar's is 1 by 1.
Shape shapeOf(mlir::Value value);
/// What some tiles and scalars are broadcast to, if they can be.
std::optional<Shape> commonShape(mlir::ValueRange values);
llvm::SmallVector<mlir::Type> elementsOf(mlir::ValueRange tiles);
/// Whether neither side is 1.
inline bool isMatrix(mlir::Value value) {
  return !llvm::is_contained(shapeOf(value), 1);
}
/// Null for a scalar, and for a tile that has none yet.
mlir::Attribute layoutOf(mlir::Value value);
/// The shape of a product, and its depth in each factor.
std::pair<Shape, Shape> sidesOf(DotOp op);

} // namespace meshattn::tile

#endif // MESHATTN_DIALECT_TILE_IR_TILE_H
