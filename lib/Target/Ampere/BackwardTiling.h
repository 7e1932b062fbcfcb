//===- BackwardTiling.h - The sizes of a backward block -------------------===//

#ifndef MESHATTN_LIB_TARGET_AMPERE_BACKWARDTILING_H
#define MESHATTN_LIB_TARGET_AMPERE_BACKWARDTILING_H

#include "Target/Attention.h"
#include "Target/Gpu/Entry.h"

namespace meshattn::kernels::gpu {

struct BackwardTiling {
  /// The best that fits in registers and in shared memory.
  static BackwardTiling of(const AttentionWork &config);

  int64_t threads() const { return warps * kWarpSize; }
  int64_t listCapacity() const { return std::min(threads(), 4 * kWarpSize); }
  /// How many ways the queries of a tile of dQ are dealt out.
  int64_t queryWays(mlir::Type type) const;

  /// The greatest sum of head and value size that the registers have room for.
  int64_t maxSizes;
  int64_t warps, keys, queries;
  /// How many warps share a key.
  int64_t ways;
  /// Whether it leaves no registers for anything but causal and window masks.
  bool isTight = false;
};

/// The fields of the table of queries' terms.
enum QueryTerm : uint8_t { kShift, kDelta, kLendsRows, kQueryTermCount };

/// Offsets in shared memory. K is at 0.
struct BackwardPlan {
  BackwardPlan(const AttentionWork &config, const BackwardTiling &tiling);

  /// The size of each of the two buffers at `q`.
  int64_t queryBytes;
  int64_t v, q, dout, grads, weights, terms, queryTags, keyTags;
  int64_t work, cursor, list, bytes;
};

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_AMPERE_BACKWARDTILING_H
