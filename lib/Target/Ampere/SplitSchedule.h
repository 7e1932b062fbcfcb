//===- SplitSchedule.h - Blocks for rows whose keys may be split ----------===//

#ifndef MESHATTN_LIB_TARGET_AMPERE_SPLITSCHEDULE_H
#define MESHATTN_LIB_TARGET_AMPERE_SPLITSCHEDULE_H

#include "Target/ForwardSteps.h"
#include "Target/Gpu/Threads.h"

namespace meshattn::kernels::gpu {

/// A block takes a tile of rows at one point of the grid. Blocks that start
/// together read neighbouring heads of the same keys.
class SplitSchedule : public Schedule {
public:
  SplitSchedule(const AttentionWork &work, int64_t tileRows)
      : work(work), tileRows(tileRows) {}

  Expr blockCount(const Arguments &sizes,
                  llvm::ArrayRef<Expr> extents) const final {
    Expr count = ceilDiv(work.usualRows(sizes), tileRows);
    for (Expr extent : extents)
      count = count * extent;
    return count;
  }

protected:
  /// `body` takes the steps at the block's point, and a tile's first row.
  void
  forEachTile(tile::KernelOp op, const Entry &entry, const Layout &layout,
              llvm::function_ref<void(const ForwardSteps &, Expr)> body) const {
    allowAllRegisters(entry.emit);
    ForwardProgram program(op);
    Expr rest = entry.block;
    auto digit = [&](Expr count) {
      count = count.to(rest.type());
      return std::exchange(rest, rest / count) % count;
    };
    Expr tiles =
        ceilDiv(work.usualRows(entry.arguments).to(rest.type()), tileRows);
    // A causal mask leaves the last queries most work.
    Expr tile = digit(tiles);
    if (!work.has(Trait::Decodes))
      tile = tiles - 1 - tile;
    Scope sizes(op, entry.arguments, layout);
    Exprs point;
    for (mlir::Value extent :
         llvm::reverse(program.held->getParentOp()->getOperands().drop_front()))
      point.insert(point.begin(), digit(sizes.scalar(extent)));
    point.insert(point.begin(), rest);
    ForwardSteps head(program, entry.arguments, layout, point);
    entry.emit.loop(tile * tileRows, head.rowCount.to(rest.type()),
                    tiles * tileRows, [&](Expr first) { body(head, first); });
  }

  AttentionWork work;
  int64_t tileRows;
};

/// One in which a `Block` of warps takes each tile, as a `Tiling` lays it out.
template <typename Block, typename Tiling>
class BlockSchedule : public SplitSchedule {
public:
  BlockSchedule(const AttentionWork &work, const Tiling &tiling,
                int64_t tileRows)
      : SplitSchedule(work, tileRows), tiling(tiling) {}

  void lower(tile::KernelOp op, const Entry &entry) const final {
    forEachTile(op, entry, Warp(entry.thread, work.type),
                [&](const ForwardSteps &head, Expr first) {
                  Block(entry, tiling, head, first).run();
                });
  }

protected:
  Tiling tiling;
};

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_AMPERE_SPLITSCHEDULE_H
