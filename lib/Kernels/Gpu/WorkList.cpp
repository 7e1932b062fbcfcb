#include "Kernels/Gpu/WorkList.h"

#include "Kernels/Gpu/Backend.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

Slot slotOf(Expr block, Expr slices, Expr turns, Expr cached) {
  Expr section = min(cached, slices);
  Expr first = block / (section * turns) * section;
  Expr place = block - first * turns;
  Expr width = min(section, slices - first);
  return {first + place % width, place / width};
}

WorkList::WorkList(Pointer start, Team team, int64_t capacity)
    : visits(start.as(team.thread.type())), counts(visits + capacity),
      team(team), capacity(capacity) {}

int64_t WorkList::bytesOf(int64_t capacity) {
  return (capacity + capacity / kWarpSize) * kWordBytes;
}

Expr WorkList::fill(Expr first, const Bounds &bounds, TileClass pair) const {
  Emitter &emit = first.emitter();
  Type i32 = emit.getI32Type();
  Expr lane = team.thread % kWarpSize, warp = team.thread / kWarpSize;
  Expr lists =
      capacity < team.size ? team.thread < capacity : emit.boolean(true);
  Expr ballot = emit.make<NVVM::VoteSyncOp>(i32, emit.i32(-1), pair.visible,
                                            NVVM::VoteSyncKind::ballot);
  auto countBits = [&](Expr bits) {
    return emit.make<math::CtPopOp>(bits.value());
  };
  emit.when((lane == 0) & lists,
            [&] { counts.store(warp, countBits(ballot)); });
  barrier(emit);

  Expr place = countBits(ballot & ((1 << lane) - 1));
  Expr total = emit.i32(0);
  for (int64_t other = 0; other < capacity / kWarpSize; ++other) {
    Expr count = counts.load(other);
    place = place + select(other < warp, count, 0);
    total = total + count;
  }
  emit.when(pair.visible & lists, [&] {
    visits.store(place, first | (!pair.full).to(i32) * Visit::kPartial |
                            (bounds.minSegment < 0).to(i32) * Visit::kPadded);
  });
  barrier(emit);
  return total;
}

} // namespace meshattn::kernels::gpu
