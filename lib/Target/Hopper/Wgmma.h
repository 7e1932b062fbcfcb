//===- Wgmma.h - A warpgroup's matrix products ----------------------------===//
//
// A product runs while its warpgroup goes on, and no instruction may touch its
// registers in that time. So they are hidden in a `Product`, which fences them
// on the way in and gives them back only by waiting.
//
// Results are laid out as the `Patch` of one warpgroup. They have a multiple of
// 64 rows, and a multiple of 8 columns up to 256. Sizes along a tile's width
// are rounded up: the depth to 16, and rows or columns to whole panels.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_HOPPER_WGMMA_H
#define MESHATTN_LIB_TARGET_HOPPER_WGMMA_H

#include "Target/Hopper/SwizzledTile.h"

namespace meshattn::kernels::gpu::hopper {

/// How many rows one wgmma has.
constexpr int64_t kGroupRows = 64;

/// A matrix in shared memory, or its transpose.
struct Factor {
  Factor(const SwizzledTile &tile) : tile(tile) {}

  SwizzledTile tile;
  bool isTransposed = false;
};

Factor transposed(const SwizzledTile &tile);

/// A product under way. It is awaited in the region that started it.
class [[nodiscard]] Product {
public:
  /// Starts `sum + left * right`, or without a sum `left * right`.
  Product(const Factor &left, const Factor &right,
          const std::optional<Fragment> &sum = {});
  /// Likewise with `left` in registers.
  Product(const PackedTile &left, const Factor &right,
          const std::optional<Fragment> &sum = {});
  Product(Product &&) = default;

  /// Waits for it, but not for the `younger` products started since. Its
  /// factors may then be overwritten.
  Fragment await(int64_t younger = 0) &&;

private:
  Fragment sums;
  /// A left factor's registers, which are in use until the end.
  Exprs borrowed;
};

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_WGMMA_H
