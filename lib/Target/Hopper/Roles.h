//===- Roles.h - A producer warpgroup and its consumers -------------------===//
//
// A block's first warpgroup only moves data, and gives most of its registers to
// the others, which multiply.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_HOPPER_ROLES_H
#define MESHATTN_LIB_TARGET_HOPPER_ROLES_H

#include "Target/Gpu/SharedMemory.h"
#include "Target/Hopper/Barriers.h"

namespace meshattn::kernels::gpu::hopper {

constexpr int64_t kGroupWarps = 4;
constexpr int64_t kGroupThreads = kGroupWarps * kWarpSize;
/// What a block may have on sm_90.
constexpr int64_t kSharedCapacity = 227 << 10;
/// The least that a consumer needs besides its tiles.
constexpr int64_t kWorkingRegisters = 24;

inline Pipeline pipelineIn(SharedMemory &memory, int64_t stages) {
  return {memory.take(Pipeline::bytesOf(stages)), stages};
}

/// The same i32, where all lanes agree on it. ptxas then knows that they do,
/// and can keep it in a uniform register.
Expr uniform(Expr value);

/// The same i32, which ptxas must keep in a register. It would rather work it
/// out again in each turn of a loop, however many instructions that takes.
Expr pinned(Expr value, Expr lane);

/// The least of an i32 over the warp.
Expr leastOfLanes(Expr value);

/// A thread of the producer.
struct Producer {
  // These are `tokens.bounds` for a thread with few registers.

  /// Of at most 32 runs that the whole warp asks about. A lane reads one, and
  /// ptxas keeps the results in uniform registers.
  Bounds commonBounds(const Tokens &tokens, Expr first, int64_t count) const;
  /// Reads as many runs at a time as there are registers for.
  Bounds ownBounds(const Tokens &tokens, Expr first, int64_t count) const;

  /// Both are i32, and `warp` is uniform.
  Expr warp, lane;
  int64_t registers;
};

/// A thread of a consumer.
struct Consumer {
  /// Which of the consumers, as a uniform i32.
  Expr group;
  /// The threads of its warpgroup, and those of all the consumers.
  Team own, all;
};

struct Roles {
  int64_t threads() const { return (consumers + 1) * kGroupThreads; }
  int64_t consumerWarps() const { return consumers * kGroupWarps; }
  /// A thread's, at the start of the block and once they are shared out.
  int64_t initialRegisters() const;
  int64_t consumerRegisters() const;

  /// One thread runs `initialize`, for the mbarriers, before either role.
  void run(const Entry &entry, llvm::function_ref<void()> initialize,
           llvm::function_ref<void(const Producer &)> produce,
           llvm::function_ref<void(const Consumer &)> consume) const;

  /// From 1 to 3 warpgroups.
  int64_t consumers;
  /// A multiple of 8, from 24 up. The consumers share the rest.
  int64_t producerRegisters;
  /// The blocks of a cluster, which may use each other's mbarriers throughout.
  int64_t cluster = 1;
};

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_ROLES_H
