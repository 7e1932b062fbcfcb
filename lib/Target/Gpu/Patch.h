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
  /// Part `index` of `total` dealt `ways` ways, a power of two. All parts are
  /// as large as the first, so some may reach past `total`.
  static Strip deal(int64_t total, Expr index, int64_t ways);

  /// This part of a larger whole, of which the first `total` exist. It starts
  /// `offset` later there, and no other warp's offset is above `most`.
  Strip within(int64_t total, Expr offset, int64_t most) const {
    return {first + offset, count, total, ways, lastFirst + most};
  }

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

class Patch {
public:
  /// A tile of `rows` by `columns`, over all the warps of `team`. They stand in
  /// `columnWarps` columns.
  Patch(Team team, int64_t rows, int64_t columns, int64_t columnWarps = 1);
  /// For a tile of the program, whose layout is `#tile.mma`.
  Patch(Team team, mlir::Value tile);

  /// The same patch, where a thread holds 4 neighbouring columns of each 16.
  Patch inFours() const;

  /// This thread's rows or columns, if the tile's first is `first`.
  Coordinates rows(Expr first) const;
  Coordinates columns(Expr first) const;
  Fragment zeros() const;

  /// Rounds a tile to the type of `target` and stores it there.
  void stage(const Fragment &tile, const SharedTile &target) const;

  // These move a tile between registers and dense f32 rows. The tile's rows are
  // the tokens from `first` on; those from `end` on do not exist.
  Fragment load(const Rows &source, Expr first, Expr end) const;
  /// This one also rounds, if the rows are of another type.
  void store(const Fragment &tile, const Rows &target, Expr first,
             Expr end) const;
  /// Stores a tile of one of this thread's rows, wherever that row starts.
  void storeRow(const Fragment &tile, Pointer target) const;
  /// Two `lanes` at a time take sm_90 and an even width.
  void addAtomically(const Fragment &tile, const Rows &target, Expr first,
                     Expr end, int64_t lanes = 1) const;
  /// Here the tokens are the tile's columns, so that one instruction covers
  /// whole 32-byte sectors. Those from `end` on must be zero.
  void addTransposed(const Fragment &tile, const Rows &target, Expr first,
                     Expr end) const;
  /// Likewise, but the tokens from `end` on may hold anything.
  void storeTransposed(const Fragment &tile, const Rows &target, Expr first,
                       Expr end) const;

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
  /// Calls `put` with each address in `target` of `lanes` of a tile's values.
  void scatter(const Fragment &tile, const Rows &target, Expr first, Expr end,
               int64_t lanes,
               llvm::function_ref<void(Pointer, Expr)> put) const;
  void scatterRow(const Fragment &tile, unsigned row, Pointer target,
                  int64_t lanes,
                  llvm::function_ref<void(Pointer, Expr)> put) const;
};

/// How many of a warp's `count` columns a thread holds.
constexpr unsigned heldColumns(int64_t count) { return count / 4; }

/// The columns `index` and `index + 1`, which are neighbours, as one vector.
Expr pairAt(const Fragment &tile, unsigned row, unsigned index);

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_GPU_PATCH_H
