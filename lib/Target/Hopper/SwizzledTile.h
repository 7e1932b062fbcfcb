//===- SwizzledTile.h - A tile as TMA and wgmma lay it out ----------------===//
//
// A tile is cut into panels of 64 columns (for f32, 32), which follow one
// another. A panel's row is a line of 128 bytes, and its 16-byte chunk c is
// stored at place c ^ (row % 8):
//
//   panel 0   row 0   0 1 2 3 4 5 6 7
//             row 1   1 0 3 2 5 4 7 6
//             ...
//   panel 1   row 0   8 9 ...
//
// The hardware takes the row from the address, so a tile starts at a multiple
// of 1,024 bytes.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_HOPPER_SWIZZLEDTILE_H
#define MESHATTN_LIB_TARGET_HOPPER_SWIZZLEDTILE_H

#include "Target/Gpu/SharedTile.h"

namespace meshattn::kernels::gpu::hopper {

constexpr int64_t kPanelPitch = 128;
constexpr int64_t kTileAlignment = 8 * kPanelPitch;

int64_t panelWidth(mlir::Type element);
/// `width`, rounded up to whole panels.
int64_t paddedWidth(mlir::Type element, int64_t width);

/// A `Patch`'s tile rounded to f16 or bf16, with two columns in each i32.
struct PackedTile {
  static PackedTile of(const Fragment &tile, mlir::Type element);

  Fragment pairs;
};

class SwizzledTile {
public:
  /// `start` points to bytes, and `rows` is a multiple of 8.
  SwizzledTile(Pointer start, mlir::Type element, int64_t rows, int64_t width);
  /// For a tile of the program, whose layout is `#tile.shared<form = panels>`.
  SwizzledTile(Pointer start, mlir::Value tile)
      : SwizzledTile(start, mlir::getElementTypeOrSelf(tile),
                     tile::shapeOf(tile)[0], tile::shapeOf(tile)[1]) {}
  static int64_t bytesOf(mlir::Type element, int64_t rows, int64_t width);

  mlir::Type element() const { return elementType; }
  int64_t rows() const { return rowCount; }
  int64_t width() const { return rowWidth; }
  int64_t panels() const;
  /// The bytes from one panel to the next.
  int64_t panelStride() const { return stride; }
  Pointer panel(int64_t index) const { return start + index * stride; }

  /// The element `rows` and `columns` from a thread's own, which costs at most
  /// an exclusive or. `rows` is a multiple of 8, and within a panel `columns`
  /// shares no bit with `column`.
  Pointer at(Expr row, Expr column, int64_t rows = 0,
             int64_t columns = 0) const;

  // These three take an i32 or a literal.

  /// Fragment `index` of an array that starts with this one.
  SwizzledTile operator[](Operand index) const;
  /// `first` is a multiple of 8.
  SwizzledTile sliceRows(Operand first, int64_t count) const;
  /// `first` starts a panel.
  SwizzledTile sliceColumns(Operand first, int64_t count) const;

  // What these store needs `fenceAsyncProxy` before wgmma or TMA reads it.

  /// Stores what the warps of `team` hold as a `Patch` of one column of warps.
  void store(Team team, const PackedTile &tile) const;
  /// Likewise, but its rows become this tile's columns.
  void storeTransposed(Team team, const PackedTile &tile) const;
  /// This thread alone zeros a row.
  void zeroRow(Expr row) const;
  /// Zeros the rows that are padding, if they are the `tokens` from `first` on.
  /// It leaves those past the end, which TMA has zeroed.
  void zeroPadding(Team team, const Tokens &tokens, Expr first) const;

private:
  void storeSquares(Team team, const PackedTile &tile, bool transpose) const;

  Pointer start;
  mlir::Type elementType;
  int64_t rowCount, rowWidth, stride;
};

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_SWIZZLEDTILE_H
