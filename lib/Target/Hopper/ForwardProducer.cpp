//===- ForwardProducer.cpp - The forward kernel's planner and loaders -----===//
//
// Each warp of the producer has one job and a loop of its own, so none waits
// for another's buffer or another's reads of global memory. The consumers are
// left with no search, no division and no padding to deal with.
//
//===----------------------------------------------------------------------===//

#include "Target/Gpu/Warp.h"
#include "Target/Hopper/ForwardBuffers.h"
#include "Target/Hopper/Tma.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {
namespace {

/// The planner's place in the two pipelines that it fills. It holds a visit
/// back until it knows whether that is the item's last.
struct Planning {
  /// No visit has the sign bit.
  static constexpr int64_t kNone = -1;

  Exprs values() const { return {item, step, held}; }
  static Planning of(ArrayRef<Expr> values) {
    return {values[0], values[1], values[2]};
  }

  Expr item, step, held;
};

/// A launch has a block for each multiprocessor that it may use. A block starts
/// with the item of its own number, and takes each further one of the i32
/// `count` from a counter in global memory, so that the longest go first. One
/// warp calls this, and it carries values as a loop does.
Exprs forEachItem(const Entry &entry, Pointer counter, Expr count,
                  ArrayRef<Expr> initial,
                  function_ref<Exprs(Expr, Exprs)> body) {
  Emitter &emit = count.emitter();
  auto claim = [&] {
    return Exprs{emit.make<LLVM::AtomicRMWOp>(
        LLVM::AtomicBinOp::add, counter.address, emit.i32(1),
        LLVM::AtomicOrdering::monotonic, /*syncscope=*/"device")};
  };
  // The item goes last among the values.
  Exprs values(initial);
  values.push_back(entry.block);
  values = emit.loopWhile(
      values, [&](const Exprs &held) { return held.back() < count; },
      [&](Exprs held) {
        Expr item = held.pop_back_val();
        Exprs next = body(item, held);
        Exprs claimed = emit.choose(entry.thread % kWarpSize == 0, claim,
                                    [&] { return Exprs{emit.i32(0)}; });
        next.push_back(entry.blocks + uniform(claimed[0]));
        return next;
      });
  values.pop_back();
  return values;
}

class Warps {
public:
  Warps(const Entry &entry, const ForwardBuffers &buffers,
        const Producer &producer)
      : emit(producer.lane.emitter()), entry(entry), buffers(buffers),
        config(buffers.config), tiling(buffers.tiling), producer(producer),
        lane(producer.lane) {}

  void plan() const;
  void loadQueries() const;
  void loadKeys() const;
  void loadValues() const;

private:
  Planning planItem(Expr index, Planning place) const;
  void publish(Expr cursor, Item::State state) const;
  Expr push(Expr cursor, Expr word) const;

  Exprs readSteps(const Item &item, ArrayRef<Expr> initial,
                  function_ref<Exprs(Step, Exprs)> body) const;
  void copyTags(function_ref<TagTable(Team)> table, int64_t count,
                const Tokens &tokens, Expr first) const;

  Expr size(StringRef name) const {
    return entry.arguments[name].to(emit.getI32Type());
  }
  ForwardSteps stepsOf(const Assignment &work) const {
    return {config, entry.arguments, layout, {work.batch, work.head}};
  }
  Tma prefetched(StringRef name) const {
    Tma map{entry.arguments[name]};
    map.prefetch();
    return map;
  }

  Emitter &emit;
  const Entry &entry;
  const ForwardBuffers &buffers;
  const ForwardProgram &config;
  const ForwardTiling &tiling;
  Producer producer;
  Expr lane;
  ThreadLayout layout;
};

//===----------------------------------------------------------------------===//
// The planner
//===----------------------------------------------------------------------===//

void Warps::plan() const {
  Expr zero = emit.i32(0);
  Expr count =
      size("batch") * size("heads") * ceilDiv(size("queries"), tiling.queries);
  auto planNext = [&](Expr index, const Exprs &cursors) {
    Planning after =
        planItem(index, {cursors[0], cursors[1], emit.i32(Planning::kNone)});
    // The next item is claimed only when there is room for it.
    buffers.items.acquire(after.item);
    return Exprs{after.item, after.step};
  };
  Exprs cursors =
      forEachItem(entry, entry.arguments.buffer(kCounters, zero.type()), count,
                  {zero, zero}, planNext);
  publish(cursors[0], Item::kEnd);
}

/// Each lane classes a tile of keys, and the visible ones become steps.
Planning Warps::planItem(Expr index, Planning place) const {
  Assignment work = assign(config, entry.arguments, tiling.queries, index);
  ForwardSteps head = stepsOf(work);
  emit.when(lane == 0, [&] {
    buffers.setWork(place.item, work, head.kvHead.to(index.type()));
  });
  Bounds queryBounds =
      producer.commonBounds(head.queries, work.firstQuery, tiling.queries);

  auto hold = [&](Planning before, Expr visit) {
    Exprs step = emit.choose(
        before.held == Planning::kNone,
        [&] {
          publish(place.item, Item::kSeesKeys);
          return Exprs{before.step};
        },
        [&] { return Exprs{push(before.step, before.held)}; });
    return Planning{place.item, step[0], visit};
  };
  auto search = [&](Expr firstKey, Exprs values) {
    Expr ownKey = firstKey + lane * tiling.keys;
    Bounds keyBounds = producer.ownBounds(head.keys, ownKey, tiling.keys);
    TileClass pair = head.classify(queryBounds, keyBounds);
    Visit own = Visit::of(ownKey, keyBounds, pair);
    // The lanes that have a visit left go last among the values.
    values.push_back(ballot(pair.visible));
    values = emit.loopWhile(
        values, [](const Exprs &held) { return held.back() != 0; },
        [&](const Exprs &held) {
          Expr lanes = held.back();
          Expr first = emit.make<math::CountTrailingZerosOp>(lanes.value());
          Exprs next =
              hold(Planning::of(held), valueOfLane(own.word, first)).values();
          next.push_back(lanes & (lanes - 1));
          return next;
        });
    values.pop_back();
    return values;
  };
  Planning found = Planning::of(emit.loop(
      0, size("keys"), kWarpSize * tiling.keys, place.values(), search));

  Expr nextItem = buffers.items.next(place.item);
  return Planning::of(emit.choose(
      found.held == Planning::kNone,
      [&] {
        // A partial that is updated in place stays as it is.
        if (config.accumulates && !config.finalizes)
          return found.values();
        publish(place.item, Item::kSeesNothing);
        return Planning{nextItem, found.step, found.held}.values();
      },
      [&] {
        Expr step = push(found.step, found.held | Step::kLast);
        return Planning{nextItem, step, found.held}.values();
      }));
}

void Warps::publish(Expr cursor, Item::State state) const {
  emit.when(lane == 0, [&] { buffers.setState(cursor, state); });
  buffers.items.commit(cursor);
}

/// Returns the next cursor.
Expr Warps::push(Expr cursor, Expr word) const {
  buffers.steps.acquire(cursor);
  emit.when(lane == 0, [&] { buffers.step(cursor).store(0, word); });
  buffers.steps.commit(cursor);
  return buffers.steps.next(cursor);
}

//===----------------------------------------------------------------------===//
// The loaders
//===----------------------------------------------------------------------===//

/// Runs `body` on each of an item's steps. The first of the values is the
/// cursor of `steps`, and `body` carries the others.
Exprs Warps::readSteps(const Item &item, ArrayRef<Expr> initial,
                       function_ref<Exprs(Step, Exprs)> body) const {
  Exprs values(initial);
  values.push_back(item.state == int{Item::kSeesKeys});
  values = emit.loopWhile(
      values, [](const Exprs &held) { return held.back(); },
      [&](const Exprs &held) {
        Expr cursor = held.front();
        buffers.steps.wait(cursor);
        Step step{buffers.step(cursor).load()};
        buffers.steps.release(cursor);
        Exprs next = {buffers.steps.next(cursor)};
        next.append(body(step, Exprs(ArrayRef(held).drop_front().drop_back())));
        next.push_back(!step.isLast());
        return next;
      });
  values.pop_back();
  return values;
}

/// A lane stands in for every 32nd thread of a team as large as the table, and
/// starts all of its reads before it waits for one.
void Warps::copyTags(function_ref<TagTable(Team)> table, int64_t count,
                     const Tokens &tokens, Expr first) const {
  SmallVector<std::pair<TagTable, TokenTable::Row>> rows;
  for (int64_t offset = 0; offset < count; offset += kWarpSize) {
    TagTable part = table({lane + offset, count});
    rows.emplace_back(part, part.fetch(emit.boolean(true), tokens, first));
  }
  for (const auto &[part, row] : rows)
    part.write(row);
}

/// With two stages, it stores each output after it has loaded the next Q.
void Warps::loadQueries() const {
  Tma map = prefetched("q_map");
  Tma out = config.finalizes ? prefetched("out_map") : Tma();
  // `next` is the cursor that will reuse the stage.
  auto storeOutput = [&](Expr next, ArrayRef<Expr> origin) {
    if (!config.finalizes)
      return;
    emit.when(next >= tiling.queryStages, [&] {
      buffers.queries.acquire(next);
      out.store(buffers.out(next), {origin[0], origin[1], origin[2]});
      awaitStores(emit);
    });
  };
  auto load = [&](Expr cursor, const Exprs &before) {
    Item item = buffers.item(cursor);
    auto [batch, head, first] = item.work;
    buffers.queries.acquire(cursor);
    emit.when(item.state == int{Item::kSeesKeys}, [&] {
      map.load(buffers.q(cursor), {batch, head, first},
               buffers.queries.full(cursor));
      copyTags([&](Team team) { return buffers.queryTags(cursor, team); },
               tiling.queries, stepsOf(item.work).queries, first);
    });
    buffers.queries.commit(cursor);
    Exprs own = {batch, head, first};
    storeOutput(cursor + 1, tiling.queryStages == 1 ? own : before);
    return own;
  };
  Exprs last = buffers.readItems(Exprs(3, emit.i32(0)), load);
  if (tiling.queryStages > 1)
    storeOutput(last.back() + 1, last);
}

void Warps::loadKeys() const {
  Tma map = prefetched("k_map");
  auto load = [&](const Item &item, Step step, Expr cursor) {
    Visit visit = step.visit();
    buffers.keys.acquire(cursor);
    map.load(buffers.k(cursor), {item.work.batch, item.kvHead, visit.first()},
             buffers.keys.full(cursor));
    emit.when(lane == 0, [&] { buffers.keyStep(cursor).store(0, step.word); });
    emit.when(visit.isPartial() | config.alwaysNeedsTags(), [&] {
      copyTags([&](Team team) { return buffers.keyTags(cursor, team); },
               tiling.keys, stepsOf(item.work).keys, visit.first());
    });
    buffers.keys.commit(cursor);
    return Exprs{buffers.keys.next(cursor)};
  };
  buffers.readItems(Exprs(2, emit.i32(0)), [&](Expr cursor, const Exprs &held) {
    Item item = buffers.item(cursor);
    return readSteps(item, held, [&](Step step, const Exprs &own) {
      return load(item, step, own[0]);
    });
  });
}

void Warps::loadValues() const {
  Tma map = prefetched("v_map");
  // `parity` is that of the phase that `landing` is in.
  auto load = [&](const Item &item, Visit visit, Expr cursor, Expr parity) {
    SharedTile tile = buffers.v(cursor);
    Origin origin{item.work.batch, item.kvHead, visit.first()};
    buffers.values.acquire(cursor);
    emit.when(
        visit.isPadded(),
        [&] {
          map.load(tile, origin, buffers.landing);
          buffers.landing.arrive();
          buffers.landing.wait(parity);
          Tokens keys = stepsOf(item.work).keys;
          // TMA has zeroed the rows past the end.
          Expr end =
              min(keys.count().to(lane.type()) - visit.first(), tile.rows);
          emit.loop(lane, end, kWarpSize, [&](Expr row) {
            emit.when(!keys.isReal(visit.first() + row),
                      [&] { tile.zeroRow(row); });
          });
          fenceAsyncProxy(emit);
        },
        [&] { map.load(tile, origin, buffers.values.full(cursor)); });
    buffers.values.commit(cursor);
    return Exprs{buffers.values.next(cursor),
                 parity ^ visit.isPadded().to(parity.type())};
  };
  buffers.readItems(Exprs(3, emit.i32(0)), [&](Expr cursor, const Exprs &held) {
    Item item = buffers.item(cursor);
    return readSteps(item, held, [&](Step step, const Exprs &own) {
      return load(item, step.visit(), own[0], own[1]);
    });
  });
}

} // namespace

void produceForward(const Entry &entry, const ForwardBuffers &buffers,
                    const Producer &producer) {
  Emitter &emit = producer.lane.emitter();
  Warps warps(entry, buffers, producer);
  // Four tests for equality would become an indirect branch.
  emit.when(
      producer.warp < 2,
      [&] {
        emit.when(
            producer.warp == 0, [&] { warps.plan(); },
            [&] { warps.loadQueries(); });
      },
      [&] {
        emit.when(
            producer.warp == 2, [&] { warps.loadKeys(); },
            [&] { warps.loadValues(); });
      });
}

} // namespace meshattn::kernels::gpu::hopper
