//===- CacheTile.h - Products with a tile of a cache, read in place -------===//
//
// With few rows nothing would pay for copying K and V, so both products read
// them where they lie and widen them in registers. A row's elements are across
// the lanes, and each vector that is loaded serves a band of four rows.
//
// A tile is a table of its keys' offsets, so pages of any size cost the
// products nothing. A padded key has no offset, and reads a row of zeros.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_CACHETILE_H
#define MESHATTN_LIB_TARGET_CPU_CACHETILE_H

#include "Dialect/Tile/Builder/Tiles.h"
#include "Target/Cpu/Panels.h"

namespace meshattn::kernels::cpu {

constexpr int64_t kBandRows = 4;
/// Whole runs of bounds.
constexpr int64_t kMostTileKeys = 128;
/// The offset of a padded key.
constexpr int64_t kNoOffset = -1;

/// How the products load a tensor's rows.
struct RowFormat {
  RowFormat(const RegisterBlock &block, mlir::Type element, int64_t size,
            bool isStrided);

  /// Puts the elements of an f32 row in the order in which they are loaded.
  void arrange(Pointer row) const;

  RegisterBlock block;
  /// A row's elements, and those rounded up to whole vectors.
  int64_t size, width;
  bool isStrided;
  /// Only whole vectors of consecutive elements can be read in place.
  bool isStaged;
  /// Two vectors of bf16 widen in half the steps if one takes the even elements
  /// and the other the odd.
  bool isPaired;
};

/// Some rows of one of the cache's tensors.
struct TileRows {
  Pointer first;
  /// An i64 for each, which counts elements from `first`.
  Pointer offsets;
};

/// Of a tile's `count` keys, those from `begin` up to `end` are needed. All are
/// i64, and whole runs.
struct KeyRange {
  Expr begin, end, count;
};

/// One KV head's part of a tile.
class CacheTile {
public:
  /// Work on `rows` prefetches as much of `ahead`, in its order. `zeros` is an
  /// f32 row of them.
  CacheTile(const RowFormat &format, const TileRows &rows,
            const TileRows &ahead, const KeyRange &keys, Pointer zeros);

  /// Copies the rows to `staging` as f32, if the format calls for that.
  void stage(Pointer staging, Expr dimStride);

  /// Sets `products[row][key]` for a band of arranged f32 rows. A row of
  /// `products` has room for the longest tile.
  void multiply(Pointer band, Pointer products) const;
  /// Passes `add(first, sums)` the band's sums of `weights[row][key]` times the
  /// tile's rows, a few vectors of columns from `first` on at a time.
  void mix(Pointer weights,
           llvm::function_ref<void(Expr, const Fragment &)> add) const;
  /// Copies a tile of scales, whose rows have one element.
  void copyScales(Pointer to) const;

private:
  Pointer row(Expr key) const;
  /// The f32 vector of a row from element `first` on.
  Expr load(Pointer row, int64_t first) const;
  void prefetch(Expr index) const;
  Fragment addProducts(const Fragment &sums, Pointer band,
                       llvm::ArrayRef<Pointer> from, Expr first,
                       int64_t count) const;
  Fragment inNaturalOrder(const Fragment &sums) const;

  Emitter &emit;
  RowFormat format;
  int64_t lanes;
  Panels panels;
  TileRows rows, ahead;
  KeyRange keys;
  Pointer zeros;
  std::optional<Pointer> staged;
};

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_CACHETILE_H
