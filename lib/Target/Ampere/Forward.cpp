//===- Forward.cpp - The forward schedule for mma.sync --------------------===//
//
// A block takes one tile of queries of one head. It lists the tiles of keys
// that it can see, and then keeps two buffers in turn busy and filling:
//
//   products    Q K(i)     P V(i)     Q K(i+1)   P V(i+1)
//   cp.async    V(i)       K(i+1)     V(i+1)     K(i+2)
//
// One barrier stands between columns. It both publishes the buffer that has
// filled and frees the one that was read.
//
//===----------------------------------------------------------------------===//

#include "Target/Ampere/Ampere.h"
#include "Target/Ampere/Products.h"
#include "Target/Gpu/Entry.h"
#include "Target/Gpu/ForwardWork.h"
#include "Target/Gpu/TokenTable.h"
#include "Target/Gpu/Warp.h"
#include "Target/Gpu/WorkList.h"

using namespace mlir;

namespace meshattn::kernels::gpu {
namespace {

/// The size of `Notes`, rounded up to keep what follows aligned.
constexpr int64_t kNoteWords = 8;

struct Tiling {
  /// The greatest head or value size that the registers have room for.
  int64_t maxSize;
  int64_t warps, warpRows, keys;

  int64_t queries() const { return warps * warpRows; }
  int64_t threads() const { return warps * kWarpSize; }
};

// In order of preference. With 32 rows a warp uses each operand that it loads
// twice, and two blocks of four warps share a multiprocessor. With more keys
// than these, ptxas spills.
constexpr Tiling kTensorCoreTilings[] = {
    {96, 4, 32, 64}, {128, 4, 32, 32}, {256, 8, 16, 64}, {256, 8, 16, 32}};
constexpr Tiling kFmaTilings[] = {
    {64, 4, 32, 32}, {256, 8, 16, 32}, {256, 4, 16, 32}, {256, 4, 16, 16}};

/// Offsets in shared memory. Q is at 0, and at the end the output is.
struct SharedPlan {
  SharedPlan(const AttentionWork &config, const Tiling &tiling) {
    int64_t keyPitch = SharedTile::pitchOf(config.type, config.headSize);
    int64_t valuePitch = SharedTile::pitchOf(config.type, config.valueSize);
    k = tiling.queries() * keyPitch;
    v = k + tiling.keys * keyPitch;
    queryTags = v + tiling.keys * valuePitch;
    keyTags = queryTags +
              TagTable::bytesOf(tiling.queries(), config.needsQueryIndices());
    notes = keyTags + TagTable::bytesOf(tiling.keys, config.needsKeyIndices());
    list = notes + kNoteWords * kWordBytes;
    bytes = std::max(list + WorkList::bytesOf(tiling.threads()),
                     config.finalizes ? tiling.queries() * valuePitch : 0);
  }

  int64_t k, v, queryTags, keyTags, notes, list, bytes;
};

Tiling tilingFor(const AttentionWork &config) {
  return *llvm::find_if(config.type.isF32() ? kFmaTilings : kTensorCoreTilings,
                        [&](const Tiling &tiling) {
                          return config.widest() <= tiling.maxSize &&
                                 SharedPlan(config, tiling).bytes <=
                                     kMaxSharedBytes;
                        });
}

/// What a block needs only before and after its main loop. The loop has no
/// register to spare, so this waits in shared memory.
struct Notes {
  static Notes read(Pointer words) {
    return {{words.load(0), words.load(1), words.load(2)},
            {words.load(3), words.load(4), words.load(5), words.load(6)}};
  }
  void write(Pointer words) const {
    int64_t index = 0;
    for (Expr word :
         {work.batch, work.head, work.firstQuery, queries.minPosition,
          queries.maxPosition, queries.minSegment, queries.maxSegment})
      words.store(index++, word);
  }

  Assignment work;
  Bounds queries;
};

class Block {
public:
  Block(const Entry &entry, const ForwardProgram &config, const Tiling &tiling)
      : emit(entry.emit), arguments(entry.arguments), config(config),
        tiling(tiling), plan(config, tiling), scratch(entry.scratch),
        team{entry.thread, tiling.threads()},
        work(assign(config, arguments, tiling.queries(), entry.block)),
        warp(entry.thread, config.type), head(headOf(work)),
        scorePatch(team, tiling.queries(), tiling.keys),
        outputPatch(team, tiling.queries(), config.valueSize),
        q(scratch, config.type, tiling.queries(), config.headSize),
        k(scratch + plan.k, config.type, tiling.keys, config.headSize),
        v(scratch + plan.v, config.type, tiling.keys, config.valueSize),
        queryTags(scratch + plan.queryTags, team, tiling.queries(),
                  config.needsQueryIndices()),
        keyTags(scratch + plan.keyTags, team, tiling.keys,
                config.needsKeyIndices()),
        list(scratch + plan.list, team, team.size) {}

  void run();

private:
  Expr listVisits(Expr firstKey);
  Running attend(Running state, Expr index, Expr count);
  Fragment weigh(SoftmaxState &state, const Fragment &scores) const;
  void finish(const Running &state);

  ForwardSteps headOf(const Assignment &which) const {
    return {config, arguments, warp, {which.batch, which.head}};
  }
  Pointer words(int64_t offset) const {
    return (scratch + offset).as(emit.getI32Type());
  }
  Expr countOf(const Tokens &tokens) const {
    return tokens.count().to(emit.getI32Type());
  }
  void fetchKeys(Expr index, Expr count);

  Emitter &emit;
  const Arguments &arguments;
  const ForwardProgram &config;
  Tiling tiling;
  SharedPlan plan;
  Pointer scratch;
  Team team;
  Assignment work;
  Warp warp;
  ForwardSteps head;
  Patch scorePatch, outputPatch;
  SharedTile q, k, v;
  TagTable queryTags, keyTags;
  WorkList list;
};

void Block::run() {
  Bounds queryBounds = head.queries.bounds(work.firstQuery, tiling.queries());
  q.fetch(team, head.q, head.queries, work.firstQuery,
          queryBounds.minSegment < 0);
  queryTags.write(
      queryTags.fetch(emit.boolean(true), head.queries, work.firstQuery));
  emit.when(team.thread == 0,
            [&] { Notes{work, queryBounds}.write(words(plan.notes)); });
  barrier(emit);

  Running state{config.accumulates ? outputPatch.load(head.acc, work.firstQuery,
                                                      countOf(head.queries))
                                   : outputPatch.zeros(),
                head.at(scorePatch.rows(work.firstQuery)).initial()};
  auto attendToList = [&](Expr firstKey, const Exprs &before) {
    Expr count = listVisits(firstKey);
    fetchKeys(emit.i32(0), count);
    return emit.loop(0, count, 1, before, [&](Expr index, const Exprs &held) {
      return attend(state.with(held), index, count).values();
    });
  };
  finish(state.with(emit.loop(0, countOf(head.keys), team.size * tiling.keys,
                              state.values(), attendToList)));
}

/// Each thread classes one of the tiles from `firstKey` on, and the visible
/// ones are listed in order. Returns how many there are.
Expr Block::listVisits(Expr firstKey) {
  Notes notes = Notes::read(words(plan.notes));
  Expr ownKey = firstKey + team.thread * tiling.keys;
  Bounds keyBounds = headOf(notes.work).keys.bounds(ownKey, tiling.keys);
  return list.fill(ownKey, keyBounds, head.classify(notes.queries, keyBounds));
}

void Block::fetchKeys(Expr index, Expr count) {
  emit.when(index < count, [&] {
    Visit visit = list[index];
    k.fetch(team, head.k, head.keys, visit.first(), visit.isPadded());
  });
}

Running Block::attend(Running state, Expr index, Expr count) {
  Visit visit = list[index];
  awaitCopies(emit);
  v.fetch(team, head.v, head.keys, visit.first(), visit.isPadded());
  // Tags also arrive under the first product, if this tile needs them.
  TokenTable::Row tags = keyTags.fetch(
      visit.isPartial() | config.alwaysNeedsTags(), head.keys, visit.first());
  Fragment products = multiply(scorePatch, q, transposed(k));
  keyTags.write(tags);

  awaitCopies(emit);
  fetchKeys(index + 1, count);
  ForwardSteps pair = head.at(
      scorePatch.rows(work.firstQuery), [&](bool ofQueries, tile::Plane plane) {
        return ofQueries ? queryTags.read(scorePatch.rows(emit.i32(0)), plane)
                         : keyTags.read(scorePatch.columns(emit.i32(0)), plane);
      });
  Fragment scores = pair.score(products, !visit.isPartial());
  Fragment correction = pair.raise(state.softmax, pair.peak(scores));
  Fragment earlier = warp.rescale(state.accumulator, correction);
  Fragment weights = pair.apply(weigh(state.softmax, scores));
  state.accumulator = multiply(outputPatch, weights, v, earlier);
  return state;
}

/// `ForwardSteps::weigh`, for 16 keys at a time. Left alone, ptxas puts off the
/// row sums until the end, and spills to keep their terms. So one score of each
/// slice has zero times the sum so far added to it.
Fragment Block::weigh(SoftmaxState &state, const Fragment &scores) const {
  constexpr unsigned kSlice = 4;
  SmallVector<Fragment> slices;
  for (unsigned first = 0; first < scores.columns(); first += kSlice) {
    Fragment slice(scores.rows(), kSlice, [&](unsigned row, unsigned column) {
      Expr score = scores.at(row, first + column);
      return first > 0 && column == 0 ? fma(state.sum.at(row), 0, score)
                                      : score;
    });
    slices.push_back(head.weigh(state, slice));
  }
  return {scores.rows(), scores.columns(), [&](unsigned row, unsigned column) {
            return slices[column / kSlice].at(row, column % kSlice);
          }};
}

void Block::finish(const Running &state) {
  Assignment noted = Notes::read(words(plan.notes)).work;
  ForwardSteps steps = headOf(noted);
  // Q is still on its way if no key was visible.
  awaitCopies(emit);
  Running mended =
      mend(outputPatch, steps, noted.firstQuery, state, /*width=*/8);
  Fragment output = steps.at(scorePatch.rows(noted.firstQuery))
                        .finish(mended.softmax)
                        .output(mended.accumulator);
  Expr end = countOf(head.queries);
  if (!config.finalizes) {
    outputPatch.store(output, steps.result, noted.firstQuery, end);
    return;
  }
  SharedTile staged(scratch, config.type, tiling.queries(), config.valueSize);
  outputPatch.stage(output, staged);
  barrier(emit);
  staged.write(team, steps.result, noted.firstQuery, end);
}

class Forward final : public Schedule {
public:
  explicit Forward(const AttentionWork &work)
      : tiling(tilingFor(work)), plan(work, tiling) {}

  Resources resources() const override {
    return {tiling.threads(), plan.bytes};
  }

  Expr blockCount(const Arguments &sizes,
                  ArrayRef<Expr> extents) const override {
    return extents[0] * extents[1] *
           ceilDiv(sizes["queries"], tiling.queries());
  }

  LogicalResult assignLayouts(tile::KernelOp op) const override {
    Attribute shared = inShared(op, tile::Form::Rows);
    return ForwardProgram(op).assignLayouts({tiling.queries(), tiling.keys,
                                             inWarps(op, tiling.warps), shared,
                                             shared, shared});
  }

  void lower(tile::KernelOp op, const Entry &entry) const override {
    Block(entry, ForwardProgram(op), tiling).run();
  }

private:
  Tiling tiling;
  SharedPlan plan;
};

} // namespace

std::unique_ptr<Schedule> ampere::scheduleForward(Attribute work) {
  return std::make_unique<Forward>(AttentionWork(work));
}

} // namespace meshattn::kernels::gpu
