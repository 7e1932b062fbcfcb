//===- BackwardConsumer.cpp - The five products of the backward pass ------===//
//
// The consumers hold dK and dV for a tile of keys in registers. For each tile
// of queries, with ' for a transpose:
//
//   tensor cores   S    dP   .     dV  dQ'   dK
//   threads             P    dS              dQ' to shared memory
//                                ^
//                                the consumers meet, to share dS
//
// Up to size 128, each consumer has 64 keys as the rows of S' and dP', so P'
// and dS' go into dV and dK from registers. Wider heads leave registers for too
// few keys. There the consumers split the columns of S, P also goes through
// shared memory, and they hold dV' and dK', whose rows are the head's elements.
//
//===----------------------------------------------------------------------===//

#include "Target/Gpu/Warp.h"
#include "Target/Hopper/BackwardBlock.h"
#include "Target/Hopper/Tma.h"
#include "Target/Hopper/Wgmma.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {
namespace {

/// Where a consumer is in the rings of Q and dO, and in the stages of dS.
struct Cursors {
  static constexpr size_t kCount = 3;
  Expr q, dout, scores;

  Exprs values() const { return {q, dout, scores}; }
  static Cursors of(ArrayRef<Expr> values) {
    return {values[0], values[1], values[2]};
  }
};

/// What a thread carries from one tile of queries to the next.
struct Running {
  Cursors cursors;
  Stop stop;
  Fragment dk, dv;

  Exprs values() const {
    Exprs all = cursors.values();
    all.append({stop.visit.word, stop.head});
    all.append(flatten({dk, dv}));
    return all;
  }
  Running with(ArrayRef<Expr> values) const {
    ArrayRef<Expr> rest = values.drop_front(Cursors::kCount);
    return {Cursors::of(values),
            {{rest[0]}, rest[1]},
            dk.with(rest.drop_front(2)),
            dv.with(rest.take_back(dv.values().size()))};
  }
};

/// P and dS as the products left them, rounded.
struct Scores {
  Fragment weights, grads;
};

class Multiplier {
public:
  Multiplier(const BackwardBlock &block, const Consumer &consumer)
      : block(block), emit(block.emit), config(block.config),
        tiling(block.tiling), plan(block.plan), consumer(consumer),
        keysAreRows(tiling.keysAreRows()),
        layout(consumer.own.thread, config.type), work(block.work()),
        scorePart(withKeys(tiling.queries)), keyPart(withKeys(plan.headWidth)),
        valuePart(withKeys(plan.valueWidth)),
        queryParts(plan.stagesQueryGrads
                       ? GroupPart(consumer, plan.headWidth, tiling.queries)
                             .cut(tile::Side::Rows)
                       : GroupPart(consumer, tiling.queries, plan.headWidth)
                             .cut(tile::Side::Columns)),
        everyone{emit.i32(kConsumerBarrier), consumer.all.size},
        group{consumer.group + (kConsumerBarrier + 1), kGroupThreads},
        leadsGroup(uniform(consumer.own.thread / kWarpSize) == 0) {}

  void run() const;

private:
  Cursors takeKeys(Expr firstKey, Expr keyCursor, Cursors cursors) const;
  Stop awaitNote(Expr cursor) const;
  Running step(const Running &state, Expr firstKey) const;
  Scores differentiate(const BackwardSteps &head, const Running &state,
                       Expr firstKey) const;
  void shareScores(const Scores &scores, Expr stage) const;

  void addQueryGrads(const BackwardSteps &head, Stop stop, size_t piece,
                     const Fragment &grads) const;
  void addKeyTerms(const BackwardSteps &head, const Coordinates &keys,
                   const Fragment &terms) const;
  void sendKeyGrads(const Running &total, Expr firstKey) const;

  void scatterKeyGrads(const GroupPart &part, const Fragment &grads,
                       const Rows &target, Expr firstKey, int64_t size) const;

  /// This consumer's part of a matrix of the keys and `others` of something.
  GroupPart withKeys(int64_t others) const {
    return keysAreRows ? GroupPart(consumer, tiling.keys, others)
                       : GroupPart(consumer, others, tiling.keys);
  }
  /// P or dS in shared memory. It is the transpose of what the products left,
  /// whose rows fill whole panels.
  SharedTile staged(int64_t offset, Expr stage) const {
    return SharedTile::inPanels(block.entry.scratch + offset, config.type,
                                scorePart.allColumns, scorePart.allRows)[stage];
  }
  SharedTile queriesAt(Cursors cursors) const {
    return block.q[block.queryFeed.copies.stage(cursors.q)];
  }
  SharedTile cotangentsAt(Cursors cursors) const {
    return block.dout[block.cotangentFeed.copies.stage(cursors.dout)];
  }
  BackwardSteps headAt(Expr index) const {
    return block.group(layout, work).ofHead(index);
  }

  const BackwardBlock &block;
  Emitter &emit;
  const BackwardProgram &config;
  const BackwardTiling &tiling;
  const BackwardPlan &plan;
  Consumer consumer;
  bool keysAreRows;
  Warp layout;
  BackwardWork work;
  /// Of S, dK and dV, or of their transposes.
  GroupPart scorePart, keyPart, valuePart;
  /// The pieces of dQ', or of dQ if it is not staged. Registers hold only one.
  std::vector<GroupPart> queryParts;
  NamedBarrier everyone, group;
  /// Holds in the warp that sends this consumer's dQ on its way.
  Expr leadsGroup;
};

void Multiplier::run() const {
  auto takeTile = [&](Expr firstKey, const Exprs &held) {
    Exprs next = takeKeys(firstKey, held.back(), Cursors::of(held)).values();
    next.push_back(block.keyFeed.copies.next(held.back()));
    return next;
  };
  block.forEachKeyTile(work, Exprs(Cursors::kCount + 1, emit.i32(0)), takeTile);
}

Cursors Multiplier::takeKeys(Expr firstKey, Expr keyCursor,
                             Cursors cursors) const {
  block.keyFeed.wait(keyCursor);
  // K and V are neighbours, and the first queries are still on their way.
  capNonFinite(block.entry.scratch.as(config.type), plan.q, kChunkBytes,
               consumer.all.thread, consumer.all.size);
  fenceAsyncProxy(emit);
  everyone.arriveAndWait();
  Running start{cursors, awaitNote(cursors.q), keyPart.patch().zeros(),
                valuePart.patch().zeros()};
  Running total = start.with(emit.loopWhile(
      start.values(),
      [&](const Exprs &held) { return start.with(held).stop.exists(); },
      [&](const Exprs &held) {
        return step(start.with(held), firstKey).values();
      }));
  const Pipeline &queries = block.queryFeed.copies;
  queries.wait(total.cursors.q);
  queries.release(total.cursors.q);
  block.keyFeed.copies.release(keyCursor);

  emit.when(start.stop.exists() | static_cast<bool>(config.writes),
            [&] { sendKeyGrads(total, firstKey); });
  // A further tile of keys adds to the same dQ, and copies keep no order.
  if (plan.stagesQueryGrads || config.writes == config.type)
    emit.when(leadsGroup, [&] {
      config.deterministic ? completeStores(emit) : awaitStores(emit);
    });
  total.cursors.q = queries.next(total.cursors.q);
  return total.cursors;
}

Stop Multiplier::awaitNote(Expr cursor) const {
  const Pipeline &checks = block.queryFeed.checks;
  checks.wait(cursor);
  return block.note(checks.stage(cursor), consumer.own).read();
}

Running Multiplier::step(const Running &state, Expr firstKey) const {
  const Pipeline &queries = block.queryFeed.copies;
  const Pipeline &cotangents = block.cotangentFeed.copies;
  Cursors at = state.cursors;
  BackwardSteps head = headAt(state.stop.head);
  Scores scores = differentiate(head, state, firstKey);

  auto accumulate = [&](const GroupPart &part, const Fragment &sum,
                        const Fragment &held, int64_t offset,
                        const SharedTile &ofQueries) {
    return keysAreRows
               ? Product(held, ofQueries, sum)
               : part.multiply(transposed(ofQueries),
                               transposed(staged(offset, at.scores)), sum);
  };
  auto startQueryGrads = [&](size_t piece) {
    SharedTile grads = staged(plan.scoreGrads, at.scores);
    const GroupPart &part = queryParts[piece];
    if (!plan.stagesQueryGrads)
      return part.multiply(transposed(grads), block.k);
    return part.multiply(transposed(block.k), transposed(grads, keysAreRows));
  };
  auto meet = [&] {
    fenceAsyncProxy(emit);
    if (plan.stagesQueryGrads)
      emit.when(leadsGroup, [&] { awaitStores(emit); });
    everyone.arriveAndWait();
  };

  shareScores(scores, at.scores);
  if (!keysAreRows)
    meet();
  Product dv = accumulate(valuePart, state.dv, scores.weights, plan.weights,
                          cotangentsAt(at));
  if (keysAreRows)
    meet();
  std::optional dq = startQueryGrads(0);
  Running next;
  next.dv = std::move(dv).await(/*younger=*/1);
  cotangents.release(at.dout);

  size_t last = queryParts.size() - 1;

  for (size_t piece = 0; piece < last; ++piece) {
    addQueryGrads(head, state.stop, piece, std::move(*dq).await());
    dq.emplace(startQueryGrads(piece + 1));
  }
  Product dk = accumulate(keyPart, state.dk, scores.grads, plan.scoreGrads,
                          queriesAt(at));
  addQueryGrads(head, state.stop, last, std::move(*dq).await(/*younger=*/1));

  next.cursors = {queries.next(at.q), cotangents.next(at.dout),
                  at.scores ^ (tiling.scoreStages - 1)};
  next.stop = awaitNote(next.cursors.q);
  next.dk = std::move(dk).await();
  queries.release(at.q);
  return next;
}

/// Also adds to the gradients of the scores' other terms.
Scores Multiplier::differentiate(const BackwardSteps &head,
                                 const Running &state, Expr firstKey) const {
  Cursors at = state.cursors;
  Visit visit = state.stop.visit;
  Note note = block.note(block.queryFeed.copies.stage(at.q), consumer.own);

  auto dot = [&](const SharedTile &ofQueries, const SharedTile &ofKeys,
                 int64_t size) {
    SharedTile left =
        (keysAreRows ? ofKeys : ofQueries).slice(tile::Side::Columns, 0, size);
    SharedTile right =
        (keysAreRows ? ofQueries : ofKeys).slice(tile::Side::Columns, 0, size);
    return scorePart.multiply(left, transposed(right));
  };
  block.queryFeed.copies.wait(at.q);
  Product products = dot(queriesAt(at), block.k, config.headSize);
  block.cotangentFeed.wait(at.dout);
  Product weightGrads = dot(cotangentsAt(at), block.v, config.valueSize);

  // The shared steps have queries as rows.
  auto turn = [&](const Fragment &tile) {
    return keysAreRows ? tile.transposed() : tile;
  };
  Patch patch = scorePart.patch();
  auto queriesFrom = [&](Expr first) {
    return keysAreRows ? patch.columns(first) : patch.rows(first);
  };
  auto keysFrom = [&](Expr first) {
    return keysAreRows ? patch.rows(first) : patch.columns(first);
  };
  Coordinates places = queriesFrom(emit.i32(0));
  auto findRows = [&] {
    return Coordinates{turn(queriesFrom(visit.first()).indices)};
  };
  Coordinates rows = findRows();
  Coordinates keys{turn(keysFrom(firstKey).indices)};
  auto tags = [&](bool ofQueries, tile::Plane plane) {
    if (ofQueries)
      return turn(note.tags.read(places, plane));
    std::optional table = block.keyTags(consumer.own);
    return table ? turn(table->read(keysFrom(emit.i32(0)), plane))
                 : head.keys.tag(plane, keys);
  };
  auto term = [&](QueryTerm which) {
    return map([&](Expr word) { return word.bitcast(emit.getF32Type()); },
               turn(note.terms.read(places, which)));
  };

  Fragment scores = turn(std::move(products).await(/*younger=*/1));
  BackwardSteps pair =
      head.weigh(rows, tags, scores, term(kShift), !visit.isPartial());
  // This phase has long ended. But ptxas would move the wait for dP above the
  // exponentials, and it moves nothing across a loop.
  block.cotangentFeed.copies.wait(at.dout);
  // Nor does LLVM, so rows that are first used here would hold registers there.
  rows = findRows();
  Fragment cotangents = turn(std::move(weightGrads).await());
  BackwardSteps::Gradients grads =
      pair.differentiate(rows, cotangents, term(kDelta));
  if (config.sumsKeyTerms)
    addKeyTerms(head, keys, grads.keyTerms);
  return {pack(turn(grads.weights), config.type),
          pack(turn(grads.products), config.type)};
}

/// With two stages, the barrier of the tile before has shown this one free.
void Multiplier::shareScores(const Scores &scores, Expr stage) const {
  if (tiling.scoreStages == 1)
    everyone.arriveAndWait();
  if (!keysAreRows)
    scorePart.store(scores.weights, transposed(staged(plan.weights, stage)));
  scorePart.store(scores.grads, transposed(staged(plan.scoreGrads, stage)));
}

/// Where dQ' is staged, a store covers 8 elements of each of 4
/// queries, which the swizzle spreads over all the banks.
void Multiplier::addQueryGrads(const BackwardSteps &head, Stop stop,
                               size_t piece, const Fragment &grads) const {
  Expr firstQuery = stop.visit.first();
  const GroupPart &part = queryParts[piece];
  Fragment scaled = head.queryGrads(grads);
  if (!plan.stagesQueryGrads) {
    part.patch(tiling.queries, config.headSize)
        .store(scaled, head.dq(), firstQuery, block.size("queries"),
               Put::AddPairs);
    return;
  }
  SharedTile buffer = SharedTile::inPanels(
      block.entry.scratch + plan.queryGrads, emit.getF32Type(), part.columns,
      part.rows)[consumer.group * queryParts.size() + piece];
  Patch own(consumer.own, part.rows, part.columns);
  for (unsigned parity = 0; parity < 2; ++parity)
    for (unsigned row = 0; row < scaled.rows(); ++row)
      for (unsigned index = 0; index < scaled.columns(); index += 2)
        buffer
            .at(buffer.place(own.column() + parity, own.row()),
                own.columnOffset(index), own.rowOffset(row))
            .store(0, scaled.at(row, index + parity));
  fenceAsyncProxy(emit);
  group.arriveAndWait();
  emit.when(leadsGroup, [&] {
    Origin origin{work.batch, stop.head, firstQuery + part.firstColumn,
                  part.firstRow};
    Tma{block.entry.arguments["dq_map"]}.store(buffer, origin, /*adds=*/true);
  });
}

void Multiplier::addKeyTerms(const BackwardSteps &head, const Coordinates &keys,
                             const Fragment &terms) const {
  // The lanes that share a key differ in these bits.
  int64_t sharing = keysAreRows ? 0b00011 : 0b11100;
  Expr lane = consumer.own.thread % kWarpSize;
  auto acrossLanes = [&](Expr sum) {
    for (int64_t bit = 1; bit < kWarpSize; bit *= 2)
      if (sharing & bit)
        sum = sum + valueOfLane(sum, lane ^ bit);
    return sum;
  };
  Fragment sums =
      map(acrossLanes, reduceRows(terms.transposed(), std::plus<Expr>()));
  auto addIf = [&](Expr isTurn) {
    for (auto [key, sum] : zip_equal(keys.indices.values(), sums.values())) {
      Pointer target = head.keySums() + key;
      emit.when(isTurn & ((lane & sharing) == 0) & (key < block.size("keys")),
                [&] { reduceInto(target, sum); });
    }
  };
  if (keysAreRows || !config.deterministic) {
    addIf(emit.boolean(true));
    return;
  }
  // Four warps share a key, and take turns so that its sum has one order.
  emit.loop(emit.i32(0), kGroupWarps, 1, [&](Expr turn) {
    addIf(turn == consumer.own.thread / kWarpSize);
    group.arriveAndWait();
  });
}

/// Rounded gradients leave by TMA, from where K and V were.
void Multiplier::sendKeyGrads(const Running &total, Expr firstKey) const {
  // The loop had no registers to keep these in.
  BackwardWork own = block.work();
  BackwardSteps head = block.group(layout, own);
  Fragment dk = head.keyGrads(total.dk);
  if (config.writes != config.type) {
    scatterKeyGrads(keyPart, dk, head.dk(), firstKey, config.headSize);
    scatterKeyGrads(valuePart, total.dv, head.dv(), firstKey, config.valueSize);
    return;
  }
  everyone.arriveAndWait();
  keyPart.store(pack(dk, config.type), transposed(block.k, !keysAreRows));
  valuePart.store(pack(total.dv, config.type),
                  transposed(block.v, !keysAreRows));
  fenceAsyncProxy(emit);
  everyone.arriveAndWait();
  emit.when(leadsGroup & (consumer.group == 0), [&] {
    Origin origin{own.batch, own.kvHead, own.keys.first};
    Tma{block.entry.arguments["dk_map"]}.store(block.k, origin);
    Tma{block.entry.arguments["dv_map"]}.store(block.v, origin);
  });
}

/// A block does not wait for its additions, as it would for a load. Blocks
/// share keys only where the kernel is not deterministic.
void Multiplier::scatterKeyGrads(const GroupPart &part, const Fragment &grads,
                                 const Rows &target, Expr firstKey,
                                 int64_t size) const {
  Expr end = block.size("keys");
  Patch patch = keysAreRows ? part.patch(tiling.keys, size)
                            : part.patch(size, tiling.keys);
  patch.store(grads, target, firstKey, end,
              config.writes ? Put::Store : Put::AddPairs,
              /*transposed=*/!keysAreRows);
}

} // namespace

void consumeBackward(const BackwardBlock &block, const Consumer &consumer) {
  Multiplier(block, consumer).run();
}

} // namespace meshattn::kernels::gpu::hopper
