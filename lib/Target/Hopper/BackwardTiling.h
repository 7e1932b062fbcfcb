//===- BackwardTiling.h - The sizes of a backward block on Hopper ---------===//

#ifndef MESHATTN_LIB_TARGET_HOPPER_BACKWARDTILING_H
#define MESHATTN_LIB_TARGET_HOPPER_BACKWARDTILING_H

#include "Target/Attention.h"
#include "Target/Hopper/Roles.h"

namespace meshattn::kernels::gpu::hopper {

/// A tuning, with its names as members.
struct BackwardTiling {
  /// Those worth timing, the default first.
  static std::vector<BackwardTiling> candidates(const AttentionWork &config);
  static BackwardTiling of(const Tuning &tuning);
  Tuning tuning() const;
  /// Why no kernel has these sizes, or nothing if one does.
  std::optional<std::string> flaw(const AttentionWork &config) const;

  Roles roles(const AttentionWork &config) const;
  /// Whether each consumer has 64 keys as the rows of its scores. If not, the
  /// rows are 64 queries.
  bool keysAreRows() const;

  int64_t queries, keys, warpgroups;
  /// The buffers for Q, for dO, and for the scores on their way to a product.
  int64_t stages, cotangentStages, scoreStages;
};

/// The fields of the table of queries' terms.
enum QueryTerm : uint8_t { kShift, kDelta, kQueryTermCount };

/// What a block keeps in shared memory, and at which offsets. K is at 0.
struct BackwardPlan {
  BackwardPlan(const AttentionWork &config, const BackwardTiling &tiling);

  /// The head and value sizes, rounded up to what the products need.
  int64_t headWidth, valueWidth;
  /// The queries in one warpgroup's part of dQ.
  int64_t ownQueries;
  /// Whether there is room for dQ. If not, threads add it from their registers,
  /// which only those whose rows are queries can do.
  bool stagesQueryGrads = true;
  /// Whether there is room for the keys' tags. If not, threads load their own,
  /// which only those whose rows are keys do.
  bool stagesKeyTags = true;
  /// The size of each of the `stages` notes, and the offsets within one.
  int64_t noteBytes, noteTerms, noteTags;
  int64_t v, q, dout, scoreGrads, weights, queryGrads;
  int64_t notes, keyTags, work, keyBounds, ballots;
  int64_t keyBarriers, queryBarriers, cotangentBarriers, bytes;
};

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_BACKWARDTILING_H
