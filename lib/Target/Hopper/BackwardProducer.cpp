//===- BackwardProducer.cpp - Finding and loading a backward block's tiles ===//
//
// Each thread classes one tile of queries, and the warps swap their ballots, so
// all four walk over the same visible tiles. The first warp starts the copies.
// Thread t looks after token t of each tile: it puts the token's terms and tags
// in the note, and zeroes its rows if they must not count.
//
//===----------------------------------------------------------------------===//

#include "Target/Hopper/Backward.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {
namespace {

/// A tile in shared memory, and the tensor map that fills it.
struct Load {
  SharedTile tile;
  StringRef map;
};

class Loader : BackwardBlock {
public:
  Loader(const BackwardBlock &common, const Producer &producer)
      : BackwardBlock(common), producer(producer) {}

  void run() {
    forEachKeyTile(work, carry(atQ, atDout, atKeys), [&](Expr firstKey) {
      sendKeys(firstKey);
      emit.when(producer.warp == 0, [&] {
        Bounds bounds =
            producer.commonBounds(groupOf(work, warp).keys, firstKey, k.rows);
        emit.when(producer.lane == 0, [&] { keyBounds.write(bounds); });
      });
      carry(atQ, atDout)
          .loop(work.heads.first, work.endHead, work.heads.step,
                [&](Expr head) { sendHead(head); });
      sendEnd();
      atKeys = keys.next(atKeys);
    });
  }

private:
  /// They travel while the first queries are found, even if there are none.
  void sendKeys(Expr firstKey) const {
    Load loads[] = {{k, "k_map"}, {v, "v_map"}};
    Tokens tokens = groupOf(work, warp).keys;
    start(keys, atKeys, loads, {work.batch, work.kvHead, firstKey});
    if (stagesKeyTags)
      keyTags.copy(thread, tokens, firstKey);
    Expr key = firstKey + thread;
    finish(keys, atKeys, loads, (key < size("keys")) & !tokens.isReal(key));
  }

  void sendHead(Expr head) {
    Variables cursors = carry(atQ, atDout);
    auto [begin, stride] = work.queries;
    cursors.loop(
        begin, size("queries"), stride * kGroupThreads, [&](Expr from) {
          classify(head, from);
          cursors.loop(emit.i32(0), kGroupWarps, 1, [&](Expr finder) {
            Expr visible = uniform(ballots[finder].read().visible);
            Expr partial = uniform(ballots[finder].read().partial);
            forEachLane(visible, cursors, [&](Expr lane) {
              Expr first = from + (finder * kWarpSize + lane) * stride;
              sendQueries(head,
                          {first | (partial >> lane & 1) * Visit::kPartial});
            });
          });
        });
  }

  /// Classes the block's next 128 tiles of queries.
  void classify(Expr index, Expr firstQuery) const {
    BackwardSteps head = groupOf(work, warp).ofHead(index);
    Expr own = firstQuery + thread * work.queries.step;
    Bounds bounds = producer.ownBounds(head.queries, own, tiling.queries);
    NamedBarrier producers{emit.i32(kProducerBarrier), kGroupThreads};
    producers.arriveAndWait();
    TileClass pair = head.classify(bounds, keyBounds.read());
    Ballots found{ballot(pair.visible), ballot(!pair.full)};
    emit.when(producer.lane == 0, [&] { ballots[producer.warp].write(found); });
    producers.arriveAndWait();
  }

  void sendQueries(Expr index, Visit visit) {
    BackwardSteps head = groupOf(work, warp).ofHead(index);
    Expr stage = queries.stage(atQ);
    Note note = noteAt(stage);
    Load ofQ{q[stage], "q_map"};
    Load ofDout{dout[cotangents.stage(atDout)], "dout_map"};
    Origin origin{work.batch, index, visit.first()};

    // These loads take place while the stage is still in use.
    Expr query = visit.first() + thread;
    BackwardSteps::QueryTerms own = head.terms({Fragment::of(query)});
    PendingRow writeTerms =
        note.terms.fetch(Note::placeOf(thread), emit.boolean(true), [&] {
          return Exprs{own.shift.at(0), -own.delta.at(0)};
        });
    Expr isPadding = (query < size("queries")) & !own.lendsRows.at(0);
    PendingRow writeTags =
        note.tags.fetch(thread, visit.isPartial() | config.alwaysNeedsTags(),
                        head.queries, visit.first());

    start(queries, atQ, ofQ, origin);
    emit.when(thread == 0, [&] { note.stop.write({visit, index}); });
    writeTerms();
    writeTags();
    finish(queries, atQ, ofQ, isPadding);

    start(cotangents, atDout, ofDout, origin);
    finish(cotangents, atDout, ofDout, isPadding);
    atQ = queries.next(atQ);
    atDout = cotangents.next(atDout);
  }

  void sendEnd() {
    start(queries, atQ, {}, {});
    emit.when(thread == 0, [&] {
      noteAt(queries.stage(atQ)).stop.write({{emit.i32(0)}, emit.i32(-1)});
    });
    queries.checks.commit(atQ);
    atQ = queries.next(atQ);
  }

  /// Waits for a stage to be free, and starts its copies.
  void start(const Feed &feed, Expr cursor, ArrayRef<Load> loads,
             Origin origin) const {
    feed.acquire(cursor);
    emit.when(producer.warp == 0, [&] {
      for (const Load &load : loads)
        Tma{arguments[load.map]}.load(load.tile, origin, feed.full(cursor));
      feed.commit(cursor);
    });
  }

  /// Hands a stage over, with this thread's row zeroed if it `isPadding`. The
  /// copies have zeroed the rows past the end.
  void finish(const Feed &feed, Expr cursor, ArrayRef<Load> loads,
              Expr isPadding) const {
    Expr zeroes = isPadding & (thread < loads.front().tile.rows);
    emit.when(inAnyLane(zeroes), [&] {
      feed.wait(cursor);
      emit.when(zeroes, [&] {
        for (const Load &load : loads)
          load.tile.zeroRow(thread);
      });
      fenceAsyncProxy(emit);
    });
    feed.checks.commit(cursor);
  }

  Producer producer;
  Warp warp{thread, config.type};
  BackwardWork work = assigned.read();
  /// Its cursors in the three rings.
  Expr atKeys = emit.i32(0), atQ = atKeys, atDout = atKeys;
};

} // namespace

void BackwardBlock::produce(const Producer &producer) const {
  Loader(*this, producer).run();
}

} // namespace meshattn::kernels::gpu::hopper
