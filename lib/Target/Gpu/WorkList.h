//===- WorkList.h - The order of blocks, and the tiles that each visits ---===//
//
// A block holds one tile of queries or of keys, and walks over the other side.
// Its threads class that side's tiles all at once, and pack the visible ones
// into a list in shared memory. The main loop then knows its next tile early
// enough to copy it in, whatever the mask.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_GPU_WORKLIST_H
#define MESHATTN_LIB_TARGET_GPU_WORKLIST_H

#include "Target/Gpu/SharedMemory.h"

namespace meshattn::kernels::gpu {

/// How many bytes the running blocks should share in the L2 cache.
constexpr int64_t kCacheBytes = 16 << 20;

/// A block's slice, which is some head of some batch row, and which of its
/// `turns` tiles it has. Slices go in sections of the `cached` whose other side
/// fits in the cache. All of a section's first turns come before its second
/// ones, so the longest tile should have the first. All are i32.
inline std::pair<Expr, Expr> slotOf(Expr block, Expr slices, Expr turns,
                                    Expr cached) {
  Expr section = min(cached, slices);
  Expr first = block / (section * turns) * section;
  Expr place = block - first * turns;
  Expr width = min(section, slices - first);
  return {first + place % width, place / width};
}

/// A visible tile, in a word: its first token, and flags in the low bits.
struct Visit {
  static constexpr int64_t kPartial = 1, kPadded = 2;

  static Visit of(Expr first, const Bounds &bounds, TileClass pair) {
    return {first | (!pair.full).to(first.type()) * kPartial |
            (bounds.minSegment < 0).to(first.type()) * kPadded};
  }

  Expr first() const { return word & ~(kPartial | kPadded); }
  Expr isPartial() const { return (word & kPartial) != 0; }
  Expr isPadded() const { return (word & kPadded) != 0; }

  Expr word;
};

class WorkList {
public:
  /// `capacity` is a whole number of warps, and at most the team's size.
  WorkList(SharedMemory &memory, int64_t capacity)
      : visits(memory, capacity), counts(memory, capacity / kWarpSize),
        capacity(capacity) {}

  /// Lists, in order, the tiles that the first `capacity` threads have found
  /// visible, and returns how many there are. This thread's starts at token
  /// `first` and has `bounds`. All threads take part, and meet at a barrier.
  Expr fill(Team team, Expr first, const Bounds &bounds, TileClass pair) const {
    Emitter &emit = first.emitter();
    Expr lane = team.thread % kWarpSize, warp = team.thread / kWarpSize;
    Expr lists =
        capacity < team.size ? team.thread < capacity : emit.boolean(true);
    Expr found = ballot(pair.visible);
    emit.when((lane == 0) & lists,
              [&] { counts.words().store(warp, countLanes(found)); });
    barrier(emit);

    Expr place = countLanes(found & ((1 << lane) - 1)), total = emit.i32(0);
    for (int64_t other = 0; other < capacity / kWarpSize; ++other) {
      Expr count = counts.words().load(other);
      place = place + select(other < warp, count, 0);
      total = total + count;
    }
    emit.when(pair.visible & lists, [&] {
      visits.words().store(place, Visit::of(first, bounds, pair).word);
    });
    barrier(emit);
    return total;
  }

  Visit operator[](Expr index) const { return visits[index].read(); }

private:
  Noted<Visit> visits;
  /// How many tiles each warp found.
  Noted<Expr> counts;
  int64_t capacity;
};

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_GPU_WORKLIST_H
