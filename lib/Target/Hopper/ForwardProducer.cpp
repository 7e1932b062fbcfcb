//===- ForwardProducer.cpp - The forward kernel's planner and loaders -----===//
//
// Each warp of the producer has one job and a loop of its own, so none waits
// for another's buffer or another's reads of global memory. The consumers are
// left with no search, no division and no padding to deal with.
//
//===----------------------------------------------------------------------===//

#include "Target/Hopper/Forward.h"
#include "Target/Hopper/Tma.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {
namespace {

class Planner : ForwardBlock {
public:
  Planner(const ForwardBlock &common, const Producer &producer)
      : ForwardBlock(common), producer(producer) {}

  /// A launch has a block for each multiprocessor that it may use. A block
  /// starts with the item of its own number, and takes each further one from a
  /// counter in global memory, so that the longest go first. The blocks of a
  /// cluster must agree, and so take every so many items.
  void run() {
    Expr heads = size("batch") * ceilDiv(size("heads"), tiling.heads);
    Expr count = heads * ceilDiv(size("queries"), span);
    Expr index = block / tiling.cluster;
    auto next = [&] {
      planHeads(assign(config, *this, span, index, tiling.heads));
      // The next item is claimed only when there is room for it.
      items.acquire(item);
      index = tiling.cluster > 1 ? index + blocks / tiling.cluster
                                 : blocks + claim();
    };
    carry(item, step, index).loopWhile([&] { return index < count; }, next);
    publish(Item::kEnd);
  }

private:
  /// Heads that read different KV heads make different items.
  void planHeads(Assignment work) {
    if (tiling.heads == 1)
      return plan(work, Expr());
    Expr end = min(work.head + tiling.heads, size("heads"));
    auto next = [&] {
      ThreadLayout layout;
      Assignment own{work.batch, min(work.head + producer.lane, end - 1), {}};
      Expr kvHead = headOf(own, layout).kvHead.to(end.type());
      Expr same = countLanes(ballot(kvHead == uniform(kvHead)));
      Expr endHead = uniform(min(work.head + same, end));
      items.acquire(item);
      plan(work, endHead);
      // As in `readItems`.
      syncWarp(emit);
      work.head = endHead;
    };
    carry(item, step, work.head)
        .loopWhile([&] { return work.head < end; }, next);
  }

  Expr claim() const {
    Expr claimed = emit.i32(0);
    carry(claimed).when(thread % kWarpSize == 0, [&] {
      claimed = emit.make<LLVM::AtomicRMWOp>(
          LLVM::AtomicBinOp::add, arguments[kCounters], emit.i32(1),
          LLVM::AtomicOrdering::monotonic, /*syncscope=*/"device");
    });
    return uniform(claimed);
  }

  /// Each lane classes a tile of keys, and the visible ones become steps.
  /// A cluster's blocks all visit what any of them sees.
  void plan(Assignment work, Expr endHead) {
    ThreadLayout layout;
    Expr firstOfCluster = work.firstQuery;
    work.firstQuery = firstOfCluster + rank() * tiling.tokens();
    ForwardSteps head = headOf(work, layout);
    emit.when(producer.lane == 0, [&] {
      itemNotes[items.stage(item)].write({work, head.kvHead, endHead, {}});
    });
    Bounds ofQueries =
        producer.commonBounds(head.queries, work.firstQuery, tiling.tokens());
    Bounds ofCluster =
        tiling.cluster == 1
            ? ofQueries
            : producer.commonBounds(head.queries, firstOfCluster, span);

    // A visit is held back until it is known whether it is the item's last. No
    // visit has the sign bit.
    constexpr int64_t kNone = -1;
    Expr held = emit.i32(kNone);
    Variables carried = carry(step, held);
    Expr keys = head.keys.count().to(held.type());
    carried.loop(0, keys, kWarpSize * tiling.keys, [&](Expr first) {
      Expr key = first + producer.lane * tiling.keys;
      Bounds bounds = producer.ownBounds(head.keys, key, tiling.keys);
      TileClass pair = head.classify(ofQueries, bounds);
      if (tiling.cluster > 1)
        pair.visible = head.classify(ofCluster, bounds).visible;
      Visit own = Visit::of(key, bounds, pair);
      forEachLane(ballot(pair.visible), carried, [&](Expr lane) {
        Expr visit = valueOfLane(own.word, lane);
        carry(step).when(
            held == kNone, [&] { publish(Item::kSeesKeys); },
            [&] { push(held); });
        held = visit;
      });
    });

    Expr next = items.next(item);
    auto seesNothing = [&] {
      // A partial that is updated in place stays as it is.
      if (config.accumulates && !config.finalizes)
        return;
      publish(Item::kSeesNothing);
      item = next;
    };
    carry(item, step).when(held == kNone, seesNothing, [&] {
      push(held | Step::kLast);
      item = next;
    });
  }

  void publish(Item::State state) const {
    emit.when(producer.lane == 0, [&] {
      itemNotes[items.stage(item)].write({{}, {}, {}, emit.i32(state)});
    });
    items.commit(item);
  }

  void push(Expr word) {
    steps.acquire(step);
    emit.when(producer.lane == 0,
              [&] { stepNotes[steps.stage(step)].write({word}); });
    steps.commit(step);
    step = steps.next(step);
  }

  Producer producer;
  /// The queries of a head that a cluster takes at once.
  int64_t span = tiling.tokens() * tiling.cluster;
  /// Its cursors in the two pipelines that it fills.
  Expr item = emit.i32(0), step = item;
};

class Loader : ForwardBlock {
public:
  Loader(const ForwardBlock &common, Expr lane)
      : ForwardBlock(common), lane(lane) {}

  /// With two stages, it stores each output after it has loaded the next Q.
  void loadQueries() const {
    Tma map = prefetched("q_map");
    Tma out = config.finalizes ? prefetched("out_map") : Tma();
    // `next` is the cursor that will reuse the stage.
    auto storeOutput = [&](Expr next, const Item &item) {
      if (config.finalizes)
        emit.when(next >= tiling.queryStages, [&] {
          queries.acquire(next);
          forEachHead(item, rowsAt(next, config.valueSize),
                      [&](auto rows, Origin to) { out.store(rows, to); });
          awaitStores(emit);
        });
    };
    Expr zero = emit.i32(0);
    Item last{{zero, zero, zero}, {}, zero, {}};
    Variables carried = carry(last.work.batch, last.work.head,
                              last.work.firstQuery, last.endHead);
    Expr end = readItems(carried, [&](Expr at) {
      Item item = itemAt(at);
      queries.acquire(at);
      emit.when(item.state == int{Item::kSeesKeys}, [&] {
        forEachHead(item, rowsAt(at, config.headSize),
                    [&](auto rows, Origin from) {
                      map.load(rows, from, queries.full(at));
                    });
        copyTags(headOf(item.work, layout).queries, item.work.firstQuery,
                 tiling.tokens(), queryTags[queries.stage(at)]);
      });
      queries.commit(at);
      storeOutput(at + 1, tiling.queryStages == 1 ? item : last);
      last = item;
    });
    if (tiling.queryStages > 1)
      storeOutput(end + 1, last);
  }

  void loadKeys() const {
    Tma map = prefetched("k_map");
    Expr at = emit.i32(0);
    readSteps(carry(at), [&](const Item &item, Step step) {
      Visit visit = step.visit();
      keys.acquire(at);
      map.load(k[keys.stage(at)], {item.work.batch, item.kvHead, visit.first()},
               keys.full(at), tiling.cluster, rank());
      TagTable tags = keyTags[keys.stage(at)];
      if (cutsSteps())
        carry(step.word).when(visit.isPartial(), [&] {
          step.word =
              select(cut(item.work, visit.first(), tags.words()),
                     step.word ^ (Visit::kPartial | Step::kCut), step.word);
        });
      emit.when(lane == 0, [&] { keyNotes[keys.stage(at)].write(step); });
      emit.when(step.visit().isPartial() | config.alwaysNeedsTags(), [&] {
        copyTags(headOf(item.work, layout).keys, visit.first(), tiling.keys,
                 tags);
      });
      keys.commit(at);
      at = keys.next(at);
    });
  }

  void loadValues() const {
    Tma map = prefetched("v_map");
    // Each landing has a bit, the parity of the phase that it is in.
    Expr at = emit.i32(0), parities = at;
    readSteps(carry(at, parities), [&](const Item &item, Step step) {
      Visit visit = step.visit();
      SharedTile tile = v[values.stage(at)];
      Origin origin{item.work.batch, item.kvHead, visit.first()};
      values.acquire(at);
      Expr which = landingCount > 1 ? values.stage(at) : emit.i32(0);
      auto load = [&](Mbarrier barrier) {
        map.load(tile, origin, barrier, tiling.cluster, rank());
      };
      auto loadPadded = [&] {
        Mbarrier landing{landings + which * Mbarrier::kBytes};
        load(landing);
        landing.arrive();
        landing.wait(parities >> which & 1);
        Tokens own = headOf(item.work, layout).keys;
        // TMA has zeroed the rows past the end.
        Expr end = min(size("keys") - visit.first(), tile.rows);
        emit.loop(lane, end, kWarpSize, [&](Expr row) {
          emit.when(!own.isReal(visit.first() + row),
                    [&] { tile.zeroRow(row); });
        });
        fenceAsyncProxy(emit);
      };
      emit.when(visit.isPadded(), loadPadded, [&] { load(values.full(at)); });
      values.commit(at);
      at = values.next(at);
      parities = parities ^ visit.isPadded().to(which.type()) << which;
    });
  }

private:
  Tma prefetched(StringRef name) const {
    Tma map{arguments[name]};
    map.prefetch();
    return map;
  }

  /// Gives `copy` each head's rows of a tile, and where they belong.
  void forEachHead(const Item &item, const SharedTile &all,
                   function_ref<void(const SharedTile &, Origin)> copy) const {
    auto [batch, first, token] = item.work;
    if (tiling.heads == 1)
      return copy(all, {batch, first, token});
    emit.loop(first, item.endHead, 1, [&](Expr head) {
      int64_t rows = tiling.tokens();
      copy(all.slice(tile::Side::Rows, (head - first) * rows, rows),
           {batch, head, token});
      syncWarp(emit);
    });
    keepLastLoopRolled(emit);
  }

  /// Runs `body` on each step of each item.
  void readSteps(const Variables &carried,
                 function_ref<void(const Item &, Step)> body) const {
    Expr cursor = emit.i32(0);
    readItems(carry(cursor, carried), [&](Expr at) {
      Item item = itemAt(at);
      Expr goesOn = item.state == int{Item::kSeesKeys};
      auto next = [&] {
        steps.wait(cursor);
        Step step = stepNotes[steps.stage(cursor)].read();
        steps.release(cursor);
        cursor = steps.next(cursor);
        body(item, step);
        goesOn = !step.isLast();
      };
      carry(cursor, carried, goesOn).loopWhile([&] { return goesOn; }, next);
    });
  }

  /// Gives `body` every 32nd of `count` tokens, and the last one for any past
  /// that. There are registers for the reads of one or two at a time.
  void forEachOwn(int64_t count, const Variables &carried,
                  function_ref<void(Expr)> body) const {
    int64_t atOnce =
        (tiling.roles().producerRegisters > 32 ? 2 : 1) * kWarpSize;
    carried.loop(emit.i32(0), count, atOnce, [&](Expr first) {
      for (int64_t offset = 0; offset < std::min(count, atOnce);
           offset += kWarpSize)
        body(min(first + lane + offset, count - 1));
    });
    keepLastLoopRolled(emit);
  }

  /// Guesses how many of the keys from `first` on each query sees, and returns
  /// whether the program's classes prove all the `counts` right. They can if
  /// the keys are one run of a segment's positions, and then only padding.
  Expr cut(const Assignment &work, Expr first, Pointer counts) const {
    ForwardSteps head = headOf(work, layout);
    Bounds lead = head.keys.boundsOf(first);
    Expr start = lead.minPosition, segment = lead.minSegment;
    Expr length = emit.i32(tiling.keys), real = emit.i32(0);
    forEachOwn(tiling.keys, carry(length, real), [&](Expr key) {
      Bounds own = head.keys.boundsOf(first + key);
      Expr follows = (own.minSegment == segment) & (own.minPosition >= start) &
                     (own.minPosition - start == key);
      length = select(follows, length, min(length, key));
      real = select(own.minSegment >= 0, key + 1, real);
    });
    length = leastOfLanes(length);

    Expr isProved = (real <= length) & (segment >= 0);
    forEachOwn(tiling.tokens(), carry(isProved), [&](Expr row) {
      Bounds query = head.queries.boundsOf(work.firstQuery + row);
      auto classify = [&](Expr from, Expr to) {
        return head.classify(query,
                             {start + from, start + to - 1, segment, segment});
      };
      Expr none = emit.i32(0), count = length;
      if (config.has(Trait::Triangular))
        count = max(min(query.minPosition - start, length - 1) + 1, 0);
      count = select(classify(none, length).visible, count, 0);
      isProved = isProved & ((count == 0) | classify(none, count).full) &
                 ((count == length) | !classify(count, length).visible);
      counts.store(row, count);
    });
    // Tags may yet replace the counts.
    syncWarp(emit);
    return !inAnyLane(!isProved);
  }

  /// A lane stands in for every 32nd of `count` threads, and starts all of its
  /// reads before it waits for one.
  void copyTags(const Tokens &tokens, Expr first, int64_t count,
                const TagTable &table) const {
    SmallVector<PendingRow> rows;
    for (int64_t offset = 0; offset < count; offset += kWarpSize)
      rows.push_back(
          table.fetch(lane + offset, emit.boolean(true), tokens, first));
    for (const PendingRow &write : rows)
      write();
  }

  Expr lane;
  ThreadLayout layout;
};

} // namespace

void ForwardBlock::produce(const Producer &producer) const {
  Loader loader(*this, producer.lane);
  // Four tests for equality would become an indirect branch.
  auto firstTwo = [&] {
    emit.when(
        producer.warp == 0, [&] { Planner(*this, producer).run(); },
        [&] { loader.loadQueries(); });
  };
  emit.when(producer.warp < 2, firstTwo, [&] {
    emit.when(
        producer.warp == 2, [&] { loader.loadKeys(); },
        [&] { loader.loadValues(); });
  });
}

} // namespace meshattn::kernels::gpu::hopper
