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

#ifndef MESHATTN_LIB_KERNELS_CPU_CACHETILE_H
#define MESHATTN_LIB_KERNELS_CPU_CACHETILE_H

#include "Kernels/Cpu/Panels.h"

namespace meshattn::kernels::cpu {

constexpr int64_t kBandRows = 4;
/// Whole runs of bounds.
constexpr int64_t kCacheTileKeys = 128;
/// The offset of a padded key.
constexpr int64_t kNoOffset = -1;

/// One KV head's part of a tile, in one of the cache's tensors.
struct TileRows {
  Pointer first;
  /// An i64 for each key, which counts elements from `first`.
  Pointer offsets;
};

/// A tile's keys from `begin` up to `end`, which are whole runs, as i64.
struct KeyRange {
  Expr begin, end;
};

class CacheTile {
public:
  /// `rows` have `size` elements, and `zeros` is such a row as f32. Work on a
  /// part of `rows` prefetches as much of `next`.
  CacheTile(const RegisterBlock &block, const TileRows &rows,
            const TileRows &next, const KeyRange &keys, int64_t size,
            Pointer zeros);

  /// Only whole vectors of consecutive elements can be read in place. This
  /// copies any other rows to `staging`, as f32 rows of whole vectors.
  /// `dimStride` is null where the elements are consecutive.
  void stage(Pointer staging, std::optional<Expr> dimStride);

  /// Sets `products[row][key]` for a band of f32 rows, which are whole vectors.
  /// A row of `products` is a whole tile.
  void multiply(Pointer band, Pointer products) const;
  /// Passes `add(first, sums)` the band's sums of `weights[row][key]` times the
  /// tile's rows, a few vectors of columns from `first` on at a time.
  void mix(Pointer weights,
           llvm::function_ref<void(Expr, const Tile &)> add) const;
  /// Copies a tile of scales, whose rows have one element.
  void copyScales(Pointer to) const;

private:
  Pointer row(Expr key) const;
  void prefetch(Expr key, Expr first, int64_t count) const;
  Tile addProducts(const Tile &sums, Pointer band, llvm::ArrayRef<Pointer> rows,
                   Expr first, int64_t count) const;

  Emitter &emit;
  RegisterBlock block;
  Panels panels;
  TileRows rows, next;
  KeyRange keys;
  /// A row's elements, and those rounded up to whole vectors.
  int64_t size, width;
  Pointer zeros;
  std::optional<Pointer> staged;
};

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_KERNELS_CPU_CACHETILE_H
