//===- ForwardWork.h - What every GPU's forward schedule has --------------===//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_GPU_FORWARDWORK_H
#define MESHATTN_LIB_TARGET_GPU_FORWARDWORK_H

#include "Target/ForwardSteps.h"
#include "Target/Gpu/Entry.h"
#include "Target/Gpu/Patch.h"

namespace meshattn::kernels::gpu {

/// A tile of queries, by its batch row, head and first query, as i32.
struct Assignment {
  Expr batch, head, firstQuery;
};

/// The `index`th to be started of the tiles of `rows` queries. The last queries
/// go first, since a causal mask leaves them most work.
Assignment assign(const AttentionWork &config, const Arguments &arguments,
                  int64_t rows, Expr index);

/// A block takes a tile of rows at one point of the grid. Blocks that start
/// together read neighbouring heads of the same keys.
class SplitSchedule : public Schedule {
public:
  SplitSchedule(const AttentionWork &work, int64_t tileRows)
      : work(work), tileRows(tileRows) {}

  Expr blockCount(const Arguments &sizes,
                  llvm::ArrayRef<Expr> extents) const final;

protected:
  /// `body` takes the steps at the block's point, and a tile's first row.
  void
  forEachTile(tile::KernelOp op, const Entry &entry, const Layout &layout,
              llvm::function_ref<void(const ForwardSteps &, Expr)> body) const;

  AttentionWork work;
  int64_t tileRows;
};

/// What a thread carries from one tile of keys to the next.
struct Running {
  Exprs values() const {
    return flatten({accumulator, softmax.max, softmax.sum});
  }
  Running with(llvm::ArrayRef<Expr> values) const {
    return {accumulator.with(values),
            softmax.with(values.drop_front(accumulator.values().size()))};
  }

  Fragment accumulator;
  SoftmaxState softmax;
};

/// A finished `state` of `head`'s rows from `firstRow` on, less what hidden
/// keys or scores past its `scoreLimit` have spoilt. Whole warps call it, and
/// `patch` gives each whole rows. A thread redoes up to `width` of its columns
/// at once, a multiple of 4 that the spare registers limit. `tileKeys` is as
/// for `Redo`.
Running mend(const Patch &patch, const ForwardSteps &head, Expr firstRow,
             const Running &state, int64_t width, Expr tileKeys = {});

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_GPU_FORWARDWORK_H
