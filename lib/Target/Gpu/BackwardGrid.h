//===- BackwardGrid.h - Which block takes which part of a backward pass ---===//
//
// A block holds dK and dV for one tile of keys while it walks over the queries
// of a KV head's group. All tiles of keys add to the same dQ, in one of two
// ways:
//
//   default         Each tile has its own block, and they add in any order.
//                   Where that makes too few blocks, several share a group,
//                   unless the kernel writes dK and dV.
//   deterministic   The tiles of either side are dealt into n stripes, and a
//                   block takes a stripe of keys. In each of n launches it
//                   meets another stripe of queries, which no other block does.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_GPU_BACKWARDGRID_H
#define MESHATTN_LIB_TARGET_GPU_BACKWARDGRID_H

#include "Target/BackwardSteps.h"
#include "Target/Gpu/Entry.h"

namespace meshattn::kernels::gpu {

/// Every `step`th from `first` on, as i32.
struct Stripe {
  Expr first, step;
};

/// A block's work, as i32.
struct BackwardWork {
  /// A main loop has no register to spare, so this waits in shared memory.
  static constexpr int64_t kBytes = 10 * kWordBytes;
  static BackwardWork read(Pointer place);
  void write(Pointer place) const;

  Expr batch, kvHead;
  /// Its query heads, which are below `endHead`. There may be none.
  Stripe heads;
  Expr endHead;
  /// The tokens that its tiles start at. Unless the kernel is deterministic,
  /// there is just one tile of keys.
  Stripe keys, queries;
};

/// How far a block has come. This too waits there.
struct Cursor {
  static constexpr int64_t kBytes = 4 * kWordBytes;
  static Cursor startOf(const BackwardWork &work, Expr firstKey);
  static Cursor read(Pointer place);
  void write(Pointer place) const;

  Expr firstKey;
  /// Where the list of queries starts.
  Expr head, firstQuery;
  /// An i1: whether any query has seen the keys.
  Expr hasKeys;
};

struct BackwardGrid {
  Expr blockCount(const Arguments &sizes) const;
  Expr phaseCount(const Arguments &sizes) const;
  BackwardWork assign(const BackwardProgram &program, const Entry &entry) const;

  const AttentionWork &config;
  /// The tokens in a tile.
  int64_t keys, queries;
};

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_GPU_BACKWARDGRID_H
