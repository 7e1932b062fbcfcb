//===- Share.h - A consumer's part of a block's product -------------------===//
//
// Consumers split a result by its rows if each then has a multiple of 64, and
// otherwise by its columns.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_HOPPER_SHARE_H
#define MESHATTN_LIB_TARGET_HOPPER_SHARE_H

#include "Target/Gpu/Patch.h"
#include "Target/Hopper/Roles.h"
#include "Target/Hopper/Wgmma.h"

namespace meshattn::kernels::gpu::hopper {

struct Share {
  /// Of a result of `rows` by `columns`.
  Share(const Consumer &consumer, int64_t rows, int64_t columns);

  /// Cuts it into pieces of 64 rows, or of 64 columns.
  std::vector<Share> bands() const;
  std::vector<Share> panels() const;

  /// Starts this part of `sum + left * right`, given the whole of both factors.
  Product multiply(const Factor &left, const Factor &right,
                   const std::optional<Fragment> &sum = {}) const;
  /// This part of a factor that has the shape of the result.
  Factor of(const Factor &whole) const;
  /// Where this thread's values lie in the result. It leaves rows and columns
  /// from these counts on out of global memory.
  Patch patch(int64_t realRows, int64_t realColumns) const;
  Patch patch() const { return patch(allRows, allColumns); }

  Team team;
  /// Where it starts, as i32.
  Expr firstRow, firstColumn;
  int64_t rows, columns, allRows, allColumns;
};

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_SHARE_H
