//===- BackwardProducer.cpp - Finding and loading a backward block's tiles ===//
//
// Each thread classes one tile of queries, and the warps swap their ballots, so
// all four walk over the same visible tiles. The first warp starts the copies.
// Thread t looks after token t of each tile: it puts the token's terms and tags
// in the note, and zeroes its rows if they must not count.
//
//===----------------------------------------------------------------------===//

#include "Target/Gpu/Warp.h"
#include "Target/Hopper/BackwardBlock.h"
#include "Target/Hopper/Tma.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {
namespace {

/// Where the producer is in the rings of Q and of dO.
struct Cursors {
  Expr q, dout;

  Exprs values() const { return {q, dout}; }
  static Cursors of(ArrayRef<Expr> values) { return {values[0], values[1]}; }
};

/// A tile in shared memory, and the tensor map that fills it.
struct Load {
  SharedTile tile;
  StringRef map;
};

class Loader {
public:
  Loader(const BackwardBlock &block, const Producer &producer)
      : block(block), emit(block.emit), arguments(block.entry.arguments),
        tiling(block.tiling), producer(producer),
        team{block.entry.thread, kGroupThreads},
        layout(team.thread, block.config.type), work(block.work()) {}

  void run() const;

private:
  void sendKeys(Expr firstKey, Expr cursor) const;
  Cursors sendHeads(Expr firstKey, Cursors cursors) const;
  void noteKeyBounds(Expr firstKey) const;
  void classify(Expr index, Expr firstQuery) const;
  Cursors sendVisible(Expr index, Expr firstQuery, Expr warp,
                      Cursors cursors) const;
  Cursors sendQueries(Expr index, Visit visit, Cursors cursors) const;
  void sendEnd(Expr cursor) const;

  void start(const Feed &feed, Expr cursor, ArrayRef<Load> loads,
             Origin origin) const;
  void finish(const Feed &feed, Expr cursor, ArrayRef<Load> loads,
              Expr isPadding) const;

  BackwardSteps headAt(Expr index) const {
    return block.group(layout, work).ofHead(index);
  }
  /// Which of a warp's tiles are visible, and then which are partial.
  Pointer ballotsOf(Expr warp) const {
    return (block.entry.scratch + block.plan.ballots).as(warp.type()) +
           warp * 2;
  }
  /// They would crowd the registers.
  Pointer keyBounds() const {
    return (block.entry.scratch + block.plan.keyBounds).as(emit.getI32Type());
  }
  Origin originOf(Expr head, Expr token) const {
    return {work.batch, head.to(token.type()), token};
  }

  const BackwardBlock &block;
  Emitter &emit;
  const Arguments &arguments;
  const BackwardTiling &tiling;
  Producer producer;
  Team team;
  Warp layout;
  BackwardWork work;
};

void Loader::run() const {
  auto sendTile = [&](Expr firstKey, const Exprs &held) -> Exprs {
    Expr keyCursor = held.back();
    sendKeys(firstKey, keyCursor);
    Cursors cursors = sendHeads(firstKey, Cursors::of(held));
    sendEnd(cursors.q);
    return {block.queryFeed.copies.next(cursors.q), cursors.dout,
            block.keyFeed.copies.next(keyCursor)};
  };
  block.forEachKeyTile(work, Exprs(3, emit.i32(0)), sendTile);
}

/// They travel while the first queries are found, even if there are none.
void Loader::sendKeys(Expr firstKey, Expr cursor) const {
  Load loads[] = {{block.k, "k_map"}, {block.v, "v_map"}};
  BackwardSteps head = block.group(layout, work);
  start(block.keyFeed, cursor, loads, originOf(work.kvHead, firstKey));
  if (std::optional tags = block.keyTags(team))
    tags->write(tags->fetch(emit.boolean(true), head.keys, firstKey));
  Expr key = firstKey + team.thread;
  finish(block.keyFeed, cursor, loads,
         (key < block.size("keys")) & !head.keys.isReal(key));
}

Cursors Loader::sendHeads(Expr firstKey, Cursors cursors) const {
  emit.when(producer.warp == 0, [&] { noteKeyBounds(firstKey); });
  auto sendHead = [&](Expr index, const Exprs &before) {
    auto sendBatch = [&](Expr firstQuery, const Exprs &start) {
      classify(index, firstQuery);
      return emit.loop(emit.i32(0), kGroupWarps, 1, start,
                       [&](Expr warp, const Exprs &held) {
                         return sendVisible(index, firstQuery, warp,
                                            Cursors::of(held))
                             .values();
                       });
    };
    return emit.loop(work.queries.first, block.size("queries"),
                     work.queries.step * kGroupThreads, before, sendBatch);
  };
  return Cursors::of(emit.loop(work.heads.first, work.endHead, work.heads.step,
                               cursors.values(), sendHead));
}

void Loader::noteKeyBounds(Expr firstKey) const {
  Bounds bounds = producer.commonBounds(block.group(layout, work).keys,
                                        firstKey, tiling.keys);
  emit.when(producer.lane == 0, [&] {
    for (auto [index, value] : llvm::enumerate(bounds.values()))
      keyBounds().store(index, value);
  });
}

/// Classes the block's next 128 tiles of queries.
void Loader::classify(Expr index, Expr firstQuery) const {
  BackwardSteps head = headAt(index);
  Expr own = firstQuery + team.thread * work.queries.step;
  Bounds queries = producer.ownBounds(head.queries, own, tiling.queries);
  NamedBarrier producers{emit.i32(kProducerBarrier), kGroupThreads};
  producers.arriveAndWait();
  Pointer keys = keyBounds();
  TileClass pair = head.classify(
      queries, {keys.load(0), keys.load(1), keys.load(2), keys.load(3)});
  Expr visible = ballot(pair.visible), partial = ballot(!pair.full);
  emit.when(producer.lane == 0, [&] {
    ballotsOf(producer.warp).store(0, visible);
    ballotsOf(producer.warp).store(1, partial);
  });
  producers.arriveAndWait();
}

/// Sends the tiles that `warp` has found visible.
Cursors Loader::sendVisible(Expr index, Expr firstQuery, Expr warp,
                            Cursors cursors) const {
  Expr visible = uniform(ballotsOf(warp).load(0));
  Expr partial = uniform(ballotsOf(warp).load(1));
  auto sendNext = [&](const Exprs &held) {
    Expr unsent = held.back();
    Expr lane = emit.make<math::CountTrailingZerosOp>(unsent.value());
    Expr first = firstQuery + (warp * kWarpSize + lane) * work.queries.step;
    Visit visit{first | (partial >> lane & 1) * Visit::kPartial};
    Exprs next = sendQueries(index, visit, Cursors::of(held)).values();
    next.push_back(unsent & (unsent - 1));
    return next;
  };
  return Cursors::of(emit.loopWhile(
      {cursors.q, cursors.dout, visible},
      [](const Exprs &held) { return held.back() != 0; }, sendNext));
}

Cursors Loader::sendQueries(Expr index, Visit visit, Cursors cursors) const {
  BackwardSteps head = headAt(index);
  const Feed &queries = block.queryFeed, &cotangents = block.cotangentFeed;
  Expr stage = queries.copies.stage(cursors.q);
  Note note = block.note(stage, team);
  Load q{block.q[stage], "q_map"};
  Load dout{block.dout[cotangents.copies.stage(cursors.dout)], "dout_map"};
  Origin origin = originOf(index, visit.first());

  // These loads take place while the stage is still in use.
  Expr query = visit.first() + team.thread;
  BackwardSteps::QueryTerms own = head.terms({Fragment::of(query)});
  TokenTable::Row terms = note.terms.fetch(emit.boolean(true), [&](Expr) {
    return Exprs{own.shift.at(0), own.delta.at(0)};
  });
  Expr isPadding = (query < block.size("queries")) & !own.lendsRows.at(0);
  TokenTable::Row tags =
      note.tags.fetch(visit.isPartial() | block.config.alwaysNeedsTags(),
                      head.queries, visit.first());

  start(queries, cursors.q, q, origin);
  emit.when(team.thread == 0, [&] { note.write({visit, origin.head}); });
  note.terms.write(terms);
  note.tags.write(tags);
  finish(queries, cursors.q, q, isPadding);

  start(cotangents, cursors.dout, dout, origin);
  finish(cotangents, cursors.dout, dout, isPadding);
  return {queries.copies.next(cursors.q), cotangents.copies.next(cursors.dout)};
}

void Loader::sendEnd(Expr cursor) const {
  const Feed &feed = block.queryFeed;
  start(feed, cursor, {}, {});
  emit.when(team.thread == 0, [&] {
    block.note(feed.copies.stage(cursor), team).write(Stop::end(emit));
  });
  feed.checks.commit(cursor);
}

/// Waits for a stage to be free, and starts its copies.
void Loader::start(const Feed &feed, Expr cursor, ArrayRef<Load> loads,
                   Origin origin) const {
  feed.copies.acquire(cursor);
  emit.when(producer.warp == 0, [&] {
    for (const Load &load : loads)
      Tma{arguments[load.map]}.load(load.tile, origin,
                                    feed.copies.full(cursor));
    feed.copies.commit(cursor);
  });
}

/// Hands a stage over, with this thread's row zeroed if it `isPadding`. The
/// copies have zeroed the rows past the end.
void Loader::finish(const Feed &feed, Expr cursor, ArrayRef<Load> loads,
                    Expr isPadding) const {
  Expr zeroes = isPadding & (team.thread < loads.front().tile.rows);
  emit.when(inAnyLane(zeroes), [&] {
    feed.copies.wait(cursor);
    emit.when(zeroes, [&] {
      for (const Load &load : loads)
        load.tile.zeroRow(team.thread);
    });
    fenceAsyncProxy(emit);
  });
  feed.checks.commit(cursor);
}

} // namespace

void produceBackward(const BackwardBlock &block, const Producer &producer) {
  Loader(block, producer).run();
}

} // namespace meshattn::kernels::gpu::hopper
