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

#include "Target/Ampere/Backward.h"

#include "Target/Ampere/BackwardTiling.h"
#include "Target/Ampere/Products.h"
#include "Target/Gpu/BackwardGrid.h"
#include "Target/Gpu/TokenTable.h"
#include "Target/Gpu/Warp.h"
#include "Target/Gpu/WorkList.h"
#include "Target/NonFinite.h"

using namespace mlir;

namespace meshattn::kernels::gpu {
namespace {

BackwardGrid gridFor(const BackwardConfig &config) {
  BackwardTiling tiling = BackwardTiling::of(config);
  return {config, tiling.keys, tiling.queries};
}

Tags transposed(const Tags &tags) {
  return {tags.position.transposed(), tags.segment.transposed(),
          tags.index.transposed()};
}

/// What a thread carries from one tile of queries to the next.
struct Running {
  Fragment dk, dv;
  /// Its share of its keys' terms of ALiBi's gradient, if that is wanted.
  Fragment dslopes;

  Exprs values() const {
    Exprs all = dk.values();
    all.append(dv.values());
    all.append(dslopes.values());
    return all;
  }
  Running with(ArrayRef<Expr> values) const {
    ArrayRef<Expr> rest = values.drop_front(dk.values().size());
    return {dk.with(values), dv.with(rest),
            dslopes.with(rest.drop_front(dv.values().size()))};
  }
};

class Block {
public:
  Block(Emitter &emit, const Entry &entry, const BackwardConfig &config,
        const BackwardTiling &tiling)
      : emit(emit), arguments(entry.arguments), config(config), tiling(tiling),
        plan(config, tiling), scratch(entry.scratch),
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
  Expr listQueries(const BackwardHead &head, Cursor at);
  Cursor advance(Cursor at, Expr count) const;
  Running walk(const BackwardHead &head, Running state, Expr count);
  Running step(const BackwardHead &head, Running state, Expr index, Expr count);
  std::pair<Fragment, Fragment> differentiate(const BackwardHead &head,
                                              Visit visit, const SharedTile &q,
                                              Fragment &dslopes);
  void addSlopeGrads(const Fragment &dslopes);
  void addKeyGrads(const Patch &patch, const Fragment &grads,
                   const Rows &target, Expr firstKey);

  void fetchQueries(const BackwardHead &head, Expr index, Expr count);
  void fetchCotangents(const BackwardHead &head, Expr index, Expr count,
                       function_ref<void()> meanwhile);
  void clearEmptyRows(const SharedTile &q);

  BackwardWork work() const { return BackwardWork::read(scratch + plan.work); }
  Cursor cursor() const { return Cursor::read(scratch + plan.cursor); }
  void moveTo(const Cursor &next) {
    barrier(emit);
    emit.when(team.thread == 0, [&] { next.write(scratch + plan.cursor); });
    barrier(emit);
  }
  BackwardHead headAt(Expr head) const {
    Type i64 = emit.getI64Type();
    return {config, arguments, warp, work().batch.to(i64), head.to(i64)};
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
    return SharedTile::narrow(scratch + offset, config.type, tiling.keys,
                              tiling.queries);
  }

  Emitter &emit;
  const Arguments &arguments;
  const BackwardConfig &config;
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
        BackwardHead head = headAt(at.head);
        Expr count = listQueries(head, at);
        Running state = walk(head, zeros.with(held), count);
        moveTo(advance(cursor(), count));
        return state.values();
      });

  emit.when(cursor().hasKeys | static_cast<bool>(config.writes), [&] {
    BackwardHead head = headAt(work().heads.first);
    // That head may belong to another group, if the block's has none here.
    head.kvHead = work().kvHead.to(head.kvHead.type());
    Running total = zeros.with(last);
    Expr firstKey = cursor().firstKey;
    addKeyGrads(keyPatch, total.dk * Fragment::of(head.scale), head.dk(),
                firstKey);
    addKeyGrads(valuePatch, total.dv, head.dv(), firstKey);
  });
}

/// Returns how many tiles are listed, and brings the keys for the first ever.
Expr Block::listQueries(const BackwardHead &head, Cursor at) {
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

Running Block::walk(const BackwardHead &head, Running state, Expr count) {
  fetchQueries(head, emit.i32(0), count);
  fetchCotangents(head, emit.i32(0), count, [] {});
  // K and V have just been sent for, and are neighbours.
  emit.when((count > 0) & !cursor().hasKeys, [&] {
    awaitCopies(emit);
    capNonFinite(scratch.as(config.type), plan.q, kChunkBytes, team.thread,
                 team.size);
  });
  if (config.alibiGrad)
    state.dslopes = Fragment::filled(state.dk.rows(), 1, emit.f32(0));
  state = state.with(emit.loop(
      0, count, 1, state.values(), [&](Expr index, const Exprs &held) {
        return step(head, state.with(held), index, count).values();
      }));
  if (config.alibiGrad)
    emit.when(count > 0, [&] { addSlopeGrads(state.dslopes); });
  return {state.dk, state.dv, Fragment()};
}

Running Block::step(const BackwardHead &head, Running state, Expr index,
                    Expr count) {
  Visit visit = list[index];
  SharedTile q = queriesAt(index);
  SharedTile stagedGrads = scoresAt(plan.grads);
  bool holdsKeys = tiling.ways == 1;

  awaitCopies(emit);
  clearEmptyRows(q);
  fetchQueries(head, index + 1, count);
  auto [weights, grads] = differentiate(head, visit, q, state.dslopes);
  scorePatch.stage(grads, stagedGrads);
  if (holdsKeys) {
    state.dv = accumulate(valuePatch, state.dv, weights, dout);
  } else {
    SharedTile stagedWeights = scoresAt(plan.weights);
    scorePatch.stage(weights, stagedWeights);
    barrier(emit);
    state.dv = accumulate(valuePatch, state.dv, stagedWeights, dout);
  }

  barrier(emit);
  fetchCotangents(head, index + 1, count, [&] {
    // The additions to dQ drain under the last product.
    Fragment dq = multiply(queryPatch, gpu::transposed(k), stagedGrads) *
                  Fragment::of(head.scale);
    queryPatch.addTransposed(dq, head.dq(), visit.first(), size("queries"));
    state.dk = holdsKeys ? accumulate(keyPatch, state.dk, grads, q)
                         : accumulate(keyPatch, state.dk, stagedGrads, q);
  });
  return state;
}

/// Returns P' and dS', and adds to the gradients of the scores' other terms.
std::pair<Fragment, Fragment> Block::differentiate(const BackwardHead &head,
                                                   Visit visit,
                                                   const SharedTile &q,
                                                   Fragment &dslopes) {
  Coordinates places = scorePatch.columns(emit.i32(0));
  Coordinates rows{scorePatch.columns(visit.first()).indices.transposed()};
  auto tags = [&] {
    return std::pair{transposed(queryTags.read(places)),
                     transposed(keyTags.read(scorePatch.rows(emit.i32(0))))};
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
  BackwardHead::Weights weights =
      head.weigh(products, term(kShift), rows, tags, !visit.isPartial());
  Fragment weightGrads = dot(v, dout);
  BackwardHead::Gradients grads =
      head.differentiate(weights, weightGrads, term(kDelta));
  if (config.biasGrad)
    head.addBiasGrads(grads, rows, tags, reduceInto);
  if (config.alibiGrad)
    dslopes =
        dslopes + reduceRows(head.slopeGrads(grads, rows, tags).transposed(),
                             std::plus<Expr>());
  return {weights.applied.transposed(), grads.products.transposed()};
}

/// Warps that share a key take turns, so that its sum has one order.
void Block::addSlopeGrads(const Fragment &dslopes) {
  Cursor at = cursor();
  Pointer target = headAt(at.head).dslopes();
  Fragment keys = scorePatch.rows(at.firstKey).indices;
  Expr ownTurn = team.thread / (team.size / tiling.ways);
  Fragment sums = map(
      [&](Expr share) {
        return warp.reduceAcrossThreads(share, std::plus<Expr>());
      },
      dslopes);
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
              [&] { patch.addAtomically(grads, target, firstKey, end); });
}

void Block::fetchQueries(const BackwardHead &head, Expr index, Expr count) {
  emit.when(index < count, [&] {
    Visit visit = list[index];
    queriesAt(index).fetch(team, head.q, head.queries, visit.first(),
                           visit.isPadded());
  });
}

/// Brings dO, the terms and any tags for entry `index`, under `meanwhile`.
void Block::fetchCotangents(const BackwardHead &head, Expr index, Expr count,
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
        BackwardHead::Terms own = head.terms({Fragment::of(query)});
        return {own.shift.at(0), own.delta.at(0),
                head.lendsRows(query).to(emit.getI32Type())};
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

} // namespace

Resources backwardResources(const BackwardConfig &config, const Target &) {
  BackwardTiling tiling = BackwardTiling::of(config);
  return {static_cast<unsigned>(tiling.threads()),
          static_cast<unsigned>(BackwardPlan(config, tiling).bytes)};
}

int64_t backwardBlockCount(const BackwardConfig &config, const Target &,
                           IntegerLookup integer) {
  return gridFor(config).blockCount(integer);
}

int64_t backwardPhaseCount(const BackwardConfig &config, const Target &,
                           IntegerLookup integer) {
  return gridFor(config).phaseCount(integer);
}

OwningOpRef<ModuleOp> generateBackward(MLIRContext *context,
                                       const Kernel &kernel,
                                       const BackwardConfig &config,
                                       const Target &target) {
  return buildKernel(context, kernel, backwardResources(config, target),
                     [&](Emitter &emit, const Entry &entry) {
                       allowAllRegisters(emit);
                       Block(emit, entry, config, BackwardTiling::of(config))
                           .run(gridFor(config).assign(entry));
                     });
}

} // namespace meshattn::kernels::gpu
