//===- Backward.cpp - The backward schedule for mma.sync ------------------===//
//
// A block keeps one tile of K and V in shared memory, and its dK and dV in
// registers. For each head it lists the tiles of queries that see those keys,
// and takes each in two parts, with a barrier before either:
//
//   products    S' = K Q'   dP' = V dO'   dV += P' dO  |  dK += dS' Q
//                                                      |  dQ' += K' dS'
//   cp.async    Q(i+1), into the other of two buffers  |  dO(i+1)
//
// Scores are transposed (') so that a warp's rows are keys. P' and dS' then go
// into its dV and dK without leaving its registers, and only dQ needs the other
// warps' dS'. Where a key's dK and dV are too wide for one warp, two share it,
// and P' also goes through shared memory, at the cost of a third barrier.
//
//===----------------------------------------------------------------------===//

#include "Target/Ampere/Ampere.h"
#include "Target/Ampere/BackwardTiling.h"
#include "Target/Ampere/Products.h"
#include "Target/Gpu/BackwardGrid.h"
#include "Target/Gpu/TokenTable.h"
#include "Target/Gpu/Warp.h"
#include "Target/Gpu/WorkList.h"

using namespace mlir;

namespace meshattn::kernels::gpu {
namespace {

/// What a thread carries from one tile of queries to the next.
struct Running {
  Fragment dk, dv;
  /// Its share of its keys' further sums, if the program has them.
  Fragment keyTerms;

  Exprs values() const { return flatten({dk, dv, keyTerms}); }
  Running with(ArrayRef<Expr> values) const {
    SmallVector<Fragment> all = unflatten({dk, dv, keyTerms}, values);
    return {all[0], all[1], all[2]};
  }
};

class Block {
public:
  Block(const Entry &entry, const BackwardProgram &config,
        const BackwardTiling &tiling)
      : emit(entry.emit), arguments(entry.arguments), config(config),
        tiling(tiling), plan(config, tiling), scratch(entry.scratch),
        team{entry.thread, tiling.threads()}, warp(entry.thread, config.type),
        scorePatch(team, tiling.keys, tiling.queries, tiling.ways),
        keyPatch(team, tiling.keys, config.headSize, tiling.ways),
        valuePatch(team, tiling.keys, config.valueSize, tiling.ways),
        queryPatch(team, config.headSize, tiling.queries,
                   tiling.queryWays(config.type)),
        k(scratch, config.type, tiling.keys, config.headSize),
        v(scratch + plan.v, config.type, tiling.keys, config.valueSize),
        dout(scratch + plan.dout, config.type, tiling.queries,
             config.valueSize),
        terms(scratch + plan.terms, team, tiling.queries, kQueryTermCount),
        queryTags(scratch + plan.queryTags, team, tiling.queries,
                  config.needsQueryIndices()),
        keyTags(scratch + plan.keyTags, team, tiling.keys,
                config.needsKeyIndices()),
        list(scratch + plan.list, team, tiling.listCapacity()) {}

  void run(const BackwardWork &assigned);

private:
  void takeKeys();
  Expr listQueries(const BackwardSteps &head, Cursor at);
  Cursor advance(Cursor at, Expr count) const;
  Running walk(const BackwardSteps &head, Running state, Expr count);
  Running step(const BackwardSteps &head, Running state, Expr index,
               Expr count);
  std::pair<Fragment, Fragment> differentiate(const BackwardSteps &head,
                                              Visit visit, const SharedTile &q,
                                              Fragment &keyTerms);
  void addKeyTerms(const Fragment &keyTerms);
  void addKeyGrads(const Patch &patch, const Fragment &grads,
                   const Rows &target, Expr firstKey);

  void fetchQueries(const BackwardSteps &head, Expr index, Expr count);
  void fetchCotangents(const BackwardSteps &head, Expr index, Expr count,
                       function_ref<void()> meanwhile);
  void clearEmptyRows(const SharedTile &q);

  BackwardWork work() const { return BackwardWork::read(scratch + plan.work); }
  Cursor cursor() const { return Cursor::read(scratch + plan.cursor); }
  void moveTo(const Cursor &next) {
    barrier(emit);
    emit.when(team.thread == 0, [&] { next.write(scratch + plan.cursor); });
    barrier(emit);
  }
  BackwardSteps group() const {
    BackwardWork own = work();
    return {config, arguments, warp, own.batch, own.kvHead};
  }
  Expr size(StringRef name) const {
    return arguments[name].to(emit.getI32Type());
  }
  /// The buffer for the queries of entry `index` of the list.
  SharedTile queriesAt(Expr index) const {
    return {scratch + plan.q + (index & 1) * plan.queryBytes, config.type,
            tiling.queries, config.headSize};
  }
  SharedTile scoresAt(int64_t offset) const {
    return {scratch + offset, config.type, tiling.keys, tiling.queries,
            tile::Form::Narrow};
  }

  Emitter &emit;
  const Arguments &arguments;
  const BackwardProgram &config;
  BackwardTiling tiling;
  BackwardPlan plan;
  Pointer scratch;
  Team team;
  Warp warp;
  /// Of S', dK, dV and dQ'.
  Patch scorePatch, keyPatch, valuePatch, queryPatch;
  SharedTile k, v, dout;
  TokenTable terms;
  TagTable queryTags, keyTags;
  WorkList list;
};

void Block::run(const BackwardWork &assigned) {
  emit.when(team.thread == 0, [&] { assigned.write(scratch + plan.work); });
  moveTo(Cursor::startOf(assigned, assigned.keys.first));
  if (!config.deterministic) {
    takeKeys();
    return;
  }
  emit.loopWhile(
      {}, [&](const Exprs &) { return cursor().firstKey < size("keys"); },
      [&](const Exprs &) {
        takeKeys();
        BackwardWork own = work();
        moveTo(Cursor::startOf(own, cursor().firstKey + own.keys.step));
        return Exprs();
      });
}

/// Keys that no query sees, as in half the steps of a causal ring, are not
/// read, and nothing is added to their gradients.
void Block::takeKeys() {
  Running zeros{keyPatch.zeros(), valuePatch.zeros(), Fragment()};
  Exprs last = emit.loopWhile(
      zeros.values(),
      [&](const Exprs &) { return cursor().head < work().endHead; },
      [&](const Exprs &held) {
        Cursor at = cursor();
        BackwardSteps head = group().ofHead(at.head);
        Expr count = listQueries(head, at);
        Running state = walk(head, zeros.with(held), count);
        moveTo(advance(cursor(), count));
        return state.values();
      });

  emit.when(cursor().hasKeys | static_cast<bool>(config.writes), [&] {
    BackwardSteps head = group();
    Running total = zeros.with(last);
    Expr firstKey = cursor().firstKey;
    addKeyGrads(keyPatch, head.keyGrads(total.dk), head.dk(), firstKey);
    addKeyGrads(valuePatch, total.dv, head.dv(), firstKey);
  });
}

/// Returns how many tiles are listed, and brings the keys for the first ever.
Expr Block::listQueries(const BackwardSteps &head, Cursor at) {
  Expr firstKey = at.firstKey;
  Expr own = at.firstQuery + team.thread * work().queries.step;
  Bounds queryBounds = head.queries.bounds(own, tiling.queries);
  Bounds keyBounds = head.keys.bounds(firstKey, tiling.keys);
  Expr count =
      list.fill(own, queryBounds, head.classify(queryBounds, keyBounds));
  emit.when((count > 0) & !at.hasKeys, [&] {
    k.fetch(team, head.k, head.keys, firstKey, keyBounds.minSegment < 0);
    v.fetch(team, head.v, head.keys, firstKey, keyBounds.minSegment < 0);
    keyTags.write(keyTags.fetch(emit.boolean(true), head.keys, firstKey));
  });
  return count;
}

Cursor Block::advance(Cursor at, Expr count) const {
  BackwardWork own = work();
  Expr next = at.firstQuery + own.queries.step * tiling.listCapacity();
  Expr stays = next < size("queries");
  return {at.firstKey, select(stays, at.head, at.head + own.heads.step),
          select(stays, next, own.queries.first), at.hasKeys | (count > 0)};
}

Running Block::walk(const BackwardSteps &head, Running state, Expr count) {
  fetchQueries(head, emit.i32(0), count);
  fetchCotangents(head, emit.i32(0), count, [] {});
  // K and V have just been sent for, and are neighbours.
  emit.when((count > 0) & !cursor().hasKeys, [&] {
    awaitCopies(emit);
    capNonFinite(scratch.as(config.type), plan.q, kChunkBytes, team.thread,
                 team.size);
  });
  if (config.sumsKeyTerms)
    state.keyTerms = Fragment::filled(state.dk.rows(), 1, emit.f32(0));
  state = state.with(emit.loop(
      0, count, 1, state.values(), [&](Expr index, const Exprs &held) {
        return step(head, state.with(held), index, count).values();
      }));
  if (config.sumsKeyTerms)
    emit.when(count > 0, [&] { addKeyTerms(state.keyTerms); });
  return {state.dk, state.dv, Fragment()};
}

Running Block::step(const BackwardSteps &head, Running state, Expr index,
                    Expr count) {
  Visit visit = list[index];
  SharedTile q = queriesAt(index);
  SharedTile stagedGrads = scoresAt(plan.grads);
  bool holdsKeys = tiling.ways == 1;

  awaitCopies(emit);
  clearEmptyRows(q);
  fetchQueries(head, index + 1, count);
  auto [weights, grads] = differentiate(head, visit, q, state.keyTerms);
  scorePatch.stage(grads, stagedGrads);
  if (holdsKeys) {
    state.dv = multiply(valuePatch, weights, dout, state.dv);
  } else {
    SharedTile stagedWeights = scoresAt(plan.weights);
    scorePatch.stage(weights, stagedWeights);
    barrier(emit);
    state.dv = multiply(valuePatch, stagedWeights, dout, state.dv);
  }

  barrier(emit);
  fetchCotangents(head, index + 1, count, [&] {
    // The additions to dQ drain under the last product.
    Fragment dq =
        head.queryGrads(multiply(queryPatch, gpu::transposed(k), stagedGrads));
    queryPatch.store(dq, head.dq(), visit.first(), size("queries"), Put::Add,
                     /*transposed=*/true);
    state.dk = multiply(keyPatch, holdsKeys ? LeftFactor(grads) : stagedGrads,
                        q, state.dk);
  });
  return state;
}

/// Returns P' and dS', and adds to the gradients of the scores' other terms.
std::pair<Fragment, Fragment> Block::differentiate(const BackwardSteps &head,
                                                   Visit visit,
                                                   const SharedTile &q,
                                                   Fragment &keyTerms) {
  Coordinates places = scorePatch.columns(emit.i32(0));
  Coordinates rows{scorePatch.columns(visit.first()).indices.transposed()};
  auto tags = [&](bool ofQueries, tile::Plane plane) {
    return (ofQueries ? queryTags.read(places, plane)
                      : keyTags.read(scorePatch.rows(emit.i32(0)), plane))
        .transposed();
  };
  auto term = [&](QueryTerm which) {
    return map([&](Expr word) { return word.bitcast(emit.getF32Type()); },
               terms.read(places, which).transposed());
  };
  auto dot = [&](const SharedTile &ofKeys, const SharedTile &ofQueries) {
    return multiply(scorePatch, ofKeys, gpu::transposed(ofQueries))
        .transposed();
  };

  Fragment products = dot(k, q);
  BackwardSteps pair =
      head.weigh(rows, tags, products, term(kShift), !visit.isPartial());
  Fragment weightGrads = dot(v, dout);
  BackwardSteps::Gradients grads =
      pair.differentiate(rows, weightGrads, term(kDelta));
  if (config.sumsKeyTerms)
    keyTerms =
        keyTerms + reduceRows(grads.keyTerms.transposed(), std::plus<Expr>());
  return {grads.weights.transposed(), grads.products.transposed()};
}

/// Warps that share a key take turns, so that its sum has one order.
void Block::addKeyTerms(const Fragment &keyTerms) {
  Cursor at = cursor();
  Pointer target = group().ofHead(at.head).keySums();
  Fragment keys = scorePatch.rows(at.firstKey).indices;
  Expr ownTurn = team.thread / (team.size / tiling.ways);
  Fragment sums = map(
      [&](Expr share) {
        return warp.reduceAcrossThreads(share, std::plus<Expr>());
      },
      keyTerms);
  emit.loop(emit.i32(0), tiling.ways, 1, [&](Expr turn) {
    for (unsigned row = 0; row < keys.rows(); ++row)
      emit.when(warp.leadsRow(emit) & (turn == ownTurn) &
                    (keys.at(row) < size("keys")),
                [&] { reduceInto(target + keys.at(row), sums.at(row)); });
    barrier(emit);
  });
}

void Block::addKeyGrads(const Patch &patch, const Fragment &grads,
                        const Rows &target, Expr firstKey) {
  Expr end = size("keys");
  auto alone = [&] {
    patch.store(patch.load(target, firstKey, end) + grads, target, firstKey,
                end);
  };
  if (config.writes)
    patch.store(grads, target, firstKey, end);
  else if (config.deterministic)
    alone();
  else
    emit.when(work().heads.step == 1, alone,
              [&] { patch.store(grads, target, firstKey, end, Put::Add); });
}

void Block::fetchQueries(const BackwardSteps &head, Expr index, Expr count) {
  emit.when(index < count, [&] {
    Visit visit = list[index];
    queriesAt(index).fetch(team, head.q, head.queries, visit.first(),
                           visit.isPadded());
  });
}

/// Brings dO, the terms and any tags for entry `index`, under `meanwhile`.
void Block::fetchCotangents(const BackwardSteps &head, Expr index, Expr count,
                            function_ref<void()> meanwhile) {
  Expr exists = index < count;
  Visit visit{emit.choose(
      exists, [&] { return Exprs{list[index].word}; },
      [&] { return Exprs{emit.i32(0)}; })[0]};
  emit.when(exists, [&] {
    dout.fetch(team, head.dout, head.queries, visit.first(), visit.isPadded());
  });
  TokenTable::Row ownTags =
      queryTags.fetch(exists & (visit.isPartial() | config.alwaysNeedsTags()),
                      head.queries, visit.first());
  TokenTable::Row ownTerms =
      terms.fetchAlways(exists, [&](Expr place) -> Exprs {
        Expr query = visit.first() + place;
        BackwardSteps::QueryTerms own = head.terms({Fragment::of(query)});
        return {own.shift.at(0), own.delta.at(0),
                own.lendsRows.at(0).to(emit.getI32Type())};
      });
  meanwhile();
  terms.write(ownTerms);
  queryTags.write(ownTags);
}

/// The bounds do not tell which queries lend no rows, which may be NaN.
void Block::clearEmptyRows(const SharedTile &q) {
  auto isEmpty = [&](Expr place) {
    return terms.read({Fragment::of(place)}, kLendsRows).at(0) == 0;
  };
  // Each warp looks at every query, so all reach the barrier or none.
  Expr lane = team.thread % std::min(tiling.queries, kWarpSize);
  Expr found = isEmpty(lane);
  for (int64_t first = kWarpSize; first < tiling.queries; first += kWarpSize)
    found = found | isEmpty(lane + first);
  emit.when(inAnyLane(found), [&] {
    q.clear(team, isEmpty);
    dout.clear(team, isEmpty);
    barrier(emit);
  });
}

class Backward final : public Schedule {
public:
  explicit Backward(Attribute own)
      : work(own), tiling(BackwardTiling::of(work)),
        grid{work, tiling.keys, tiling.queries} {}

  Resources resources() const override {
    return {tiling.threads(), BackwardPlan(work, tiling).bytes};
  }

  Expr blockCount(const Arguments &sizes, ArrayRef<Expr>) const override {
    return grid.blockCount(sizes);
  }

  Expr phaseCount(const Arguments &sizes) const override {
    return grid.phaseCount(sizes);
  }

  LogicalResult assignLayouts(tile::KernelOp op) const override {
    auto across = [&](int64_t ways, bool transposed) {
      return inWarps(op, tiling.warps / ways, ways, transposed);
    };
    Attribute shared = inShared(op, tile::Form::Rows),
              sums = across(tiling.ways, false);
    return BackwardProgram(op).assignLayouts(
        {tiling.queries, tiling.keys, across(tiling.ways, true), sums, sums,
         across(tiling.queryWays(work.type), true),
         inShared(op, tile::Form::Rows, 2), shared, shared, shared,
         /*holdsKeys=*/tiling.ways == 1});
  }

  void lower(tile::KernelOp op, const Entry &entry) const override {
    allowAllRegisters(entry.emit);
    BackwardProgram program(op);
    Block(entry, program, tiling).run(grid.assign(program, entry));
  }

private:
  AttentionWork work;
  BackwardTiling tiling;
  BackwardGrid grid;
};

} // namespace

std::unique_ptr<Schedule> ampere::scheduleBackward(Attribute work) {
  return std::make_unique<Backward>(work);
}

} // namespace meshattn::kernels::gpu
