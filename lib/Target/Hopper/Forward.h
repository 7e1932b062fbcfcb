//===- Forward.h - What the forward kernel's warps share ------------------===//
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

#ifndef MESHATTN_LIB_TARGET_HOPPER_FORWARD_H
#define MESHATTN_LIB_TARGET_HOPPER_FORWARD_H

#include "Target/Gpu/ForwardWork.h"
#include "Target/Gpu/TokenTable.h"
#include "Target/Hopper/Wgmma.h"

namespace meshattn::kernels::gpu::hopper {

struct ForwardTiling {
  Roles roles() const {
    int64_t consumers = queries / kGroupRows;
    return {consumers, consumers == 3 ? 32 : 40, cluster};
  }

  /// How many queries a tile has of each head.
  int64_t tokens() const { return queries / heads; }

  /// A tile's rows, 64 for each consumer, and its columns.
  int64_t queries, keys;
  /// How many tiles of K, and of V, shared memory holds.
  int64_t stages;
  /// Whether a consumer's softmax runs under its own product with V.
  int64_t overlap;
  /// Whether consumers take turns to start their products.
  int64_t pingpong;
  /// How many tiles of Q, which the output replaces, shared memory holds.
  int64_t queryStages;
  /// By how many powers of two a weight may exceed 1 before its row's maximum
  /// is raised.
  int64_t threshold;
  /// Whether a mask that leaves each row its first keys is applied as bits.
  int64_t bitMasks;
  /// The greatest softcap that takes the hardware's tanh.
  int64_t tanhCap;
  /// How many query heads share a tile's rows, one after another.
  int64_t heads;
  /// How many blocks take neighbouring tiles of queries, and each copy a part
  /// of K and V for all.
  int64_t cluster;
};

/// A tile of queries, of heads up to `endHead` that read one KV head, as i32.
struct Item {
  enum State : uint8_t { kSeesKeys, kSeesNothing, kEnd };

  Assignment work;
  Expr kvHead, endHead, state;
};

/// A visit of an item's, with the sign bit set on its last. K's loader may find
/// that each row of a partial one sees some first keys and no others. The visit
/// is then not partial but cut, and those counts take the place of its tags.
struct Step {
  static constexpr int32_t kLast = std::numeric_limits<int32_t>::min();

  static constexpr int32_t kCut = 4;

  Visit visit() const { return {word & ~(kLast | kCut)}; }
  Expr isCut() const { return (word & kCut) != 0; }
  Expr isLast() const { return word < 0; }

  Expr word;
};

struct ForwardBuffers {
  /// The planner runs at most one item ahead, or it would claim work that
  /// another block could start sooner.
  static constexpr int64_t kItemStages = 2;
  /// Enough to hide a search through the bounds of a long row.
  static constexpr int64_t kStepStages = 8;

  SharedTile ring(int64_t rows, int64_t width, int64_t stages) {
    return memory.tile(config.type, rows, width, stages, tile::Form::Panels);
  }

  /// Whether steps may be cut. Mask functions and tensors seldom would be.
  bool cutsSteps() const {
    using enum Trait;
    return tiling.bitMasks && tiling.queries <= 2 * tiling.keys &&
           !config.has(AlwaysTags | ColumnIndices | MaskReads | LongMask);
  }

  const AttentionWork &config;
  const ForwardTiling &tiling;
  SharedMemory memory = {};
  // Each is the first of the stages that a pipeline guards.
  SharedTile q =
      ring(tiling.queries, config.finalizes ? config.widest() : config.headSize,
           tiling.queryStages);
  SharedTile k = ring(tiling.keys, config.headSize, tiling.stages);
  SharedTile v = ring(tiling.keys, config.valueSize, tiling.stages);
  TagTable queryTags{memory, tiling.queries, config.needsQueryIndices(),
                     tiling.queryStages};
  TagTable keyTags{memory, tiling.keys, config.needsKeyIndices(),
                   tiling.stages};
  Noted<Item> itemNotes{memory, kItemStages};
  /// The second are copies, which come with K.
  Noted<Step> stepNotes{memory, kStepStages}, keyNotes{memory, tiling.stages};
  Pipeline items = pipelineIn(memory, kItemStages);
  Pipeline steps = pipelineIn(memory, kStepStages);
  Pipeline queries = pipelineIn(memory, tiling.queryStages);
  Pipeline keys = pipelineIn(memory, tiling.stages);
  Pipeline values = pipelineIn(memory, tiling.stages);
  /// Where a tile of V that has padding lands, before it joins `values`. In a
  /// cluster each stage has its own, as another block's loader may be ahead.
  int64_t landingCount = tiling.cluster > 1 ? tiling.stages : 1;
  Pointer landings = memory.take(landingCount * Mbarrier::kBytes);
};

struct ForwardBlock : Thread, ForwardBuffers {
  /// Runs `body` on each item as it comes, with the cursor of `items`, which
  /// serves for `queries` too. Returns the cursor after the last.
  Expr readItems(const Variables &carried,
                 llvm::function_ref<void(Expr)> body) const {
    Expr cursor = emit.i32(0);
    auto awaitItem = [&] {
      items.wait(cursor);
      return itemAt(cursor).state != int{Item::kEnd};
    };
    carry(carried, cursor).loopWhile(awaitItem, [&] {
      body(cursor);
      items.release(cursor);
      // Were the elected lane's branch the turn's last, LLVM would send both
      // sides to the loop's head, and ptxas would take the warp for divergent.
      syncWarp(emit);
      cursor = items.next(cursor);
    });
    return cursor;
  }

  Item itemAt(Expr cursor) const {
    return itemNotes[items.stage(cursor)].read();
  }
  /// Q or the output, by their `width`.
  SharedTile rowsAt(Expr cursor, int64_t width) const {
    return q[queries.stage(cursor)].slice(tile::Side::Columns, 0, width);
  }
  ForwardSteps headOf(const Assignment &work, const Layout &layout) const {
    return {program, arguments, layout, {work.batch, work.head}};
  }

  /// Which block of its cluster this is.
  Expr rank() const {
    return tiling.cluster > 1 ? block & (tiling.cluster - 1) : emit.i32(0);
  }

  // The two roles.
  void produce(const Producer &producer) const;
  void consume(const Consumer &consumer) const;

  const ForwardProgram &program;
};

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_FORWARD_H
