//===- Patch.h - A warp's part of a block's tile --------------------------===//
//
// The warps of a block form a grid, and the rows and columns of a tile are
// dealt out to them 16 at a time. A warp holds its part as mma.sync and wgmma
// hold their accumulators. Each 8 x 8 square is spread over the lanes like so:
//
//   column   0 1   2 3   4 5   6 7
//   row 0    l0    l1    l2    l3
//   row 1    l4    l5    l6    l7
//   ...
//   row 7    l28   l29   l30   l31
//
// Both instructions can take a left factor in that layout too, so one product's
// result can go into the next without leaving its registers.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_GPU_PATCH_H
#define MESHATTN_LIB_TARGET_GPU_PATCH_H

#include "Target/Gpu/SharedTile.h"
#include "Target/Scope.h"

namespace meshattn::kernels::gpu {

/// The side of a square, and of the 2 x 2 squares that are dealt out together.
constexpr int64_t kSquare = 8;
constexpr int64_t kStep = 16;

/// The rows, or the columns, that fall to one warp.
struct Strip {
  /// How far the `index`th is from the first.
  int64_t offset(int64_t index) const {
    return index / kStep * kStep * ways + index % kStep;
  }

  Expr first;
  /// A multiple of 16, or just 8.
  int64_t count;
  int64_t total, ways;
  /// The greatest `first` of any warp.
  int64_t lastFirst;
  /// How many consecutive ones the lanes share out among themselves.
  int64_t span = kSquare;
};

/// Additions are atomic. Those of pairs take sm_90 and an even width.
enum class Put : uint8_t { Store, Add, AddPairs };

class Patch {
public:
  /// A tile of `rows` by `columns`, over all the warps of `team`. They stand in
  /// `columnWarps` columns.
  Patch(Team team, int64_t rows, int64_t columns, int64_t columnWarps = 1);
  /// For a tile of the program, whose layout is `#tile.mma`.
  Patch(Team team, mlir::Value tile);

  /// The same patch, where a thread holds 4 neighbouring columns of each 16.
  Patch inFours() const;
  /// The same patch, with no columns to spare if it has just 8.
  Patch trimmed() const;

  /// This thread's rows or columns, if the tile's first is `first`.
  Coordinates rows(Expr first) const;
  Coordinates columns(Expr first) const;
  Fragment zeros() const;

  /// Rounds a tile to the type of `target` and stores it there.
  void stage(const Fragment &tile, const SharedTile &target) const;

  // These move a tile between registers and dense f32 rows. The tile's rows are
  // the tokens from `first` on; those from `end` on do not exist.
  Fragment load(const Rows &source, Expr first, Expr end) const;
  /// This one also rounds, if the rows are of another type. If `transposed`,
  /// the tokens are the tile's columns; one instruction then adds to whole
  /// 32-byte sectors, and what it adds to those from `end` on must be zero.
  void store(const Fragment &tile, const Rows &target, Expr first, Expr end,
             Put put = Put::Store, bool transposed = false) const;

  /// Where this thread's first value is, and how far its others are from that.
  Expr row() const { return rowStrip.first + (lane >> 2); }
  Expr column() const { return columnStrip.first + (lane & 3) * neighbours(); }
  int64_t rowOffset(int64_t index) const {
    return rowStrip.offset(index * kSquare);
  }
  int64_t columnOffset(int64_t index) const {
    return columnStrip.offset(index / neighbours() * columnStrip.span +
                              index % neighbours());
  }

  Expr lane;
  Strip rowStrip, columnStrip;

private:
  int64_t neighbours() const { return columnStrip.span / 4; }
};

/// How many of a warp's `count` columns a thread holds.
constexpr unsigned heldColumns(int64_t count) { return count / 4; }

/// Rounds a `Patch`'s tile to f16 or bf16, with two columns in each i32.
Fragment pack(const Fragment &tile, mlir::Type element);

/// A word from each of `count` squares of 16-bit elements in shared memory, or
/// from their transposes. The lanes point to their rows, in order.
Exprs loadMatrices(Pointer row, int64_t count, bool transposes = false);

/// A matrix in shared memory, or its transpose.
struct Factor {
  /// Only a right factor of mma.sync may have another `type` than its tile's,
  /// which is then i8 or fp8.
  Factor(const SharedTile &tile, mlir::Type type = {},
         bool isTransposed = false)
      : tile(tile), type(type ? type : tile.element),
        isTransposed(isTransposed) {}

  int64_t rows() const { return isTransposed ? tile.width : tile.rows; }
  /// As `SharedTile::slice`, of the matrix's own rows or columns.
  Factor slice(tile::Side side, Operand first, int64_t count) const;

  SharedTile tile;
  mlir::Type type;
  bool isTransposed;
};

inline Factor transposed(const Factor &factor, bool turns = true) {
  return {factor.tile, factor.type, factor.isTransposed != turns};
}

/// A left factor may be in registers instead, where a warp holds the whole of
/// its rows. They are f32, or have been through `pack`.
using LeftFactor = std::variant<Factor, Fragment>;

/// The 2 x 2 squares of such a factor from `row` and `depth` on, down and then
/// across. Each is a pair of `type` in an i32.
Exprs squaresOf(const Fragment &factor, mlir::Type type, int64_t row,
                int64_t depth);

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_GPU_PATCH_H
