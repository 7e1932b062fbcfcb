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
  /// counter in global memory, so that the longest go first.
  void run() {
    Expr heads = size("batch") * size("heads"), index = block;
    Expr count = heads * ceilDiv(size("queries"), tiling.queries);
    auto next = [&] {
      plan(assign(config, *this, tiling.queries, index));
      // The next item is claimed only when there is room for it.
      items.acquire(item);
      index = blocks + claim();
    };
    carry(item, step, index).loopWhile([&] { return index < count; }, next);
    publish(Item::kEnd);
  }

private:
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
  void plan(const Assignment &work) {
    ThreadLayout layout;
    ForwardSteps head = headOf(work, layout);
    emit.when(producer.lane == 0, [&] {
      itemNotes[items.stage(item)].write({work, head.kvHead, {}});
    });
    Bounds ofQueries =
        producer.commonBounds(head.queries, work.firstQuery, tiling.queries);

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
      itemNotes[items.stage(item)].write({{}, {}, emit.i32(state)});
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
    auto storeOutput = [&](Expr next, Origin origin) {
      if (config.finalizes)
        emit.when(next >= tiling.queryStages, [&] {
          queries.acquire(next);
          out.store(rowsAt(next, config.valueSize), origin);
          awaitStores(emit);
        });
    };
    Origin last{emit.i32(0), emit.i32(0), emit.i32(0)};
    Expr end =
        readItems(carry(last.batch, last.head, last.token), [&](Expr at) {
          Item item = itemAt(at);
          Origin origin{item.work.batch, item.work.head, item.work.firstQuery};
          queries.acquire(at);
          emit.when(item.state == int{Item::kSeesKeys}, [&] {
            map.load(rowsAt(at, config.headSize), origin, queries.full(at));
            copyTags(headOf(item.work, layout).queries, origin.token,
                     tiling.queries, queryTags[queries.stage(at)]);
          });
          queries.commit(at);
          storeOutput(at + 1, tiling.queryStages == 1 ? origin : last);
          last = origin;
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
               keys.full(at));
      TagTable tags = keyTags[keys.stage(at)];
      if (cutsSteps())
        carry(step.word).when(visit.isPartial(), [&] {
          step.word = select(cut(item.work, visit.first(), tags.words()),
                             step.word ^ (Visit::kPartial | Step::kCut),
                             step.word);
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
    // The parity is that of the phase that `landing` is in.
    Expr at = emit.i32(0), parity = at;
    readSteps(carry(at, parity), [&](const Item &item, Step step) {
      Visit visit = step.visit();
      SharedTile tile = v[values.stage(at)];
      Origin origin{item.work.batch, item.kvHead, visit.first()};
      values.acquire(at);
      auto loadPadded = [&] {
        map.load(tile, origin, landing);
        landing.arrive();
        landing.wait(parity);
        Tokens own = headOf(item.work, layout).keys;
        // TMA has zeroed the rows past the end.
        Expr end = min(size("keys") - visit.first(), tile.rows);
        emit.loop(lane, end, kWarpSize, [&](Expr row) {
          emit.when(!own.isReal(visit.first() + row),
                    [&] { tile.zeroRow(row); });
        });
        fenceAsyncProxy(emit);
      };
      emit.when(visit.isPadded(), loadPadded,
                [&] { map.load(tile, origin, values.full(at)); });
      values.commit(at);
      at = values.next(at);
      parity = parity ^ visit.isPadded().to(parity.type());
    });
  }

private:
  Tma prefetched(StringRef name) const {
    Tma map{arguments[name]};
    map.prefetch();
    return map;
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

  /// Guesses how many of the keys from `first` on each query sees, and returns
  /// whether the program's classes prove all the `counts` right. They can if
  /// the keys are one run of a segment's positions, and then only padding.
  Expr cut(const Assignment &work, Expr first, Pointer counts) const {
    ForwardSteps head = headOf(work, layout);
    Bounds lead = head.keys.boundsOf(first);
    Expr start = lead.minPosition, segment = lead.minSegment;
    Expr length = emit.i32(tiling.keys), real = emit.i32(0);
    for (int64_t offset = 0; offset < tiling.keys; offset += kWarpSize) {
      Expr key = min(lane + offset, tiling.keys - 1);
      Bounds own = head.keys.boundsOf(first + key);
      Expr follows = (own.minSegment == segment) & (own.minPosition >= start) &
                     (own.minPosition - start == key);
      length = select(follows, length, min(length, key));
      real = select(own.minSegment >= 0, key + 1, real);
    }
    length = leastOfLanes(length);

    Expr isProved = (real <= length) & (segment >= 0);
    for (int64_t offset = 0; offset < tiling.queries; offset += kWarpSize) {
      Bounds query = head.queries.boundsOf(work.firstQuery + lane + offset);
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
      counts.store(lane + offset, count);
    }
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
