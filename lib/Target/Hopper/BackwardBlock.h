//===- BackwardBlock.h - What a backward block's roles share --------------===//
//
// The producer feeds three rings: K and V, with one stage, then Q, then dO. A
// stage of Q also has a note, which says which tile this is and holds its
// queries' terms and tags. The consumers follow the notes and class no tiles.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_HOPPER_BACKWARDBLOCK_H
#define MESHATTN_LIB_TARGET_HOPPER_BACKWARDBLOCK_H

#include "Target/Gpu/BackwardGrid.h"
#include "Target/Gpu/SharedTile.h"
#include "Target/Gpu/TokenTable.h"
#include "Target/Gpu/WorkList.h"
#include "Target/Hopper/BackwardTiling.h"

namespace meshattn::kernels::gpu::hopper {

/// The named barriers of the producer and of all the consumers. Each consumer's
/// own follows them.
constexpr int64_t kProducerBarrier = 1, kConsumerBarrier = 2;

/// The barriers of a ring whose stages the producer may have to clean. A stage
/// is whole when its copies have landed and each producer warp has checked its
/// own rows. Only a warp that finds padding waits for the copies.
struct Feed {
  Feed(Pointer start, int64_t stages)
      : copies(start, stages),
        checks(start + Pipeline::bytesOf(stages), stages) {}
  static int64_t bytesOf(int64_t stages) {
    return 2 * Pipeline::bytesOf(stages);
  }

  void initialize(const Roles &roles) const;
  void wait(Expr cursor) const {
    checks.wait(cursor);
    copies.wait(cursor);
  }

  /// Stages are acquired and released in `copies` alone.
  Pipeline copies, checks;
};

/// A tile of one head's queries that the block's keys are visible to.
struct Stop {
  static constexpr int64_t kBytes = 8;
  /// Follows the last one for a tile of keys.
  static Stop end(Emitter &emit) { return {{emit.i32(0)}, emit.i32(-1)}; }

  Expr exists() const { return head >= 0; }

  Visit visit;
  /// An i32.
  Expr head;
};

struct Note {
  void write(Stop stop) const;
  /// For a whole warp.
  Stop read() const;

  Pointer start;
  TokenTable terms;
  TagTable tags;
};

struct BackwardBlock {
  BackwardBlock(const Entry &entry, const BackwardProgram &config,
                const BackwardTiling &tiling);

  /// For one thread, before either role. It also finds the block's work, whose
  /// divisions would crowd the producer's registers.
  void initialize(const Roles &roles) const;
  BackwardWork work() const;
  /// A size, as an i32.
  Expr size(llvm::StringRef name) const;
  BackwardSteps group(const Layout &layout, const BackwardWork &work) const {
    return {config, entry.arguments, layout, work.batch, work.kvHead};
  }
  /// The note in a stage of Q, for a thread of `team`.
  Note note(Expr stage, Team team) const;
  /// Null where there is no room for them.
  std::optional<TagTable> keyTags(Team team) const;
  /// Runs `body` with the first token of each of the block's tiles of keys, and
  /// carries values as a loop does.
  void forEachKeyTile(const BackwardWork &work, llvm::ArrayRef<Expr> initial,
                      llvm::function_ref<Exprs(Expr, Exprs)> body) const;

  Emitter &emit;
  const Entry &entry;
  const BackwardProgram &config;
  BackwardTiling tiling;
  BackwardPlan plan;
  BackwardGrid grid;
  /// The last two are the first of an array of stages.
  SharedTile k, v, q, dout;
  Feed keyFeed, queryFeed, cotangentFeed;
};

void produceBackward(const BackwardBlock &block, const Producer &producer);
void consumeBackward(const BackwardBlock &block, const Consumer &consumer);

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_BACKWARDBLOCK_H
