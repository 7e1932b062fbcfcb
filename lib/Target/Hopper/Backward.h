//===- Backward.h - What a backward block's roles share -------------------===//
//
// The producer feeds three rings: K and V, with one stage, then Q, then dO. A
// stage of Q also has a note, which says which tile this is and holds its
// queries' terms and tags. The consumers follow the notes and class no tiles.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_HOPPER_BACKWARD_H
#define MESHATTN_LIB_TARGET_HOPPER_BACKWARD_H

#include "Target/Gpu/BackwardGrid.h"
#include "Target/Gpu/TokenTable.h"
#include "Target/Hopper/Tma.h"
#include "Target/Hopper/Wgmma.h"

namespace meshattn::kernels::gpu::hopper {

/// The named barriers of the producer and of all the consumers. Each consumer's
/// own follows them.
constexpr int64_t kProducerBarrier = 1, kConsumerBarrier = 2;

struct BackwardTiling {
  int64_t queries, keys, warpgroups;
  /// The buffers for Q, for dO, and for the scores on their way to a product.
  int64_t stages, cotangentStages, scoreStages;
};

/// The barriers of a ring whose stages the producer may have to clean. A stage
/// is whole when its copies have landed and each producer warp has checked its
/// own rows. Only a warp that finds padding waits for the copies.
struct Feed : Pipeline {
  Feed(SharedMemory &memory, int64_t stages)
      : Pipeline(pipelineIn(memory, stages)),
        checks(pipelineIn(memory, stages)) {}

  void waitWhole(Expr cursor) const {
    checks.wait(cursor);
    wait(cursor);
  }

  /// No stage is acquired or released here.
  Pipeline checks;
};

/// A tile of one head's queries that the block's keys are visible to. One whose
/// head is -1 follows the last for a tile of keys.
struct Stop {
  Visit visit;
  Expr head;
};

struct Note {
  /// Where a query's terms are. Each 8 have their even ones first, so that
  /// ldmatrix can deal them out to the threads that hold their columns.
  static Expr placeOf(Expr query) {
    return (query & ~7) | (query & 1) << 2 | (query & 6) >> 1;
  }

  const AttentionWork &config;
  int64_t queries;
  SharedMemory memory = {};
  /// It has minus delta.
  TokenTable terms{memory, queries, kDelta + 1};
  Noted<Stop> stop{memory};
  TagTable tags{memory, queries, config.needsQueryIndices()};
};

/// Of a producer warp's tiles.
struct Ballots {
  Expr visible, partial;
};

struct BackwardBuffers {
  static BackwardBuffers of(const AttentionWork &config,
                            const BackwardTiling &tiling, Pointer start = {}) {
    int64_t most = BackwardBuffers{config, tiling}.memory.bytes;
    return {config, tiling, most <= kSharedCapacity, {start}};
  }

  SharedTile ring(int64_t rows, int64_t width, int64_t stages) {
    return memory.tile(config.type, rows, width, stages, tile::Form::Panels);
  }
  /// P and dS are the transposes of what the products left, whose rows fill
  /// whole panels.
  SharedTile scores(int64_t stages) {
    return keysAreRows ? ring(tiling.queries, tiling.keys, stages)
                       : ring(tiling.keys, tiling.queries, stages);
  }

  const AttentionWork &config;
  const BackwardTiling &tiling;
  bool hasRoom = true;
  SharedMemory memory = {};

  /// Whether each consumer has 64 keys as the rows of its scores. If not, the
  /// rows are 64 queries.
  bool keysAreRows = tiling.keys == tiling.warpgroups * kGroupRows;
  /// Without room for all, threads whose rows are queries add dQ from their
  /// registers, and those whose rows are keys load their own keys' tags.
  bool stagesQueryGrads = hasRoom || keysAreRows;
  bool stagesKeyTags = hasRoom || !keysAreRows;
  /// The head and value sizes, rounded up to what the products need. Where dS
  /// is staged with queries along its lines, warpgroups cannot split them, and
  /// so must split dQ along the head.
  int64_t headWidth = llvm::alignTo(
      config.headSize, (keysAreRows ? 1 : tiling.warpgroups) * kGroupRows);
  int64_t valueWidth = paddedWidth(config.type, config.valueSize);

  SharedTile k = ring(tiling.keys, headWidth, 1);
  SharedTile v = ring(tiling.keys, valueWidth, 1);
  int64_t keyBytes = memory.bytes;
  SharedTile q = ring(tiling.queries, headWidth, tiling.stages);
  SharedTile dout = ring(tiling.queries, valueWidth, tiling.cotangentStages);
  SharedTile stagedGrads = scores(tiling.scoreStages);
  SharedTile stagedWeights = scores(keysAreRows ? 0 : tiling.scoreStages);
  Pointer queryGrads =
      memory.take(stagesQueryGrads ? q.rows * headWidth * kWordBytes : 0);
  int64_t noteBytes =
      llvm::alignTo(Note{config, tiling.queries}.memory.bytes, kChunkBytes);
  Pointer notes = memory.take(tiling.stages * noteBytes);
  TagTable keyTags{memory, k.rows, config.needsKeyIndices(), stagesKeyTags};
  /// These would crowd the producer's registers, and so would finding the work.
  Noted<BackwardWork> assigned{memory};
  Noted<Bounds> keyBounds{memory};
  Noted<Ballots> ballots{memory, kGroupWarps};
  Feed keys{memory, 1}, queries{memory, tiling.stages};
  Feed cotangents{memory, tiling.cotangentStages};
};

struct BackwardBlock : Thread, BackwardBuffers {
  BackwardSteps groupOf(const BackwardWork &work, const Layout &layout) const {
    return {program, arguments, layout, work.batch, work.kvHead};
  }
  Note noteAt(Expr stage) const {
    return {config, tiling.queries, {notes + stage * noteBytes}};
  }
  /// Runs `body` with the first token of each of the block's tiles of keys.
  void forEachKeyTile(const BackwardWork &work, const Variables &carried,
                      llvm::function_ref<void(Expr)> body) const {
    if (!config.deterministic)
      return body(work.keys.first);
    carried.loop(work.keys.first, size("keys"), work.keys.step, body);
  }

  // The two roles.
  void produce(const Producer &producer) const;
  void consume(const Consumer &consumer) const;

  const BackwardProgram &program;
};

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_BACKWARD_H
