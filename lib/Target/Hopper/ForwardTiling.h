//===- ForwardTiling.h - The choices in Hopper's forward kernel -----------===//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_HOPPER_FORWARDTILING_H
#define MESHATTN_LIB_TARGET_HOPPER_FORWARDTILING_H

#include "Target/Attention.h"
#include "Target/Hopper/Roles.h"

namespace meshattn::kernels::gpu::hopper {

struct ForwardTiling {
  static llvm::Expected<ForwardTiling> of(const AttentionWork &config,
                                          const Tuning &tuning);
  Tuning tuning() const;

  Roles roles() const;

  /// A tile's rows, 64 for each consumer, and its columns.
  int64_t queries, keys;
  /// How many tiles of K, and of V, shared memory holds.
  int64_t stages;
  /// Whether a consumer's softmax runs under its own product with V.
  bool overlap;
  /// Whether consumers take turns to start their products.
  bool pingpong;
  /// How many tiles of Q, which the output replaces, shared memory holds.
  int64_t queryStages;
};

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_FORWARDTILING_H
