//===- Warp.h - The GPU's arithmetic, and rows that threads share ---------===//

#ifndef MESHATTN_LIB_TARGET_GPU_WARP_H
#define MESHATTN_LIB_TARGET_GPU_WARP_H

#include "Target/Fragment.h"

namespace meshattn::kernels::gpu {

/// The GPU's arithmetic, for a thread that holds whole rows.
class ThreadLayout : public Layout {
public:
  Expr reduceAcrossThreads(Expr value, Combiner) const override {
    return value;
  }
  Expr leadsRow(Emitter &emit) const override { return emit.boolean(true); }
  bool fusesScale() const override { return false; }
  Expr exp2(Expr x, double factor) const override;
  Expr log(Expr x) const override;
  Expr reciprocal(Expr x) const override;
  void add(Pointer to, Expr value, Expr) const override;
};

/// Likewise for the tiles of a `Patch`, where four threads share a row.
class Warp final : public ThreadLayout {
public:
  /// The warp multiplies `type`.
  Warp(Expr thread, mlir::Type type);

  /// `accumulator * correction`. Once the rows' maxima have settled, every
  /// correction is 1 and this takes only a vote.
  Fragment rescale(const Fragment &accumulator,
                   const Fragment &correction) const;

  Expr reduceAcrossThreads(Expr value, Combiner combine) const override;
  Expr leadsRow(Emitter &) const override { return (lane & 3) == 0; }
  bool fusesScale() const override { return !type.isF32(); }

private:
  Expr lane;
  mlir::Type type;
};

/// The `value` of another lane of the warp.
Expr valueOfLane(Expr value, Expr lane);
/// Combines `value` over each group of `lanes`, a power of two.
Expr reduceAcrossLanes(Expr value, int64_t lanes, Combiner combine);
/// A bit for each lane of the warp, set where an i1 holds.
Expr ballot(Expr condition);
/// Whether an i1 holds in any lane of the warp.
Expr inAnyLane(Expr condition);

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_GPU_WARP_H
