//===- Barriers.h - How Hopper's warps wait for each other ----------------===//
//
// Every call here is made by all the lanes of a warp, and an mbarrier counts
// warps: the lanes meet, and one of them arrives for all.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_HOPPER_BARRIERS_H
#define MESHATTN_LIB_TARGET_HOPPER_BARRIERS_H

#include "Dialect/Tile/Builder/Emit.h"

namespace meshattn::kernels::gpu::hopper {

/// An i1 that holds in one lane of the warp, the same one every time.
Expr electLane(Emitter &emit);

/// The lanes meet, and see each other's stores. An election orders no memory.
void syncWarp(Emitter &emit);

/// Lets wgmma and TMA see what this thread has stored in shared memory. The
/// barrier that hands the data over comes after it.
void fenceAsyncProxy(Emitter &emit);

/// A phase ends when its warps have arrived and its copies have landed.
struct Mbarrier {
  static constexpr int64_t kBytes = 8;

  /// Unlike the rest, these two are for one thread.
  void initialize(int64_t arrivals) const;
  void arriveAlone() const;

  /// With several `blocks`, it arrives in each one of the cluster.
  void arrive(int64_t blocks = 1) const;
  /// Waits for the end of a phase whose number has the i32 `parity`. The phase
  /// before the first counts as ended.
  void wait(Expr parity) const;

  /// In shared memory.
  Pointer word;
};

/// The barriers of a ring of buffers, which some warps fill and others read:
///
///   writer   acquire, fill or start copies, commit
///   reader   wait, read, release
///
/// Each warp keeps its own cursor, an i32 that starts at 0. Pipelines with as
/// many stages may share one, and so may any whose stages are powers of two.
class Pipeline {
public:
  Pipeline(Pointer start, int64_t stages) : start(start), stages(stages) {}
  static int64_t bytesOf(int64_t stages) {
    return 2 * stages * Mbarrier::kBytes;
  }

  /// For one thread. It takes how many warps commit and release each stage.
  void initialize(int64_t writers, int64_t readers) const;

  Expr next(Expr cursor) const;
  /// Which buffer a cursor is at.
  Expr stage(Expr cursor) const;

  void acquire(Expr cursor) const { empty(cursor).wait(lap(cursor) ^ 1); }
  void commit(Expr cursor) const { full(cursor).arrive(); }
  void wait(Expr cursor) const { full(cursor).wait(lap(cursor)); }
  void release(Expr cursor, int64_t blocks = 1) const {
    empty(cursor).arrive(blocks);
  }

  /// What a copy into the stage reports to.
  Mbarrier full(Expr cursor) const;

private:
  Mbarrier empty(Expr cursor) const;
  /// The parity of how often the cursor has gone round.
  Expr lap(Expr cursor) const;

  Pointer start;
  int64_t stages;
};

/// One of the block's 16 hardware barriers. Number 0 is the whole block's.
struct NamedBarrier {
  void arrive() const;
  void arriveAndWait() const;

  /// An i32.
  Expr id;
  int64_t threads;
};

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_BARRIERS_H
