//===- ForwardConsumer.cpp - The forward kernel's products and softmax ----===//
//
// A consumer has 64 of an item's queries. One turn of its loop multiplies the
// weights of one tile of keys by V, and makes those of the next. With both
// kinds of overlap, two consumers keep the tensor cores busy like this:
//
//   tensor cores   QK(i) PV(i-1)   QK(i) PV(i-1)   QK(i+1) PV(i)
//                  first           second          first
//   first                softmax(i) ............           softmax(i+1) ...
//   second         ..............        softmax(i) ............
//
//===----------------------------------------------------------------------===//

#include "Target/Gpu/Warp.h"
#include "Target/Hopper/ForwardBuffers.h"
#include "Target/Hopper/Wgmma.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {
namespace {

// Named barriers.
constexpr int64_t kFirstOwnBarrier = 1, kFirstTurnBarrier = 4;

/// What a thread carries round the loop. The weights belong to the tile at
/// `cursor`, and have yet to meet V.
struct Walk {
  Exprs values() const {
    Exprs all = {cursor, step.word};
    all.append(weights.values());
    all.append(state.values());
    return all;
  }
  Walk with(ArrayRef<Expr> values) const {
    ArrayRef<Expr> tiles = values.drop_front(2);
    return {values[0],
            {values[1]},
            weights.with(tiles),
            state.with(tiles.drop_front(weights.values().size()))};
  }

  Expr cursor;
  Step step;
  Fragment weights;
  Running state;
};

class Group {
public:
  Group(const Entry &entry, const ForwardBuffers &buffers,
        const Consumer &consumer)
      : emit(entry.thread.emitter()), arguments(entry.arguments),
        buffers(buffers), config(buffers.config), tiling(buffers.tiling),
        consumer(consumer), warp(entry.thread, config.type),
        scorePatch(consumer.all, tiling.queries, tiling.keys),
        outputPatch(consumer.all, tiling.queries, config.valueSize) {
    outputPatch.columnStrip.count = paddedWidth(config.type, config.valueSize);
    if (tiling.pingpong)
      turns.emplace(consumer, kFirstTurnBarrier);
  }

  void run() const;

private:
  /// An item's queries and the steps for them.
  struct Task {
    ForwardSteps head;
    /// The second is the cursor of `items`.
    Expr firstQuery, item;
  };
  Task taskAt(Expr item) const;

  Exprs attend(const Task &task, Expr cursor, Running state) const;
  Walk advance(const Task &task, const Walk &walk) const;
  Walk advanceOverlapped(const Task &task, const Walk &walk) const;
  void finish(Expr item, const Running &state) const;

  Step awaitKeys(Expr cursor) const;
  Product multiplyKeys(const Task &task, Expr cursor) const;
  Product multiplyValues(const Walk &walk) const;
  /// Returns the weights, and what to multiply the accumulator by.
  std::pair<Fragment, Fragment> weigh(const Task &task, Expr cursor, Step step,
                                      const Fragment &products,
                                      SoftmaxState &state) const;

  /// Q's stage is free after its last product, unless the output goes there.
  void releaseEarly(Expr item) const {
    if (!config.finalizes)
      buffers.queries.release(item);
  }
  void takeTurn() const {
    if (turns)
      turns->take();
  }
  void passTurn() const {
    if (turns)
      turns->pass();
  }
  Expr queryCount() const { return arguments["queries"].to(emit.getI32Type()); }

  Emitter &emit;
  const Arguments &arguments;
  const ForwardBuffers &buffers;
  const ForwardProgram &config;
  const ForwardTiling &tiling;
  Consumer consumer;
  Warp warp;
  Patch scorePatch, outputPatch;
  std::optional<Turns> turns;
};

void Group::run() const {
  if (turns)
    turns->open();
  buffers.readItems({emit.i32(0)}, [&](Expr item, const Exprs &cursor) {
    Task task = taskAt(item);
    // An incoming partial arrives under the first product.
    Running state{
        config.accumulates
            ? outputPatch.load(task.head.acc, task.firstQuery, queryCount())
            : outputPatch.zeros(),
        task.head.at(scorePatch.rows(task.firstQuery)).initial()};
    buffers.queries.wait(item);
    Exprs after = emit.choose(
        buffers.item(item).state == int{Item::kSeesKeys},
        [&] { return attend(task, cursor[0], state); },
        [&] {
          releaseEarly(item);
          Exprs same = state.values();
          same.push_back(cursor[0]);
          return same;
        });
    finish(item, state.with(after));
    return Exprs{after.back()};
  });
  if (turns)
    turns->close();
}

Group::Task Group::taskAt(Expr item) const {
  Assignment work = buffers.item(item).work;
  return {{config, arguments, warp, {work.batch, work.head}},
          work.firstQuery,
          item};
}

/// Walks over an item's keys from `cursor` on. Returns the values of the state,
/// and then the next item's cursor.
Exprs Group::attend(const Task &task, Expr cursor, Running state) const {
  Step step = awaitKeys(cursor);
  auto [weights, correction] = weigh(
      task, cursor, step, multiplyKeys(task, cursor).await(), state.softmax);
  if (config.accumulates)
    state.accumulator = state.accumulator * correction;
  Walk walk{cursor, step, pack(weights, config.type), state};

  walk = walk.with(emit.loopWhile(
      walk.values(),
      [&](const Exprs &held) { return !walk.with(held).step.isLast(); },
      [&](const Exprs &held) {
        return (tiling.overlap ? advanceOverlapped(task, walk.with(held))
                               : advance(task, walk.with(held)))
            .values();
      }));

  releaseEarly(task.item);
  walk.state.accumulator = multiplyValues(walk).await();
  buffers.values.release(walk.cursor);
  Exprs results = walk.state.values();
  results.push_back(buffers.keys.next(walk.cursor));
  return results;
}

Walk Group::advance(const Task &task, const Walk &walk) const {
  Expr cursor = buffers.keys.next(walk.cursor);
  takeTurn();
  Fragment output = multiplyValues(walk).await();
  buffers.values.release(walk.cursor);
  Step step = awaitKeys(cursor);
  Product products = multiplyKeys(task, cursor);
  passTurn();

  SoftmaxState softmax = walk.state.softmax;
  auto [weights, correction] =
      weigh(task, cursor, step, std::move(products).await(), softmax);
  return {cursor,
          step,
          pack(weights, config.type),
          {warp.rescale(output, correction), softmax}};
}

Walk Group::advanceOverlapped(const Task &task, const Walk &walk) const {
  Expr cursor = buffers.keys.next(walk.cursor);
  Step step = awaitKeys(cursor);
  takeTurn();
  Product products = multiplyKeys(task, cursor);
  Product sums = multiplyValues(walk);
  passTurn();

  SoftmaxState softmax = walk.state.softmax;
  auto [weights, correction] = weigh(
      task, cursor, step, std::move(products).await(/*younger=*/1), softmax);
  // This phase has long ended. But ptxas would move the next wait above the
  // exponentials, and it moves few of them across a loop.
  buffers.values.wait(walk.cursor);
  Fragment output = std::move(sums).await();
  buffers.values.release(walk.cursor);
  return {cursor,
          step,
          pack(weights, config.type),
          {warp.rescale(output, correction), softmax}};
}

Step Group::awaitKeys(Expr cursor) const {
  buffers.keys.wait(cursor);
  return {buffers.keyStep(cursor).load()};
}

Product Group::multiplyKeys(const Task &task, Expr cursor) const {
  // The widest Q has more descriptors than the loop has registers for. A
  // shuffle stays in the loop, so they are made anew each turn.
  constexpr int64_t kWidestKept = 192;
  Expr group =
      config.headSize > kWidestKept ? uniform(consumer.group) : consumer.group;
  return {buffers.q(task.item).slice(tile::Side::Rows, group * kGroupRows,
                                     kGroupRows),
          transposed(buffers.k(cursor))};
}

Product Group::multiplyValues(const Walk &walk) const {
  buffers.values.wait(walk.cursor);
  return {walk.weights, buffers.v(walk.cursor), walk.state.accumulator};
}

/// Also releases K, once its tags have been read.
std::pair<Fragment, Fragment> Group::weigh(const Task &task, Expr cursor,
                                           Step step, const Fragment &products,
                                           SoftmaxState &state) const {
  auto tags = [&](bool ofQueries, tile::Plane plane) {
    Expr zero = emit.i32(0);
    return ofQueries ? buffers.queryTags(task.item, consumer.all)
                           .read(scorePatch.rows(zero), plane)
                     : buffers.keyTags(cursor, consumer.all)
                           .read(scorePatch.columns(zero), plane);
  };
  ForwardSteps pair = task.head.at(scorePatch.rows(task.firstQuery), tags);
  Fragment scores = pair.score(products, !step.visit().isPartial());
  // Only the last step reads the queries' indices, and it reads the keys' too.
  bool readsLate = config.needsQueryIndices();
  if (!readsLate)
    buffers.keys.release(cursor);
  Fragment correction = pair.raise(state, pair.peak(scores));
  Fragment weights = pair.apply(pair.weigh(state, scores));
  if (readsLate)
    buffers.keys.release(cursor);
  return {weights, correction};
}

void Group::finish(Expr item, const Running &state) const {
  // The loop had no registers to keep these in.
  Task task = taskAt(item);
  Running mended =
      mend(outputPatch, task.head, task.firstQuery, state, /*width=*/4);
  Fragment output = task.head.at(scorePatch.rows(task.firstQuery))
                        .finish(mended.softmax)
                        .output(mended.accumulator);
  if (!config.finalizes) {
    outputPatch.store(output, task.head.result, task.firstQuery, queryCount());
    return;
  }
  Fragment rounded = pack(output, config.type);
  // All of the consumer's warps must be done with Q.
  NamedBarrier{consumer.group + kFirstOwnBarrier, kGroupThreads}
      .arriveAndWait();
  storeSquares(consumer.all, rounded, buffers.out(item));
  fenceAsyncProxy(emit);
  buffers.queries.release(item);
}

} // namespace

void consumeForward(const Entry &entry, const ForwardBuffers &buffers,
                    const Consumer &consumer) {
  Group(entry, buffers, consumer).run();
}

} // namespace meshattn::kernels::gpu::hopper
