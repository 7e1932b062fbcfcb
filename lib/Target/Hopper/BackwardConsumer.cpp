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

#include "Target/Hopper/Backward.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {
namespace {

class Multiplier : BackwardBlock {
public:
  Multiplier(const BackwardBlock &common, const Consumer &consumer)
      : BackwardBlock(common), consumer(consumer) {
    // Or else each turn of the loop would narrow it again.
    Expr scale = arguments["scale"];
    arguments.add("scale",
                  uniform(scale.to(emit.getF32Type())).to(scale.type()));
    // Wider heads and further terms have no registers to spare.
    if (keysAreRows && !config.alwaysNeedsTags()) {
      Expr lane = consumer.own.thread % kWarpSize;
      keptGradPlace = pinned(gradPlace().offset, lane);
      keptScorePlace = pinned(scorePlace().offset, lane);
    }
  }

  void run() {
    forEachKeyTile(work, carry(atQ, atDout, atScores, atKeys),
                   [&](Expr firstKey) { takeKeys(firstKey); });
  }

private:
  /// This consumer's part of a matrix of the keys and `others` of something.
  GroupPart withKeys(int64_t others) const {
    return keysAreRows ? GroupPart(consumer, tiling.keys, others)
                       : GroupPart(consumer, others, tiling.keys);
  }

  /// This thread's places where dS and its consumer's dQ' are staged.
  SharedTile::Place scorePlace() const {
    if (keptScorePlace.value())
      return {keptScorePlace};
    return placeOfSquares(consumer.all, transposed(stagedGrads));
  }
  SharedTile::Place gradPlace() const {
    if (keptGradPlace.value())
      return {keptGradPlace};
    Patch own(consumer.own, gradBuffers.width, gradBuffers.rows);
    int64_t bytes = gradBuffers.rows * gradBuffers.width * kWordBytes;
    return {gradBuffers.place(own.column(), own.row()).offset +
            consumer.group * (queryParts.size() * bytes)};
  }

  SharedTile ownQ() const { return q[queries.stage(atQ)]; }
  SharedTile ownDout() const { return dout[cotangents.stage(atDout)]; }

  void takeKeys(Expr firstKey) {
    keys.waitWhole(atKeys);
    // The first queries are still on their way.
    capNonFinite(scratch.as(config.type), keyBytes, kChunkBytes,
                 consumer.all.thread, consumer.all.size);
    fenceAsyncProxy(emit);
    everyone.arriveAndWait();
    awaitStop();
    Expr firstHead = stop.head;
    dk = keyPart.patch().zeros();
    dv = valuePart.patch().zeros();
    carry(atQ, atDout, atScores, stop.visit.word, stop.head, dk, dv)
        .loopWhile([&] { return stop.head >= 0; }, [&] { step(firstKey); });
    queries.wait(atQ);
    queries.release(atQ);
    keys.release(atKeys);

    emit.when((firstHead >= 0) | static_cast<bool>(config.writes),
              [&] { sendKeyGrads(firstKey); });
    // A further tile of keys adds to the same dQ, and copies keep no order.
    if (stagesQueryGrads || config.writes == config.type)
      emit.when(leadsGroup, [&] {
        config.deterministic ? completeStores(emit) : awaitStores(emit);
      });
    atQ = queries.next(atQ);
    atKeys = keys.next(atKeys);
  }

  void awaitStop() {
    queries.checks.wait(atQ);
    Expr both =
        noteAt(queries.stage(atQ)).stop.words().load(0, 2, 2 * kWordBytes);
    stop = {{uniform(both.lane(0))}, uniform(both.lane(1))};
  }

  void step(Expr firstKey) {
    BackwardSteps head = groupOf(work, warp).ofHead(stop.head);
    auto [weights, grads] = differentiate(head, firstKey);

    auto accumulate = [&](const GroupPart &part, const Fragment &sum,
                          const Fragment &held, const SharedTile &staged,
                          const SharedTile &ofQueries) {
      return keysAreRows ? Product(held, ofQueries, sum)
                         : part.multiply(transposed(ofQueries),
                                         transposed(staged[atScores]), sum);
    };
    auto startQueryGrads = [&](const GroupPart &part) {
      SharedTile staged = stagedGrads[atScores];
      return stagesQueryGrads
                 ? part.multiply(transposed(k), transposed(staged, keysAreRows))
                 : part.multiply(transposed(staged), k);
    };
    auto meet = [&] {
      fenceAsyncProxy(emit);
      if (stagesQueryGrads)
        emit.when(leadsGroup, [&] { awaitStores(emit); });
      everyone.arriveAndWait();
    };

    // With two stages, the barrier of the tile before has shown this one free.
    if (tiling.scoreStages == 1)
      everyone.arriveAndWait();
    if (keysAreRows) {
      storeSquares(consumer.all, grads, transposed(stagedGrads[atScores]),
                   scorePlace());
    } else {
      scorePart.store(weights, transposed(stagedWeights[atScores]));
      scorePart.store(grads, transposed(stagedGrads[atScores]));
      meet();
    }
    Product nextDv =
        accumulate(valuePart, dv, weights, stagedWeights, ownDout());
    if (keysAreRows)
      meet();
    std::optional dq = startQueryGrads(queryParts[0]);
    dv = std::move(nextDv).await(/*younger=*/1);
    cotangents.release(atDout);

    size_t last = queryParts.size() - 1;
    for (size_t piece = 0; piece < last; ++piece) {
      addQueryGrads(head, piece, std::move(*dq).await());
      dq.emplace(startQueryGrads(queryParts[piece + 1]));
    }
    Product nextDk = accumulate(keyPart, dk, grads, stagedGrads, ownQ());
    addQueryGrads(head, last, std::move(*dq).await(/*younger=*/1));

    Expr before = std::exchange(atQ, queries.next(atQ));
    atDout = cotangents.next(atDout);
    atScores = atScores ^ (tiling.scoreStages - 1);
    awaitStop();
    dk = std::move(nextDk).await();
    queries.release(before);
  }

  /// A term of this thread's queries, in the shape of the scores. Only with
  /// `copies` does each row have registers of its own, as a product's sums do.
  Fragment readTerm(QueryTerm which, bool copies = false) const {
    TokenTable terms = noteAt(queries.stage(atQ)).terms;
    Patch patch = scorePart.patch();
    if (!keysAreRows) {
      Fragment places = map(Note::placeOf, patch.rows(emit.i32(0)).indices);
      return terms.readFloats({places}, which);
    }
    // All the rows of a square have one address, so a thread gets the word that
    // its place in a row of four picks.
    Expr square = (patch.lane >> 3) & (copies ? 1 : 3);
    Pointer first = terms.start + square * kChunkBytes +
                    which * tiling.queries * kWordBytes;
    unsigned rows = copies ? 2 : 1, across = 4 / rows;
    Exprs words;
    for (unsigned index = 0; index < heldColumns(tiling.queries);
         index += across)
      words.append(loadMatrices(first + index * kChunkBytes, 4));
    return {
        rows, heldColumns(tiling.queries), [&](unsigned row, unsigned index) {
          return words[index / across * 4 + row * 2 + index % across].bitcast(
              emit.getF32Type());
        }};
  }

  /// Returns P and dS as the products left them, rounded. It also adds to the
  /// gradients of the scores' other terms.
  std::pair<Fragment, Fragment> differentiate(const BackwardSteps &head,
                                              Expr firstKey) const {
    Note note = noteAt(queries.stage(atQ));
    auto dot = [&](SharedTile left, SharedTile right, int64_t depth,
                   const std::optional<Fragment> &sum = {}) {
      if (keysAreRows)
        std::swap(left, right);
      using enum tile::Side;
      return scorePart.multiply(left.slice(Columns, 0, depth),
                                transposed(right.slice(Columns, 0, depth)),
                                sum);
    };
    // The tensor cores subtract delta for nothing.
    std::optional<Fragment> start;
    if (!isCrowded && keysAreRows && program.onlySubtractsDelta())
      start = readTerm(kDelta, /*copies=*/true);
    queries.wait(atQ);
    Product products = dot(ownQ(), k, config.headSize);
    cotangents.waitWhole(atDout);
    Product weightGrads = dot(ownDout(), v, config.valueSize, start);

    // The shared steps have queries as rows.
    auto turn = [&](const Fragment &tile) {
      return keysAreRows ? tile.transposed() : tile;
    };
    Patch patch = scorePart.patch();
    auto tokensFrom = [&](bool ofQueries, Expr first) {
      return ofQueries == keysAreRows ? patch.columns(first)
                                      : patch.rows(first);
    };
    auto findRows = [&] {
      return Coordinates{turn(tokensFrom(true, stop.visit.first()).indices)};
    };
    Coordinates places = tokensFrom(true, emit.i32(0)), rows = findRows();
    Coordinates columns{turn(tokensFrom(false, firstKey).indices)};
    auto tags = [&](bool ofQueries, tile::Plane plane) {
      if (!ofQueries && !stagesKeyTags)
        return head.keys.tag(plane, columns);
      return turn(ofQueries
                      ? note.tags.read(places, plane)
                      : keyTags.read(tokensFrom(false, emit.i32(0)), plane));
    };

    Fragment tile = turn(std::move(products).await(/*younger=*/1));
    BackwardSteps pair = head.weigh(rows, tags, tile, turn(readTerm(kShift)),
                                    !stop.visit.isPartial());
    // This phase has long ended. But ptxas would move the wait for dP above the
    // exponentials, and it moves nothing across a loop.
    cotangents.wait(atDout);
    // Nor does LLVM, so rows first used here would hold registers there.
    rows = findRows();
    tile = turn(std::move(weightGrads).await());
    Fragment delta = start ? Fragment::of(emit.f32(0))
                           : map(std::negate(), turn(readTerm(kDelta)));
    Fragment weights, grads;
    auto finish = [&](BackwardSteps own) {
      auto all = own.differentiate(rows, tile, delta);
      if (program.sumsKeyTerms)
        addKeyTerms(head, columns.indices, all.keyTerms);
      weights = pack(turn(all.weights), config.type);
      grads = pack(turn(all.products), config.type);
    };
    if (isCrowded || config.alwaysNeedsTags()) {
      finish(pair);
    } else {
      // The program branches here too, but before the rounding, when the tiles
      // take twice the registers.
      weights = grads = Fragment::filled(turn(tile).rows(),
                                         turn(tile).columns() / 2, emit.i32(0));
      carry(weights, grads)
          .when(
              stop.visit.isPartial(),
              [&] { finish(pair.knowing(/*full=*/false)); },
              [&] { finish(pair.knowing(/*full=*/true)); });
    }
    return {weights, grads};
  }

  /// Where dQ' is staged, a store covers 8 elements of each of 4 queries, which
  /// the swizzle spreads over all the banks.
  void addQueryGrads(const BackwardSteps &head, size_t piece,
                     const Fragment &grads) const {
    Expr first = stop.visit.first();
    const GroupPart &part = queryParts[piece];
    Fragment scaled = head.queryGrads(grads);
    if (!stagesQueryGrads)
      return part.patch(tiling.queries, config.headSize)
          .store(scaled, head.dq(), first, size("queries"), Put::AddPairs);
    Patch own(consumer.own, part.rows, part.columns);
    Expr place = gradPlace().offset;
    // An odd query is in the next line, which is swizzled by one chunk more.
    constexpr int64_t kOdd = kLineBytes | kChunkBytes;
    for (unsigned parity = 0; parity < 2; ++parity)
      for (unsigned row = 0; row < scaled.rows(); ++row)
        for (unsigned index = 0; index < scaled.columns(); index += 2)
          gradBuffers[piece]
              .at({place ^ parity * kOdd}, own.columnOffset(index),
                  own.rowOffset(row))
              .store(0, scaled.at(row, index + parity));
    fenceAsyncProxy(emit);
    group.arriveAndWait();
    emit.when(leadsGroup, [&] {
      Origin to{work.batch, stop.head, first + part.firstColumn, part.firstRow};
      Tma{arguments["dq_map"]}.store(
          gradBuffers[consumer.group * queryParts.size() + piece], to,
          /*adds=*/true);
    });
  }

  void addKeyTerms(const BackwardSteps &head, const Fragment &columns,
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
        map(acrossLanes, reduceRows(terms.transposed(), std::plus()));
    auto addIf = [&](Expr isTurn) {
      for (auto [key, sum] : zip_equal(columns.values(), sums.values())) {
        Pointer target = head.keySums() + key;
        emit.when(isTurn & ((lane & sharing) == 0) & (key < size("keys")),
                  [&] { reduceInto(target, sum); });
      }
    };
    if (keysAreRows || !config.deterministic)
      return addIf(emit.boolean(true));
    // Four warps share a key, and take turns so that its sum has one order.
    emit.loop(emit.i32(0), kGroupWarps, 1, [&](Expr turn) {
      addIf(turn == consumer.own.thread / kWarpSize);
      group.arriveAndWait();
    });
  }

  /// Rounded gradients leave by TMA, from where K and V were.
  void sendKeyGrads(Expr firstKey) const {
    // The loop had no registers to keep these in.
    BackwardWork own = assigned.read();
    BackwardSteps head = groupOf(own, warp);
    Fragment scaled = head.keyGrads(dk);
    // A block does not wait for its additions, as it would for a load. Blocks
    // share keys only where the kernel is not deterministic.
    auto scatter = [&](const GroupPart &part, const Fragment &grads,
                       const Rows &target, int64_t width) {
      Expr end = size("keys");
      (keysAreRows ? part.patch(k.rows, width) : part.patch(width, k.rows))
          .store(grads, target, firstKey, end,
                 config.writes ? Put::Store : Put::AddPairs, !keysAreRows);
    };
    if (config.writes != config.type) {
      scatter(keyPart, scaled, head.dk(), config.headSize);
      scatter(valuePart, dv, head.dv(), config.valueSize);
      return;
    }
    everyone.arriveAndWait();
    keyPart.store(pack(scaled, config.type), transposed(k, !keysAreRows));
    valuePart.store(pack(dv, config.type), transposed(v, !keysAreRows));
    fenceAsyncProxy(emit);
    everyone.arriveAndWait();
    emit.when(leadsGroup & (consumer.group == 0), [&] {
      Origin origin{own.batch, own.kvHead, own.keys.first};
      Tma{arguments["dk_map"]}.store(k, origin);
      Tma{arguments["dv_map"]}.store(v, origin);
    });
  }

  Consumer consumer;
  Warp warp{consumer.own.thread, config.type};
  BackwardWork work = assigned.read();
  /// Of S, dK and dV, or of their transposes.
  GroupPart scorePart = withKeys(tiling.queries);
  GroupPart keyPart = withKeys(headWidth), valuePart = withKeys(valueWidth);
  /// The pieces of dQ', or of dQ if it is not staged. Registers hold only one.
  std::vector<GroupPart> queryParts =
      stagesQueryGrads
          ? GroupPart(consumer, headWidth, q.rows).cut(tile::Side::Rows)
          : GroupPart(consumer, q.rows, headWidth).cut(tile::Side::Columns);
  /// Where the pieces of dQ' are staged.
  SharedTile gradBuffers{queryGrads, emit.getF32Type(), queryParts[0].columns,
                         queryParts[0].rows, tile::Form::Panels};
  Expr keptScorePlace, keptGradPlace;
  /// The largest tile leaves a few registers, which either of these takes.
  bool isCrowded = headWidth + valueWidth + 2 * tiling.queries > 384 &&
                   (config.deterministic ||
                    llvm::is_contained(tile::KernelOp(program.op).getNames(),
                                       emit.getStringAttr("dlse")));
  NamedBarrier everyone{emit.i32(kConsumerBarrier), consumer.all.size};
  NamedBarrier group{consumer.group + (kConsumerBarrier + 1), kGroupThreads};
  /// Holds in the warp that sends this consumer's dQ on its way.
  Expr leadsGroup = uniform(consumer.own.thread / kWarpSize) == 0;

  /// Its cursors in the three rings, and in the stages of dS.
  Expr atKeys = emit.i32(0), atQ = atKeys, atDout = atKeys, atScores = atKeys;
  Stop stop;
  Fragment dk, dv;
};

} // namespace

void BackwardBlock::consume(const Consumer &consumer) const {
  Multiplier(*this, consumer).run();
}

} // namespace meshattn::kernels::gpu::hopper
