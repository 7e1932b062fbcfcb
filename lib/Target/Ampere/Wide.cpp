//===- Wide.cpp - Forward and decode, where warps share a row -------------===//
//
// A wide row's Q and output do not fit one warp's registers. So the columns of
// both are dealt out to several. Each multiplies its columns of Q by those of
// K, and the warps add up their shares through shared memory. All then take the
// same softmax, and each multiplies the weights by its columns of V.
//
// Two buffers are in turn busy and filling, with a barrier between columns:
//
//   products    Q K(i)     P V(i)     Q K(i+1)   P V(i+1)
//   cp.async    V(i)       K(i+1)     V(i+1)     K(i+2)
//
// In latent attention V is the first columns of K. A block finds that out from
// their addresses, and then copies only K, into either buffer by turns:
//
//   cp.async    K(i+1) ...........    K(i+2) ...........
//
//===----------------------------------------------------------------------===//

#include "Target/Ampere/Ampere.h"
#include "Target/Ampere/SplitBlock.h"
#include "Target/Ampere/SplitSchedule.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace meshattn::kernels::gpu {
namespace {

/// Eight threads copy a row, so none has more than one of a tile's keys.
constexpr int64_t kWarps = 8, kThreads = kWarps * kWarpSize;

struct Tiling {
  explicit Tiling(const AttentionWork &work) {
    // How many registers' worth of a row's Q and output a warp has room for.
    bool isF32 = work.type.isF32();
    int64_t words = work.headSize / (isF32 ? 1 : 2) + work.valueSize;
    int64_t most = isF32 ? 192 : 240;
    ways = isF32 ? 4 : 2;
    if (words > ways * most)
      ways *= 2;
    rows = kWarps / ways * kStep;
    keys = isF32 ? 16 : 32;
  }

  /// How many warps share a row, and a tile's sides.
  int64_t ways, rows, keys;
};

struct Buffers {
  /// Q is at the start before the keys are, and a final output after them.
  SharedTile staging(Pointer start, int64_t width) const {
    return SharedMemory{start}.dealtTile(work.type, tiling.rows, width,
                                         tiling.ways);
  }
  int64_t bytes() const {
    return std::max(memory.bytes,
                    tiling.rows * staging({}, work.widest()).pitch);
  }

  const AttentionWork &work;
  const Tiling &tiling;
  SharedMemory memory = {};
  SharedTile tiles =
      memory.dealtTile(work.stored, tiling.keys, work.widest(), tiling.ways, 2);
  Shares shares{memory, tiling.rows, tiling.keys, tiling.ways};
  /// K's and V's, of an even turn and then of an odd one.
  TokenTable scales{memory, tiling.keys, work.quantized ? 4 : 0};
  TagTable keyTags{memory, tiling.keys, work.needsKeyIndices()};
  WorkList list{memory, kThreads};
};

class Block : SplitBlock, Buffers {
public:
  Block(const Entry &entry, const Tiling &tiling, const ForwardSteps &head,
        Expr firstTileRow)
      : SplitBlock(entry, head, firstTileRow, kThreads, tiling.rows,
                   tiling.keys),
        Buffers{config, tiling, {scratch}} {}

  void run() {
    holdRows(scorePatch.rows(firstTileRow));
    SharedTile staged = staging(scratch, config.headSize);
    fetchQueries(staged, team, firstTileRow);
    Bounds queries = queryBounds();
    awaitCopies(emit);
    LeftFactor q = keep(queryPatch, staged, config.stored);
    barrier(emit);
    attendToAll(outputPatch, firstTileRow, list, queries, [&](Expr count) {
      emit.when(count > 0, [&] {
        fetchKeys(emit.i32(0), locate(list[emit.i32(0)], place));
      });
      carry(unit, state).loop(0, count, 1, [&](Expr turn) {
        attend(q, turn, count);
      });
      keepLastLoopRolled(emit);
    });
    finish();
  }

private:
  using Key = std::pair<ForwardSteps, Expr>;

  /// An i1: whether each key's row of V starts where its row of K does.
  Expr valuesAreKeys() const {
    Terms k(config.k), v(config.v);
    if (config.valueSize > config.headSize ||
        k.indices.size() != v.indices.size())
      return emit.boolean(false);
    Scope own(head);
    Expr same = emit.make<LLVM::ICmpOp>(LLVM::ICmpPredicate::eq,
                                        own.start(k, config.stored).address,
                                        own.start(v, config.stored).address);
    for (auto [index, other, stride, otherStride] :
         llvm::zip(k.indices, v.indices, k.strides, v.strides))
      if (tile::isTile(index) || tile::isTile(other))
        same = same & emit.boolean(index == other) &
               (own.scalar(stride) == own.scalar(otherStride));
    if (config.strided)
      same = same & (head.stepOf(config.k) == head.stepOf(config.v));
    return same;
  }

  SharedTile keysOf(Expr turn) const {
    return tiles[select(isLatent, turn & 1, 0)].leading(config.headSize,
                                                        kStep * tiling.ways);
  }
  SharedTile valuesOf(Expr turn) const {
    return tiles[select(isLatent, turn & 1, 1)].leading(config.valueSize,
                                                        kStep * tiling.ways);
  }
  TokenTable scalesOf(Expr turn) const {
    TokenTable own = scales;
    own.start = own.start + (turn & 1) * (2 * tiling.keys * kWordBytes);
    return own;
  }

  /// A key that is not real gets zeros, so K's tile can also serve as V's.
  void fetch(const SharedTile &target, tile::LoadOp load,
             const Key &key) const {
    auto source = [&](Expr) -> SharedTile::Source {
      return {key.first.rowOf(load, config.stored), key.second};
    };
    target.gather(chunks, source, head.stepOf(load));
  }

  void fetchKeys(Expr turn, const Key &key) const {
    fetch(keysOf(turn), config.k, key);
    if (!config.quantized)
      return;
    Expr which = chunks.column / chunks.width;
    emit.when((which < 2) & (chunks.row < tiling.keys), [&] {
      fetchScale(scalesOf(turn).start.as(emit.getF32Type()) +
                     (which * tiling.keys + place),
                 which == 0, key.first, key.second);
    });
  }

  void attend(const LeftFactor &q, Expr turn, Expr count) {
    // What these read from global memory arrives during the wait.
    Visit visit = list[turn];
    Key own = locate(visit, place);
    Key next = locate(list[min(turn + 1, count - 1)], place);
    auto fetchNext = [&] {
      emit.when(turn + 1 < count, [&] { fetchKeys(turn + 1, next); });
    };
    awaitCopies(emit);
    emit.when(isLatent, fetchNext,
              [&] { fetch(valuesOf(turn), config.v, own); });
    PendingRow writeTags =
        keyTags.fetch(thread, visit.isPartial() | config.alwaysNeedsTags(),
                      head.keys, visit.first());
    emit.when(hasRows, [&] {
      shares.put(team, multiplyShare(scorePatch, q,
                                     transposed({keysOf(turn), config.type}),
                                     queryPatch.columnStrip));
    });
    writeTags();

    commitCopies(emit);
    emit.when(!isLatent, [&] { awaitOwnCopies(emit, 0); });
    barrier(emit);
    emit.when(!isLatent, fetchNext);
    carry(unit, state).when(hasRows, [&] {
      Coordinates places = scorePatch.columns(emit.i32(0));
      absorb(outputPatch, shares.total(team, scorePatch), visit, keyTags,
             places, {valuesOf(turn), config.type}, scalesOf(turn));
    });
  }

  void finish() {
    Expr leads = thread < column.size;
    mend(outputPatch, firstTileRow, hasRows);
    // A partial may be updated in place, and other warps read it until here.
    barrier(emit);
    if (config.has(Trait::Decodes))
      return storeSplit(outputPatch, firstTileRow, hasRows, leads);
    Fragment output = head.at(outputPatch.rows(firstTileRow))
                          .finish(state.softmax, leads)
                          .output(state.accumulator);
    if (!config.finalizes)
      return outputPatch.store(output, head.result, firstTileRow, lastRow + 1);
    SharedTile staged = staging(scratch, config.valueSize);
    outputPatch.stage(output, staged);
    barrier(emit);
    staged.write(team, head.result, firstTileRow, lastRow + 1);
  }

  /// The warps that have the same columns.
  Team column{thread % (kThreads / tiling.ways), kThreads / tiling.ways};
  Patch scorePatch{column, tiling.rows, tiling.keys};
  Patch queryPatch{team, tiling.rows, config.headSize, tiling.ways};
  Patch outputPatch =
      patchFor({team, tiling.rows, config.valueSize, tiling.ways},
               config.stored, config.type);
  SharedTile::Chunks chunks = tiles.chunksOf(team);
  /// Which of a tile's keys this thread copies.
  Expr place = chunks.row % tiling.keys;
  /// A warp with no rows only copies.
  Expr hasRows = firstTileRow + scorePatch.rowStrip.first <= lastRow;
  Expr isLatent = valuesAreKeys();
};

class Wide final : public BlockSchedule<Block, Tiling> {
public:
  Wide(const AttentionWork &work, const Tiling &tiling)
      : BlockSchedule(work, tiling, tiling.rows) {}

  Resources resources() const override {
    return {kThreads, Buffers{work, tiling}.bytes()};
  }

  LogicalResult assignLayouts(tile::KernelOp op) const override {
    Attribute shared = inShared(op, tile::Form::Rows);
    return ForwardProgram(op).assignLayouts(
        {tiling.rows, tiling.keys,
         inWarps(op, kWarps / tiling.ways, tiling.ways), shared, shared,
         shared});
  }
};

} // namespace

std::unique_ptr<Schedule> ampere::scheduleWide(const AttentionWork &work) {
  return std::make_unique<Wide>(work, Tiling(work));
}

} // namespace meshattn::kernels::gpu
