//===- Matmul.h - What the matrix product's schedules share ---------------===//
//
//   out[m, n] = sum over k of a[m, k] * b[k, n]
//
// Any sizes and strides give the right result: a declaration only says which
// of them to be fast for. A block or task owns one tile of `out` and takes the
// whole of its sums, so runs are bit-equal. Batches and groups are only ways to
// find that tile, and a schedule sees neither.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_MATMUL_MATMUL_H
#define MESHATTN_LIB_KERNELS_MATMUL_MATMUL_H

#include "Dialect/Tile/Builder/Emit.h"
#include "meshattn/Dialect/Kernel/IR/Declaration.h"

namespace meshattn::kernels {

/// `few_rows` is the faster form up to this `m`.
constexpr int64_t kFewRows = 8;

/// Whether it is f32, f16, bf16 or i8.
bool isMatmulOperand(mlir::Type type);

struct MatmulConfig {
  /// The dimension that `offsets` cuts into groups.
  using Grouped = kernels::Grouped;

  std::string name() const;
  std::vector<Parameter> parameters() const;
  /// The sizes whose product counts the matrices in `out`.
  llvm::SmallVector<std::string> repeats() const;
  /// For tiles of this size.
  int64_t blockCount(IntegerLookup integer, int64_t rows,
                     int64_t columns) const;

  mlir::Type a, b, out;
  bool aTransposed = false, bTransposed = false, fewRows = false;
  int64_t batchDims = 0;
  Grouped grouped = Grouped::No;
};

/// Strides and indices are i64.
struct Matrix {
  Pointer at(Operand row, Operand column) const {
    return first + (row * rowStride + column * columnStride);
  }
  Matrix from(Operand row, Operand column) const {
    return {at(row, column), rowStride, columnStride};
  }
  Matrix transposed() const { return {first, columnStride, rowStride}; }

  Pointer first;
  Expr rowStride, columnStride;
};

/// One tile's own product. Its sizes are i64, and only `depth` may be 0.
struct MatmulTile {
  Matrix a, b, out;
  Expr rows, columns, depth;
};

/// How `out` is cut up. Blocks go down `band` tiles before they go across.
struct MatmulGrid {
  Expr rows, columns;
  int64_t band;
};

/// Which tile a block has, counted in tiles and in the type of the block's
/// number. Where `m` is grouped, `down` also counts slots that have no rows.
struct MatmulPlace {
  Expr down, across;
  /// An index for each of the config's.
  Exprs repeats;
};

/// Where `m` is grouped, the rows from a slot's tile to the end of its group.
struct SlotRows {
  Expr group, isGrouped;
  /// `count` is not positive if the slot has no tile.
  Expr first, count;
};

/// All in i64.
SlotRows rowsOfSlot(const Arguments &arguments, Expr slot, Expr tileRows);
Expr tilesDown(const MatmulConfig &config, const Arguments &arguments,
               Expr tileRows);
MatmulPlace placeOf(const MatmulConfig &config, const Arguments &arguments,
                    const MatmulGrid &grid, Expr block);

/// Runs `body` on the tile of `block`, if it has one.
void withMatmulTile(const MatmulConfig &config, const Arguments &arguments,
                    const MatmulGrid &grid, Expr block,
                    llvm::function_ref<void(const MatmulTile &)> body);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_MATMUL_MATMUL_H
