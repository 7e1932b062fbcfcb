//===- ByWarp.cpp - A forward schedule for any head size ------------------===//
//
// One warp takes one row, a key at a time, with the row's elements across its
// lanes.
//
//===----------------------------------------------------------------------===//

#include "Target/Ampere/Ampere.h"
#include "Target/Ampere/SplitSchedule.h"
#include "Target/Redo.h"

using namespace mlir;

namespace meshattn::kernels::gpu {
namespace {

class ByWarp final : public SplitSchedule {
public:
  explicit ByWarp(const AttentionWork &work)
      : SplitSchedule(work, /*tileRows=*/1) {}

  Resources resources() const override { return {kWarpSize}; }

  LogicalResult assignLayouts(tile::KernelOp op) const override {
    Attribute lanes =
        tile::LanesAttr::get(op.getContext(), tile::Side::Columns, kWarpSize);
    return ForwardProgram(op).assignLayouts(
        {1, kRunLength, lanes, lanes, lanes, lanes});
  }

  void lower(tile::KernelOp op, const Entry &entry) const override {
    forEachTile(op, entry, ThreadLayout(),
                [&](const ForwardSteps &head, Expr row) {
                  attend(entry.emit, entry.thread, head, row);
                });
  }

private:
  /// The registers hold so many sums, and wider rows take several passes.
  static constexpr int64_t kMostHeld = 32;

  void attend(Emitter &emit, Expr lane, const ForwardSteps &head,
              Expr row) const {
    auto addUp = [](Expr share) {
      return reduceAcrossLanes(share, kWarpSize, std::plus<Expr>());
    };
    Redo own(head, row, emit.i32(kRunLength));
    own.share(lane, kWarpSize, addUp);
    int64_t width = std::min(work.valueSize, kMostHeld * kWarpSize);
    SmallVector<int64_t> offsets;
    for (int64_t offset = 0; offset < width; offset += kWarpSize)
      offsets.push_back(offset);
    tile::StoreOp store = head.program.stores[0];
    emit.loop(emit.i32(0), work.valueSize, width, [&](Expr first) {
      Exprs all = own.attend({first + lane, offsets, /*isInside=*/false});
      SoftmaxState state{Fragment::of(all.end()[-2]), Fragment::of(all.back())};
      // A partial may be updated in place, so its maximum and sum go last.
      barrier(emit);
      ForwardSteps ended = own.steps.finish(
          state, (lane == 0) & (first + width >= work.valueSize));
      Coordinates columns{
          Fragment(1, offsets.size(), [&](unsigned, unsigned index) {
            return first + lane + offsets[index];
          })};
      columns.store(
          own.steps.rowOf(store, store.getElement()), emit.i32(work.valueSize),
          map([&](Expr value) { return value.to(store.getElement()); },
              ended.output(columns.indices.with(all))));
    });
  }
};

} // namespace

std::unique_ptr<Schedule> ampere::scheduleByWarp(const AttentionWork &work) {
  return std::make_unique<ByWarp>(work);
}

} // namespace meshattn::kernels::gpu
