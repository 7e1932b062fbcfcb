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

#include "Target/Fragment.h"
#include "Target/Gpu/SharedTile.h"

namespace meshattn::kernels::gpu {

/// How many bytes the running blocks should share in the L2 cache.
constexpr int64_t kCacheBytes = 16 << 20;

/// The `turn`th tile of a slice, which is some head of some batch row.
struct Slot {
  Expr slice, turn;
};

/// Slices go in sections of the `cached` whose other side fits in the cache.
/// All of a section's first turns come before its second ones, so the longest
/// tile should have the first. All are i32.
Slot slotOf(Expr block, Expr slices, Expr turns, Expr cached);

/// A visible tile, in a word: its first token, and flags in the low bits.
struct Visit {
  static constexpr int64_t kPartial = 1, kPadded = 2;

  static Visit of(Expr first, const Bounds &bounds, TileClass pair);

  Expr first() const { return word & ~(kPartial | kPadded); }
  Expr isPartial() const { return (word & kPartial) != 0; }
  Expr isPadded() const { return (word & kPadded) != 0; }

  Expr word;
};

class WorkList {
public:
  /// `capacity` is a whole number of warps, and at most the team's size.
  WorkList(Pointer start, Team team, int64_t capacity);
  static int64_t bytesOf(int64_t capacity);

  /// Lists, in order, the tiles that the first `capacity` threads have found
  /// visible, and returns how many there are. This thread's starts at token
  /// `first` and has `bounds`. All threads take part, and meet at a barrier.
  Expr fill(Expr first, const Bounds &bounds, TileClass pair) const;
  Visit operator[](Expr index) const { return {visits.load(index)}; }

private:
  Pointer visits;
  /// How many tiles each warp found.
  Pointer counts;
  Team team;
  int64_t capacity;
};

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_GPU_WORKLIST_H
