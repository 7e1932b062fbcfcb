//===- Decode.cpp - The decode schedule for mma.sync ----------------------===//
//
// A block takes one split of one KV head's keys, for up to 64 of the rows that
// read it. A warp multiplies 16 rows by a slice of 16 keys at a time. How the
// warps share a tile's four slices depends on how many rows there are:
//
//   rows       warp 0         warp 1         warp 2         warp 3
//   to 16      slice 0        slice 1        slice 2        slice 3
//   to 32      slices 0, 2    slices 0, 2    slices 1, 3    slices 1, 3
//   to 64      all            all            all            all
//
// Keys pass through a ring, with a stage for each tile that is in use or in
// flight. A warp copies in one slice of it: each lane finds where one key is,
// and hands that to the lanes that move its rows.
//
// One barrier a tile publishes its stage of the ring and frees the one before.
// Warps that have the same rows merge their partials at the end.
//
// With rows for every warp, as in chunked prefill, arithmetic is the bound.
// Where registers allow, a warp then takes a whole tile at once. Two stages are
// enough, and in the room of the others each warp widens its slice of a
// quantized tile for all four, at the cost of a second barrier.
//
//===----------------------------------------------------------------------===//

#include "Target/Ampere/Ampere.h"
#include "Target/Ampere/SplitBlock.h"
#include "Target/Ampere/SplitSchedule.h"

using namespace mlir;

namespace meshattn::kernels::gpu {
namespace {

/// A thread holds this many of a warp's 16 rows.
constexpr unsigned kHeldRows = kStep / kSquare;

/// Two such blocks share a multiprocessor of sm_80. That keeps as many bytes
/// in flight as a third stage would, with twice the warps.
constexpr int64_t kModestBytes = 81 << 10;

/// A tile of keys as they are stored. One that is not real has zeros for its
/// rows and scales.
struct Stage {
  /// Rows of 32 or 64 bytes share lines, so that no copy moves only zeros.
  SharedTile rowsOf(int64_t width) {
    int64_t bytes = width * bytesOf(config.stored);
    return memory.tile(config.stored, keys, width, 1,
                       bytes == 32 || bytes == 64 ? tile::Form::Narrow
                                                  : tile::Form::Rows);
  }

  const AttentionWork &config;
  int64_t keys;
  SharedMemory memory = {};
  SharedTile k = rowsOf(config.headSize), v = rowsOf(config.valueSize);
  /// K's, and V's.
  TokenTable scales{memory, keys, config.quantized ? 2 : 0};
  TagTable tags{memory, keys, config.needsKeyIndices()};
};

/// The K and V of a quantized stage, in the type that they are multiplied as.
struct Widened {
  SharedTile like(const SharedTile &stored) {
    return memory.tile(stage.config.type, stored.rows, stored.pitch)
        .leading(stored.width, 1);
  }

  const Stage &stage;
  SharedMemory memory = {};
  SharedTile k = like(stage.k), v = like(stage.v);
};

SharedTile sliceOf(const SharedTile &tile, Expr index) {
  return tile.slice(tile::Side::Rows, index * kStep, kStep);
}

/// A block's warps, and its sizes and offsets in shared memory. The ring is at
/// 0, and at the end the warps' partials are.
struct Tiling {
  Tiling(const AttentionWork &config, int64_t warps, int64_t stages)
      : warps(warps), stages(stages),
        takesWholeTiles(!config.type.isF32() && config.widest() <= 128) {
    Stage stage{config, side()};
    stageBytes = llvm::alignToPowerOf2(stage.memory.bytes, kLineBytes);
    // Tensor cores have Q in registers before the ring starts to fill.
    q = config.type.isF32() ? stages * stageBytes : 0;
    int64_t held = heldColumns(llvm::alignToPowerOf2(config.valueSize, kStep));
    list = std::max(
        {stages * stageBytes,
         q + side() * SharedTile::pitchOf(config.type, config.headSize),
         threads() * kHeldRows * (held + 2) * kWordBytes});
    int64_t withWidened = 2 * stageBytes + Widened{stage}.memory.bytes;
    widensOnce =
        config.quantized && takesWholeTiles && withWidened < kModestBytes;
    list = std::max(list, widensOnce ? withWidened : 0);
    SharedMemory all{{}, list};
    WorkList visits(all, threads());
    bytes = all.bytes;
  }

  int64_t threads() const { return warps * kWarpSize; }
  /// The rows of a tile, and its keys.
  int64_t side() const { return warps * kStep; }

  int64_t warps, stages, stageBytes, q, list, bytes;
  /// What it does with rows for every warp.
  bool takesWholeTiles, widensOnce;
};

class Block : SplitBlock {
public:
  /// For the tile of `head`'s rows from `firstTileRow` on.
  Block(const Entry &entry, const Tiling &tiling, const ForwardSteps &head,
        Expr firstTileRow)
      : SplitBlock(entry, head, firstTileRow, tiling.threads(), tiling.side(),
                   tiling.side()),
        tiling(tiling) {
    for (int64_t count = 1; count < tiling.warps; count *= 2)
      rowWarps =
          select(firstTileRow + count * kStep <= lastRow, 2 * count, rowWarps);
    Expr index = thread / kWarpSize;
    firstRow = firstTileRow + index % rowWarps * kStep;
    firstSlice = index / rowWarps;
    holdRows(outputPatch.rows(firstRow));
    isWhole = (rowWarps == tiling.warps) & tiling.takesWholeTiles;
    isShallow = isWhole & tiling.widensOnce;
  }

  void run() {
    SharedTile staged = SharedTile(scratch + tiling.q, config.type, kStep,
                                   config.headSize)[thread / kWarpSize];
    fetchQueries(staged, warpTeam, firstRow);
    Bounds queries = queryBounds();
    awaitCopies(emit);
    LeftFactor q =
        keep({warpTeam, kStep, config.headSize}, staged, config.stored);
    attendToAll(outputPatch, firstRow, list, queries,
                [&](Expr count) { attendToList(q, count); });
    mergeWarps();
    mend(outputPatch, firstRow, firstSlice == 0);
    storeSplit(outputPatch, firstRow, firstSlice == 0, firstSlice == 0);
  }

private:
  Stage stageOf(Expr turn) const {
    Expr index = select(isShallow, turn & 1, turn % tiling.stages);
    return {config, tiling.side(), {scratch + index * tiling.stageBytes}};
  }

  /// Starts to copy in this warp's slice of the `turn`th tile.
  void fetch(Expr turn, ForwardSteps steps, Expr isReal) const {
    Expr index = thread / kWarpSize, lane = warpTeam.thread;
    Expr areReal = ballot(isReal);
    auto copy = [&](const SharedTile &tile, tile::LoadOp load) {
      Pointer own = steps.rowOf(load, config.stored);
      auto source = [&](Expr row) -> SharedTile::Source {
        return {{valueOfLane(own.address, row), own.element},
                (areReal >> row & 1) != 0};
      };
      tile.gather(tile.chunksOf(warpTeam), source,
                  config.strided ? steps.scalar(load.getStep()) : Expr());
    };
    Stage target = stageOf(turn);
    copy(sliceOf(target.k, index), config.k);
    copy(sliceOf(target.v, index), config.v);
    if (!config.quantized)
      return;
    // Half of the lanes bring K's scales, and half V's.
    fetchScale(target.scales.start.as(emit.getF32Type()) +
                   (lane / kStep * tiling.side() + ownKey),
               lane < kStep, steps, isReal);
  }

  /// The loop starts early, with turns that only fill the ring.
  void attendToList(const LeftFactor &q, Expr count) {
    Expr lead = select(isShallow, 1, emit.i32(tiling.stages - 1));
    Variables carried = carry(unit, state);
    carried.loop(select(count > 0, 0 - lead, count), count, 1, [&](Expr turn) {
      // What these read from global memory arrives during the wait.
      Expr ahead = turn + lead, current = max(turn, 0);
      auto [steps, isReal] = locate(list[min(ahead, count - 1)], ownKey);
      Visit visit = list[current];
      PendingRow writeTags = stageOf(current).tags.fetch(
          thread, (visit.isPartial() | config.alwaysNeedsTags()) & (turn >= 0),
          head.keys, visit.first());
      emit.when(
          isShallow, [&] { awaitOwnCopies(emit, 0); },
          [&] { awaitOwnCopies(emit, tiling.stages - 2); });
      writeTags();
      barrier(emit);
      emit.when(ahead < count, [&] { fetch(ahead, steps, isReal); });
      commitCopies(emit);
      Stage stage = stageOf(current);
      if (tiling.takesWholeTiles)
        carried.when(isWhole & (turn >= 0),
                     [&] { attendToWhole(q, stage, visit); });
      Expr end = select(isWhole | (turn < 0), 0, emit.i32(tiling.warps));
      carried.loop(firstSlice, end, tiling.warps / rowWarps, [&](Expr index) {
        attend(q, stage, visit, index * kStep, sliceOf(stage.k, index),
               sliceOf(stage.v, index));
      });
      keepLastLoopRolled(emit);
    });
    keepLastLoopRolled(emit);
  }

  void attendToWhole(const LeftFactor &q, const Stage &stage, Visit visit) {
    SharedTile k = stage.k, v = stage.v;
    if (tiling.widensOnce) {
      Widened wide{stage, {scratch, 2 * tiling.stageBytes}};
      // ptxas would find every address before the loop, and spill them. So the
      // thread has a zero added that it cannot foresee.
      Expr own = thread + (visit.word >> 31), index = own / kWarpSize;
      Team lanes{own % kWarpSize, kWarpSize};
      widen(lanes, sliceOf(k, index), sliceOf(wide.k, index));
      widen(lanes, sliceOf(v, index), sliceOf(wide.v, index));
      barrier(emit);
      k = wide.k;
      v = wide.v;
    }
    // Scales leave registers for only half as many scores.
    int64_t keys = config.quantized ? k.rows / 2 : k.rows;
    for (int64_t first = 0; first < k.rows; first += keys)
      attend(q, stage, visit, emit.i32(first),
             k.slice(tile::Side::Rows, first, keys),
             v.slice(tile::Side::Rows, first, keys));
  }

  /// `k` and `v` have the stage's keys from `first` on.
  void attend(const LeftFactor &q, const Stage &stage, Visit visit, Expr first,
              const SharedTile &k, const SharedTile &v) {
    Patch patch(warpTeam, kStep, k.rows);
    Coordinates places = patch.columns(first);
    absorb(outputPatch, multiply(patch, q, transposed({k, config.type})), visit,
           stage.tags, places, {v, config.type}, stage.scales);
  }

  /// The warps of the first slice get the partial over all slices.
  void mergeWarps() {
    Pointer words = scratch.as(emit.getF32Type()) + thread;
    Exprs values = carry(state).values();
    barrier(emit);
    for (auto [index, value] : llvm::enumerate(values))
      words.store(index * team.size, value);
    barrier(emit);

    Expr end = select(firstSlice == 0, emit.i32(tiling.warps), 0);
    carry(state).loop(rowWarps, end, rowWarps, [&](Expr distance) {
      Pointer theirs = words + distance * kWarpSize;
      for (auto [index, value] : llvm::enumerate(values))
        value = theirs.load(index * team.size);
      Running other = state;
      carry(other).assign(values);
      Fragment earlier =
          state.accumulator * head.raiseTo(state.softmax, other.softmax.max);
      Fragment later =
          other.accumulator * head.raiseTo(other.softmax, state.softmax.max);
      state.softmax.sum = state.softmax.sum + other.softmax.sum;
      state.accumulator = earlier + later;
    });
    keepLastLoopRolled(emit);
    barrier(emit);
  }

  const Tiling &tiling;
  Team warpTeam{thread % kWarpSize, kWarpSize};
  /// The key of a tile whose place this lane finds.
  Expr ownKey = thread / kWarpSize * kStep + thread % kStep;
  Patch outputPatch =
      patchFor({warpTeam, kStep, config.valueSize}, config.stored, config.type);
  SharedMemory afterRing{scratch, tiling.list};
  WorkList list{afterRing, team.size};
  /// How many warps have different rows, and this one's first row and slice.
  Expr rowWarps = emit.i32(1), firstRow, firstSlice;
  /// As i1, whether warps take whole tiles, and whether the ring has two stages
  /// for that reason.
  Expr isWhole, isShallow;
};

class Decode final : public BlockSchedule<Block, Tiling> {
public:
  Decode(const AttentionWork &work, const Tiling &tiling)
      : BlockSchedule(work, tiling, tiling.side()) {}

  Resources resources() const override {
    return {tiling.threads(), tiling.bytes};
  }

  LogicalResult assignLayouts(tile::KernelOp op) const override {
    Attribute ring = inShared(op, tile::Form::Rows, tiling.stages);
    return ForwardProgram(op).assignLayouts(
        {tiling.side(), tiling.side(), inWarps(op, tiling.warps),
         inShared(op, tile::Form::Rows), ring, ring});
  }
};

} // namespace

std::unique_ptr<Schedule> ampere::scheduleDecode(const AttentionWork &work) {
  for (int64_t warps : {4, 2})
    for (int64_t stages : {4, 3, 2})
      if (Tiling tiling(work, warps, stages);
          tiling.bytes <= (stages > 2 ? kModestBytes : kMaxSharedBytes))
        return std::make_unique<Decode>(work, tiling);
  return scheduleWide(work);
}

} // namespace meshattn::kernels::gpu
