//===- ForwardBuffers.h - What the forward kernel's warps share -----------===//
//
// Everything passes from warp to warp through a pipeline in shared memory:
//
//             +-> items --> the loaders and the consumers
//   planner --+
//             +-> steps --> the loaders of K and of V
//
//   loader of Q --> queries -+
//   loader of K --> keys ----+--> consumers
//   loader of V --> values --+
//
// A consumer leaves its output in its own rows of Q, so it waits for no other.
// Q's loader stores the output when it gets the stage back.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_HOPPER_FORWARDBUFFERS_H
#define MESHATTN_LIB_TARGET_HOPPER_FORWARDBUFFERS_H

#include "Target/Gpu/ForwardWork.h"
#include "Target/Gpu/SharedTile.h"
#include "Target/Gpu/TokenTable.h"
#include "Target/Gpu/WorkList.h"
#include "Target/Hopper/ForwardTiling.h"

namespace meshattn::kernels::gpu::hopper {

/// A tile of queries of one head, as i32.
struct Item {
  enum State : uint8_t { kSeesKeys, kSeesNothing, kEnd };

  Assignment work;
  Expr kvHead, state;
};

/// A visit of an item's, with the sign bit set on its last.
struct Step {
  static constexpr int32_t kLast = std::numeric_limits<int32_t>::min();

  Visit visit() const { return {word & ~kLast}; }
  Expr isLast() const { return word < 0; }

  Expr word;
};

/// Offsets in shared memory. The stages of Q start at 0.
struct ForwardPlan {
  ForwardPlan(const AttentionWork &config, const ForwardTiling &tiling);

  int64_t queryStage, k, v, queryTags, keyTags, itemWords, stepWords,
      keyStepWords;
  int64_t items, steps, queries, keys, values, landing, bytes;
};

class ForwardBuffers {
public:
  ForwardBuffers(const ForwardProgram &config, const ForwardTiling &tiling,
                 Pointer scratch);

  /// For one thread.
  void initialize() const;

  /// Runs `body` on each item as it comes, with the cursor of `items`, which
  /// serves for `queries` too. It carries values as a loop does.
  /// The last of those that it returns is the cursor after the items.
  Exprs readItems(llvm::ArrayRef<Expr> initial,
                  llvm::function_ref<Exprs(Expr, Exprs)> body) const;

  // These take the cursor of the pipeline that guards them.

  Item item(Expr cursor) const;
  void setWork(Expr cursor, const Assignment &work, Expr kvHead) const;
  void setState(Expr cursor, Item::State state) const;
  Pointer step(Expr cursor) const;
  /// A copy of the step, which comes with K.
  Pointer keyStep(Expr cursor) const;
  TagTable keyTags(Expr cursor, Team team) const;
  TagTable queryTags(Expr cursor, Team team) const;
  SharedTile q(Expr cursor) const;
  SharedTile k(Expr cursor) const;
  SharedTile v(Expr cursor) const;
  SharedTile out(Expr cursor) const;

  const ForwardProgram &config;
  const ForwardTiling tiling;

private:
  Pointer words(int64_t offset) const;
  Pointer itemWords(Expr cursor) const;

  ForwardPlan plan;
  Pointer scratch;

public:
  const Pipeline items, steps, queries, keys, values;
  /// Where a tile of V that has padding lands, before it joins `values`.
  const Mbarrier landing;
};

// The two roles.
void produceForward(const Entry &entry, const ForwardBuffers &buffers,
                    const Producer &producer);
void consumeForward(const Entry &entry, const ForwardBuffers &buffers,
                    const Consumer &consumer);

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_FORWARDBUFFERS_H
