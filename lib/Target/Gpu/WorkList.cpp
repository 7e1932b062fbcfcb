#include "Target/Gpu/WorkList.h"

#include "Target/Gpu/Entry.h"
#include "Target/Gpu/Warp.h"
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

Visit Visit::of(Expr first, const Bounds &bounds, TileClass pair) {
  Type i32 = first.type();
  return {first | (!pair.full).to(i32) * kPartial |
          (bounds.minSegment < 0).to(i32) * kPadded};
}

WorkList::WorkList(Pointer start, Team team, int64_t capacity)
    : visits(start.as(team.thread.type())), counts(visits + capacity),
      team(team), capacity(capacity) {}

int64_t WorkList::bytesOf(int64_t capacity) {
  return (capacity + capacity / kWarpSize) * kWordBytes;
}

Expr WorkList::fill(Expr first, const Bounds &bounds, TileClass pair) const {
  Emitter &emit = first.emitter();
  Expr lane = team.thread % kWarpSize, warp = team.thread / kWarpSize;
  Expr lists =
      capacity < team.size ? team.thread < capacity : emit.boolean(true);
  Expr found = ballot(pair.visible);
  auto countBits = [&](Expr bits) {
    return emit.make<math::CtPopOp>(bits.value());
  };
  emit.when((lane == 0) & lists, [&] { counts.store(warp, countBits(found)); });
  barrier(emit);

  Expr place = countBits(found & ((1 << lane) - 1));
  Expr total = emit.i32(0);
  for (int64_t other = 0; other < capacity / kWarpSize; ++other) {
    Expr count = counts.load(other);
    place = place + select(other < warp, count, 0);
    total = total + count;
  }
  emit.when(pair.visible & lists,
            [&] { visits.store(place, Visit::of(first, bounds, pair).word); });
  barrier(emit);
  return total;
}

} // namespace meshattn::kernels::gpu
