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
// One barrier a tile publishes its stage of the ring and frees the one before.
// Warps that have the same rows merge their partials at the end.
//
//===----------------------------------------------------------------------===//

#include "Dialect/Tile/Transforms/Elementary.h"
#include "Target/Ampere/Ampere.h"
#include "Target/Ampere/KeyRing.h"
#include "Target/Ampere/Products.h"
#include "Target/Gpu/ForwardWork.h"
#include "Target/Gpu/Warp.h"

using namespace mlir;

namespace meshattn::kernels::gpu {
namespace {

/// A thread holds this many of a warp's 16 rows.
constexpr unsigned kHeldRows = kStep / kSquare;

/// A block's warps, and its offsets in shared memory. The ring is at 0, and at
/// the end the warps' partials are.
struct DecodeTiling {
  DecodeTiling(const AttentionWork &config, int64_t warps, int64_t stages);

  int64_t threads() const { return warps * kWarpSize; }
  /// The rows of a tile, and its keys.
  int64_t side() const { return warps * kStep; }

  int64_t warps, stages, warpQueryBytes, q, list, bytes;
};

/// What a thread carries from one slice to the next.
struct Progress : Running {
  Exprs values() const {
    Exprs all = unit.values();
    all.append(Running::values());
    return all;
  }
  Progress with(ArrayRef<Expr> values) const {
    return {Running::with(values.drop_front(unit.values().size())),
            unit.with(values)};
  }

  /// If not empty, what each row of the accumulator has yet to be multiplied
  /// by.
  Fragment unit;
};

class Block {
public:
  /// For the tile of `head`'s rows from `firstTileRow` on.
  Block(const Entry &entry, const DecodeTiling &tiling,
        const ForwardSteps &head, Expr firstTileRow);
  void run();

private:
  Bounds queryBounds() const;
  Expr listVisits(Expr firstTile, Expr tiles, const Bounds &queries) const;
  Progress attendToList(const LeftFactor &q, const Progress &state,
                        Expr count) const;
  Progress attend(const LeftFactor &q, Progress state, Expr turn, Expr index,
                  Visit visit) const;
  void normalize(Fragment &weights, Fragment &correction, Fragment &unit) const;
  Running mergeWarps(const Running &own) const;
  Running mendRows(Running total) const;

  Expr size(StringRef name) const {
    return head.arguments[name].to(emit.getI32Type());
  }
  /// The tile's rows past the last repeat it.
  ForwardSteps atRow(Expr row) const {
    return head.at({Fragment::of(min(row, lastRow))});
  }

  Emitter &emit;
  const ForwardProgram &config;
  const DecodeTiling &tiling;
  const ForwardSteps &head;
  /// These are i32.
  Expr split, firstTileRow, lastRow;
  Pointer scratch;
  Team team, warpTeam;
  Warp warp;
  Patch scorePatch, outputPatch;

  KeyRing ring;
  WorkList list;
  /// How many warps have different rows, and this one's first row and slice.
  Expr rowWarps, firstRow, firstSlice;
  /// The steps at this thread's rows, and their queries' tags by plane.
  std::optional<ForwardSteps> rows;
  SmallVector<Fragment> queryTags;
};

Block::Block(const Entry &entry, const DecodeTiling &tiling,
             const ForwardSteps &head, Expr firstTileRow)
    : emit(entry.emit), config(head.program), tiling(tiling), head(head),
      split(head.point[1]), firstTileRow(firstTileRow),
      lastRow(head.rowCount.to(split.type()) - 1), scratch(entry.scratch),
      team{entry.thread, tiling.threads()},
      warpTeam{entry.thread % kWarpSize, kWarpSize},
      warp(entry.thread, config.type), scorePatch(warpTeam, kStep, kStep),
      outputPatch(patchFor({warpTeam, kStep, config.valueSize}, config.stored,
                           config.type)),

      ring(config, scratch, team, tiling.stages),
      list(scratch + tiling.list, team, team.size), rowWarps(emit.i32(1)) {
  for (int64_t count = 1; count < tiling.warps; count *= 2)
    rowWarps =
        select(firstTileRow + count * kStep <= lastRow, 2 * count, rowWarps);
  Expr index = team.thread / kWarpSize;
  firstRow = firstTileRow + index % rowWarps * kStep;
  firstSlice = index / rowWarps;
  rows.emplace(head.at({map([&](Expr row) { return min(row, lastRow); },
                            scorePatch.rows(firstRow).indices)}));
  using enum tile::Plane;
  for (tile::Plane plane : {Index, Position, Segment})
    queryTags.push_back(head.queries.tag(plane, rows->queryIndices()));
}

void Block::run() {
  SharedTile staged(
      scratch + (tiling.q + team.thread / kWarpSize * tiling.warpQueryBytes),
      config.type, kStep, config.headSize);
  staged.gather(staged.chunksOf(warpTeam),
                [&](Expr place) -> SharedTile::Source {
                  return {atRow(firstRow + place).rowOf(config.q, config.type),
                          emit.boolean(true)};
                });
  Bounds queries = queryBounds();
  awaitCopies(emit);
  LeftFactor q = keep(scorePatch, staged, config.stored);

  Progress state{{outputPatch.zeros(), rows->initial()}, {}};
  bool hasUnit = config.quantized && config.type.isF16();
  if (hasUnit)
    state.unit = Fragment::filled(kHeldRows, 1, emit.f32(0));
  Expr allTiles = ceilDiv(size("keys"), tiling.side());
  Expr tiles = ceilDiv(max(allTiles - split, 0), size("splits"));
  state = state.with(emit.loop(
      0, tiles, team.size, state.values(), [&](Expr first, const Exprs &held) {
        return attendToList(q, state.with(held),
                            listVisits(first, tiles, queries))
            .values();
      }));
  if (hasUnit)
    state.accumulator = state.accumulator * state.unit;

  Running total = mendRows(mergeWarps(state));
  total.softmax = head.total(total.softmax);
  ThreadLayout alone;
  ForwardSteps own(config, head.arguments, alone, head.point);
  Fragment held = scorePatch.rows(firstRow).indices;
  for (auto [index, row] : llvm::enumerate(held.values())) {
    auto one = [&](const Fragment &both) { return both.row(index); };
    emit.when((row <= lastRow) & (firstSlice == 0), [&] {
      ForwardSteps steps = own.at({Fragment::of(row)});
      steps.finish({one(total.softmax.max), one(total.softmax.sum)},
                   warp.leadsRow(emit));
      // With no stride, it is the place of whichever row this is.
      Rows place{steps.rowOf(config.stores[0], emit.getF32Type()), emit.i64(0)};
      outputPatch.store(one(total.accumulator), place, emit.i32(0),
                        emit.i32(kStep));
    });
  }
}

/// A run's stored bounds would count the padding after a lone query, and so
/// leave every tile partial.
Bounds Block::queryBounds() const {
  auto boundsOf = [&](Expr query) { return head.queries.boundsOf(query); };
  auto queryOf = [&](Expr row) {
    return atRow(row).queryIndices().indices.at(0);
  };
  Expr first = queryOf(firstTileRow),
       last = queryOf(firstTileRow + (tiling.side() - 1));
  return Bounds::of(
      emit.loop(first + 1, last + 1, 1, boundsOf(first).values(),
                [&](Expr query, const Exprs &known) {
                  return Bounds::of(known).join(boundsOf(query)).values();
                }));
}

/// Each thread classes one of the split's `tiles`, from `firstTile` on.
Expr Block::listVisits(Expr firstTile, Expr tiles,
                       const Bounds &queries) const {
  Expr own = firstTile + team.thread;
  Expr key = (split + min(own, tiles - 1) * size("splits")) * tiling.side();
  Bounds keys = head.keys.bounds(key, tiling.side());
  TileClass pair = head.classify(queries, keys);
  return list.fill(key, keys, {pair.visible & (own < tiles), pair.full});
}

/// The loop starts early, with turns that only fill the ring.
Progress Block::attendToList(const LeftFactor &q, const Progress &state,
                             Expr count) const {
  int64_t lead = tiling.stages - 1;
  auto takeTurn = [&](Expr turn, const Exprs &before) {
    // What these read from global memory arrives during the wait.
    Expr ahead = turn + lead, current = max(turn, 0);
    KeyRing::Located next = ring.locate(head, list[min(ahead, count - 1)]);
    Visit visit = list[current];
    TagTable tags = ring.tags(current);
    TokenTable::Row own =
        tags.fetch((visit.isPartial() | config.alwaysNeedsTags()) & (turn >= 0),
                   head.keys, visit.first());
    awaitOwnCopies(emit, lead - 1);
    tags.write(own);
    barrier(emit);
    emit.when(ahead < count, [&] { ring.fetch(ahead, next); });
    commitCopies(emit);
    Exprs after = emit.loop(
        firstSlice, select(turn < 0, 0, emit.i32(tiling.warps)),
        tiling.warps / rowWarps, before, [&](Expr index, const Exprs &held) {
          return attend(q, state.with(held), current, index, visit).values();
        });
    keepLastLoopRolled(emit);
    return after;
  };
  Exprs last = emit.loop(select(count > 0, -lead, count), count, 1,
                         state.values(), takeTurn);
  keepLastLoopRolled(emit);
  return state.with(last);
}

Progress Block::attend(const LeftFactor &q, Progress state, Expr turn,
                       Expr index, Visit visit) const {
  KeyRing::Slice slice = ring.slice(turn, index);
  ForwardSteps pair = rows->withTags([&](bool ofQueries, tile::Plane plane) {
    return ofQueries
               ? queryTags[static_cast<int>(plane)]
               : ring.tags(turn).read(scorePatch.columns(index * kStep), plane);
  });
  auto scaled = [&](int64_t which) {
    return pair.withScale(
        which, map([&](Expr word) { return word.bitcast(emit.getF32Type()); },
                   slice.scales.read(scorePatch.columns(emit.i32(0)), which)));
  };
  Fragment products =
      multiply(scorePatch, q, transposed({slice.k, config.type}));
  Fragment scores = scaled(0).score(products, !visit.isPartial());
  Fragment correction = pair.raise(state.softmax, pair.peak(scores));
  Fragment weights = pair.weigh(state.softmax, scores);
  weights = scaled(1).apply(weights);
  if (state.unit.rows() > 0)
    normalize(weights, correction, state.unit);
  state.accumulator = multiply(outputPatch, weights, {slice.v, config.type},
                               warp.rescale(state.accumulator, correction));
  return state;
}

/// V's scales would take weights out of f16's range. So a row counts in units
/// of its greatest scaled weight so far.
void Block::normalize(Fragment &weights, Fragment &correction,
                      Fragment &unit) const {
  constexpr double kLeastUnit = 0x1p-100;
  auto greater = [](Expr a, Expr b) { return max(a, b); };
  Fragment earlier = unit * correction;
  auto raise = [&](Expr before, Expr share) {
    return max(max(before, kLeastUnit),
               warp.reduceAcrossThreads(share, greater));
  };
  unit = map(raise, earlier, reduceRows(map(kernels::abs, weights), greater));
  Fragment inverse =
      map([&](Expr value) { return warp.reciprocal(value); }, unit);
  weights = weights * inverse;
  correction =
      map([](Expr before, Expr after,
             Expr by) { return select(before == after, 1, before * by); },
          earlier, unit, inverse);
}

/// The warps of the first slice get the partial over all slices.
Running Block::mergeWarps(const Running &own) const {
  Pointer words = scratch.as(emit.getF32Type()) + team.thread;
  Exprs values = own.values();
  barrier(emit);
  for (auto [index, value] : llvm::enumerate(values))
    words.store(index * team.size, value);
  barrier(emit);

  auto addWarp = [&](Expr distance, const Exprs &held) {
    Pointer theirs = words + distance * kWarpSize;
    Exprs loaded;
    for (size_t index = 0; index < held.size(); ++index)
      loaded.push_back(theirs.load(index * team.size));
    Running total = own.with(held), other = own.with(loaded);
    Fragment earlier =
        total.accumulator * head.raiseTo(total.softmax, other.softmax.max);
    Fragment later =
        other.accumulator * head.raiseTo(other.softmax, total.softmax.max);
    total.softmax.sum = total.softmax.sum + other.softmax.sum;
    return Running{earlier + later, total.softmax}.values();
  };
  values =
      emit.loop(rowWarps, select(firstSlice == 0, emit.i32(tiling.warps), 0),
                rowWarps, values, addWarp);
  keepLastLoopRolled(emit);
  barrier(emit);
  return own.with(values);
}

Running Block::mendRows(Running total) const {
  // What is never stored counts as empty, which is quick to mend.
  auto unlessStored = [&](Expr sum, Expr row) {
    return select((row <= lastRow) & (firstSlice == 0), sum, 0);
  };
  total.softmax.sum =
      map(unlessStored, total.softmax.sum, scorePatch.rows(firstRow).indices);
  return mend(outputPatch, head, firstRow, total, /*width=*/4,
              emit.i32(tiling.side()));
}

DecodeTiling::DecodeTiling(const AttentionWork &config, int64_t warps,
                           int64_t stages)
    : warps(warps), stages(stages),
      warpQueryBytes(kStep *
                     SharedTile::pitchOf(config.type, config.headSize)) {
  int64_t ring = stages * KeyRing::stageBytes(config, warps);
  // Tensor cores have Q in registers before the ring starts to fill.
  q = config.type.isF32() ? ring : 0;
  int64_t columns = llvm::divideCeilSigned(config.valueSize, kStep) * kStep;
  int64_t partials =
      threads() * kHeldRows * (heldColumns(columns) + 2) * kWordBytes;
  list = std::max({ring, q + warps * warpQueryBytes, partials});
  bytes = list + WorkList::bytesOf(threads());
}

class Decode final : public SplitSchedule {
public:
  Decode(const AttentionWork &work, const DecodeTiling &tiling)
      : SplitSchedule(work, tiling.side()), tiling(tiling) {}

  Resources resources() const override {
    return {tiling.threads(), tiling.bytes};
  }

  LogicalResult assignLayouts(tile::KernelOp op) const override {
    Attribute ring = inShared(op, tile::Form::Rows, tiling.stages);
    return ForwardProgram(op).assignLayouts(
        {tiling.side(), tiling.side(), inWarps(op, tiling.warps),
         inShared(op, tile::Form::Rows), ring, ring});
  }

  void lower(tile::KernelOp op, const Entry &entry) const override {
    forEachTile(op, entry, Warp(entry.thread, work.type),
                [&](const ForwardSteps &head, Expr first) {
                  Block(entry, tiling, head, first).run();
                });
  }

private:
  DecodeTiling tiling;
};

} // namespace

std::unique_ptr<Schedule> ampere::scheduleDecode(Attribute own) {
  // Two such blocks share a multiprocessor of sm_80. That keeps as many bytes
  // in flight as a third stage would, with twice the warps.
  constexpr int64_t kModestBytes = 81 << 10;
  AttentionWork work(own);
  for (int64_t warps : {4, 2, 1})
    for (int64_t stages : {4, 3, 2})
      if (DecodeTiling tiling(work, warps, stages);
          tiling.bytes <= (stages > 2 ? kModestBytes : kMaxSharedBytes))
        return std::make_unique<Decode>(work, tiling);
  return scheduleByWarp(own);
}

} // namespace meshattn::kernels::gpu
