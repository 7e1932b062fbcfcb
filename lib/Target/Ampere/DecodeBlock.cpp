#include "Target/Ampere/DecodeBlock.h"

#include "Dialect/Tile/Transforms/Elementary.h"
#include "Target/Ampere/KeyRing.h"
#include "Target/Ampere/Products.h"
#include "Target/Gpu/ForwardWork.h"
#include "Target/Gpu/RedoPatch.h"
#include "Target/Gpu/Warp.h"

using namespace mlir;

namespace meshattn::kernels::gpu {
namespace {

/// A thread holds this many of a warp's 16 rows.
constexpr unsigned kHeldRows = kStep / kSquare;

Fragment rowOf(const Fragment &tile, unsigned row) {
  return {1, tile.columns(),
          [&](unsigned, unsigned column) { return tile.at(row, column); }};
}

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
  Block(const Entry &entry, const DecodeConfig &config,
        const DecodeTiling &tiling, const DecodeWork &work);
  void run();

private:
  /// One of a thread's rows. Those past the last repeat it.
  struct Row {
    ForwardHead head;
    Coordinates query;
    Tags tags;
    Expr exists;
  };

  Bounds queryBounds() const;
  Expr listVisits(Expr firstTile, Expr tiles, const Bounds &queries) const;
  Progress attendToList(const KeptFactor &q, const Progress &state,
                        Expr count) const;
  Progress attend(const KeptFactor &q, Progress state, Expr turn, Expr index,
                  Visit visit) const;
  void normalize(Fragment &weights, Fragment &correction, Fragment &unit) const;
  Running mergeWarps(const Running &own) const;
  Running mendRows(Running total) const;

  Expr lastRow() const { return work.rows.count() - 1; }
  const ForwardHead &anyHead() const { return rows.front().head; }
  /// Puts together the tiles of one row that `step` gives for each.
  Fragment byRow(function_ref<Fragment(const Row &, unsigned)> step) const {
    std::array tiles = {step(rows[0], 0), step(rows[1], 1)};
    return {kHeldRows, tiles[0].columns(), [&](unsigned row, unsigned column) {
              return tiles[row].at(0, column);
            }};
  }

  Emitter &emit;
  const DecodeConfig &config;
  const DecodeTiling &tiling;
  const DecodeWork &work;
  Pointer scratch;
  Team team, warpTeam;
  Warp warp;
  Patch scorePatch, outputPatch;
  Cache cache;
  KeyRing ring;
  WorkList list;
  /// How many warps have different rows, and this one's first row and slice.
  Expr rowWarps, firstRow, firstSlice;
  SmallVector<Row, kHeldRows> rows;
};

Block::Block(const Entry &entry, const DecodeConfig &config,
             const DecodeTiling &tiling, const DecodeWork &work)
    : emit(entry.thread.emitter()), config(config), tiling(tiling), work(work),
      scratch(entry.scratch), team{entry.thread, tiling.threads()},
      warpTeam{entry.thread % kWarpSize, kWarpSize},
      warp(entry.thread, config.type), scorePatch(warpTeam, kStep, kStep),
      outputPatch(patchFor({warpTeam, kStep, config.valueSize},
                           config.storedType(), config.type)),
      cache(config, work.arguments, work.batch),
      ring(config, scratch, team, tiling.stages),
      list(scratch + tiling.list, team, team.size), rowWarps(emit.i32(1)) {
  for (int64_t count = 1; count < tiling.warps; count *= 2)
    rowWarps =
        select(work.firstRow + count * kStep <= lastRow(), 2 * count, rowWarps);
  Expr index = team.thread / kWarpSize;
  firstRow = work.firstRow + index % rowWarps * kStep;
  firstSlice = index / rowWarps;
  Fragment held = scorePatch.rows(firstRow).indices;
  for (Expr wanted : held.values()) {
    Expr row = min(wanted, lastRow());
    ForwardHead head = work.head(config, warp, work.rows.head(row));
    Coordinates query{Fragment::of(work.rows.query(row))};
    rows.push_back({head, query,
                    head.queries.tags(query, config.needsQueryIndices()),
                    row == wanted});
  }
}

void Block::run() {
  SharedTile staged(
      scratch + (tiling.q + team.thread / kWarpSize * tiling.warpQueryBytes),
      config.type, kStep, config.headSize);
  staged.gather(warpTeam, [&](Expr place) -> SharedTile::Source {
    Expr row = min(firstRow + place, lastRow());
    return {
        work.head(config, warp, work.rows.head(row)).q[work.rows.query(row)],
        emit.boolean(true)};
  });
  Bounds queries = queryBounds();
  awaitCopies(emit);
  KeptFactor q(scorePatch, staged, config.storedType());

  Progress state{
      {outputPatch.zeros(), anyHead().start(scorePatch.rows(firstRow))}, {}};
  bool hasUnit = config.quantized && config.type.isF16();
  if (hasUnit)
    state.unit = Fragment::filled(kHeldRows, 1, emit.f32(0));
  Expr allTiles = ceilDiv(work.size("keys"), tiling.side());
  Expr tiles = ceilDiv(max(allTiles - work.split, 0), work.size("splits"));
  state = state.with(emit.loop(
      0, tiles, team.size, state.values(), [&](Expr first, const Exprs &held) {
        return attendToList(q, state.with(held),
                            listVisits(first, tiles, queries))
            .values();
      }));
  if (hasUnit)
    state.accumulator = state.accumulator * state.unit;

  Running total = mendRows(mergeWarps(state));
  for (auto [index, row] : llvm::enumerate(rows)) {
    // A query past the end stores nothing.
    Expr stores = row.exists & (firstSlice == 0);
    Expr query = row.query.indices.at(0);
    row.head.finish(
        {rowOf(total.softmax.max, index), rowOf(total.softmax.sum, index)},
        {Fragment::of(select(stores, query, work.size("queries")))});
    emit.when(stores, [&] {
      outputPatch.storeRow(rowOf(total.accumulator, index),
                           row.head.acc[query]);
    });
  }
}

/// A run's stored bounds would count the padding after a lone query, and so
/// leave every tile partial.
Bounds Block::queryBounds() const {
  auto boundsOf = [&](Expr query) -> Bounds {
    Tags tags = anyHead().queries.tags({Fragment::of(query)});
    Expr position = tags.position.at(0), segment = max(tags.segment.at(0), -1);
    return {position, position, segment, segment};
  };
  Expr first = work.rows.query(work.firstRow);
  Expr last =
      work.rows.query(min(work.firstRow + (tiling.side() - 1), lastRow()));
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
  Expr key =
      (work.split + min(own, tiles - 1) * work.size("splits")) * tiling.side();
  Bounds keys = anyHead().keys.bounds(key, tiling.side());
  auto addHead = [&](Expr index, const Exprs &known) {
    TileClass pair = work.head(config, warp, work.rows.firstHead + index)
                         .classify(queries, keys);
    return Exprs{known[0] | pair.visible, known[1] & pair.full};
  };
  // Only a mask function tells the heads apart.
  Exprs none = {emit.boolean(false), emit.boolean(true)};
  Exprs all = config.visibility.function
                  ? emit.loop(0, work.rows.headCount, 1, none, addHead)
                  : addHead(emit.i32(0), none);
  return list.fill(key, keys, {all[0] & (own < tiles), all[1]});
}

/// The loop starts early, with turns that only fill the ring.
Progress Block::attendToList(const KeptFactor &q, const Progress &state,
                             Expr count) const {
  int64_t lead = tiling.stages - 1;
  auto takeTurn = [&](Expr turn, const Exprs &before) {
    // What these read from global memory arrives during the wait.
    Expr ahead = turn + lead, current = max(turn, 0);
    KeyRing::Located next =
        ring.locate(cache, anyHead().keys, list[min(ahead, count - 1)]);
    Visit visit = list[current];
    TagTable tags = ring.tags(current);
    TokenTable::Row own =
        tags.fetch((visit.isPartial() | config.alwaysNeedsTags()) & (turn >= 0),
                   anyHead().keys, visit.first());
    awaitOwnCopies(emit, lead - 1);
    tags.write(own);
    barrier(emit);
    emit.when(ahead < count,
              [&] { ring.fetch(ahead, cache, work.kvHead, next); });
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

Progress Block::attend(const KeptFactor &q, Progress state, Expr turn,
                       Expr index, Visit visit) const {
  KeyRing::Slice slice = ring.slice(turn, index);
  auto scaled = [&](const Fragment &tile, int64_t field) {
    if (!config.quantized)
      return tile;
    return map([](Expr value,
                  Expr scale) { return value * scale.bitcast(value.type()); },
               tile, slice.scales.read(scorePatch.columns(emit.i32(0)), field));
  };
  auto tagsOf = [&](const Row &row) {
    return [&] {
      return std::pair{row.tags,
                       ring.tags(turn).read(scorePatch.columns(index * kStep))};
    };
  };
  Fragment products =
      scaled(multiply(scorePatch, q, transposed({slice.k, config.type})), 0);
  Fragment scores = byRow([&](const Row &row, unsigned held) {
    return row.head.score(rowOf(products, held), row.query, tagsOf(row),
                          !visit.isPartial());
  });
  Softmax::Update update = anyHead().softmax.update(state.softmax, scores);
  Fragment weights =
      scaled(byRow([&](const Row &row, unsigned held) {
               return row.head.drop(rowOf(update.weights, held), tagsOf(row));
             }),
             1);
  if (state.unit.rows() > 0)
    normalize(weights, update.correction, state.unit);
  state.accumulator = accumulate(
      outputPatch, warp.rescale(state.accumulator, update.correction), weights,
      {slice.v, config.type});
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
  unit = map(raise, earlier, reduceRows(map(abs, weights), greater));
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
  Softmax softmax(warp, std::nullopt);
  auto addWarp = [&](Expr distance, const Exprs &held) {
    Pointer theirs = words + distance * kWarpSize;
    Exprs loaded;
    for (size_t index = 0; index < held.size(); ++index)
      loaded.push_back(theirs.load(index * team.size));
    Running total = own.with(held), other = own.with(loaded);
    Fragment earlier =
        total.accumulator * softmax.raise(total.softmax, other.softmax.max);
    Fragment later =
        other.accumulator * softmax.raise(other.softmax, total.softmax.max);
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
  total.softmax.sum = byRow([&](const Row &row, unsigned held) {
    return Fragment::of(
        select(row.exists & (firstSlice == 0), total.softmax.sum.at(held), 0));
  });
  return mend(outputPatch, anyHead(), total, /*width=*/4,
              [&](const Layout &layout, Expr place,
                  function_ref<void(const Redo &)> use) {
                Expr isFirst = place < kSquare;
                ForwardHead head = work.head(
                    config, layout,
                    select(isFirst, rows[0].head.head, rows[1].head.head));
                Expr query = work.rows.query(min(firstRow + place, lastRow()));
                use({config, head, query, work.split, emit.i32(tiling.side())});
              });
}

} // namespace

DecodeTiling::DecodeTiling(const DecodeConfig &config, int64_t warps,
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

std::optional<DecodeTiling> DecodeTiling::of(const DecodeConfig &config) {
  constexpr int64_t kMaxSize = 256;
  // Two such blocks share a multiprocessor of sm_80. That keeps as many bytes
  // in flight as a third stage would, with twice the warps.
  constexpr int64_t kModestBytes = 81 << 10;
  if (std::max(config.headSize, config.valueSize) <= kMaxSize)
    for (int64_t warps : {4, 2, 1})
      for (int64_t stages : {4, 3, 2})
        if (DecodeTiling tiling(config, warps, stages);
            tiling.bytes <= (stages > 2 ? kModestBytes : kMaxSharedBytes))
          return tiling;
  return std::nullopt;
}

void attendByBlock(const Entry &entry, const DecodeConfig &config,
                   const DecodeTiling &tiling, const DecodeWork &work) {
  Block(entry, config, tiling, work).run();
}

} // namespace meshattn::kernels::gpu
