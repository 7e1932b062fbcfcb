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

#include "Target/Gpu/Patch.h"
#include "Target/Hopper/Roles.h"

namespace meshattn::kernels::gpu::hopper {

/// How many rows one wgmma has.
constexpr int64_t kGroupRows = 64;

/// A product under way. It is awaited in the region that started it.
class [[nodiscard]] Product {
public:
  /// Starts `sum + left * right`, or without a sum `left * right`.
  Product(const LeftFactor &left, const Factor &right,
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

/// A consumer's part of a block's product. Consumers split a result by its rows
/// if each then has a multiple of 64, and otherwise by its columns.
struct GroupPart {
  /// Of a result of `rows` by `columns`.
  GroupPart(const Consumer &consumer, int64_t rows, int64_t columns);

  /// Cuts it into pieces of 64 rows, or of 64 columns.
  std::vector<GroupPart> cut(tile::Side side) const;
  /// Starts this part of `sum + left * right`, given the whole of both factors.
  Product multiply(const Factor &left, const Factor &right,
                   const std::optional<Fragment> &sum = {}) const;
  /// Stores this part of a result that has been through `pack`.
  void store(const Fragment &pairs, const Factor &whole) const;
  /// Where this thread's values lie in the result. It leaves rows and columns
  /// from these counts on out of global memory.
  Patch patch(int64_t realRows, int64_t realColumns) const;
  Patch patch() const { return patch(allRows, allColumns); }

  Team team;
  /// Where it starts, as i32.
  Expr firstRow, firstColumn;
  int64_t rows, columns, allRows, allColumns;
};

/// Stores what `team` holds as a packed `Patch` of one column of warps. It
/// needs `fenceAsyncProxy` before wgmma or TMA reads it. A loop may have kept
/// the thread's `own` place, from `placeOfSquares`.
void storeSquares(Team team, const Fragment &pairs, const Factor &target,
                  SharedTile::Place own = {});
SharedTile::Place placeOfSquares(Team team, const Factor &target);

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_WGMMA_H
