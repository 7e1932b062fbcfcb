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

#include "Target/Hopper/Forward.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {
namespace {

// Named barriers.
constexpr int64_t kFirstOwnBarrier = 1, kFirstTurnBarrier = 4;

/// With `pingpong`, one turn to start products goes round the consumers, which
/// must all take as many. At each one's barrier, the one before hands it on.
class Group : ForwardBlock {
public:
  Group(const ForwardBlock &common, const Consumer &consumer)
      : ForwardBlock(common), consumer(consumer) {
    outputPatch.columnStrip.count = paddedWidth(config.type, config.valueSize);
  }

  void run() {
    if (tiling.pingpong)
      emit.when(isLast, [&] { passTurn(); });
    readItems(carry(cursor), [&](Expr item) {
      Task task = taskAt(item);
      // An incoming partial arrives under the first product.
      state = Running::start(outputPatch, task.head, task.firstQuery);
      queries.wait(item);
      carry(state, cursor)
          .when(
              itemAt(item).state == int{Item::kSeesKeys}, [&] { attend(task); },
              [&] { releaseEarly(item); });
      // The loop had no registers to keep the task in.
      finish(taskAt(item));
    });
    if (tiling.pingpong)
      emit.when(consumer.group == 0, [&] { takeTurn(); });
  }

private:
  /// An item's steps, its first query, and its cursor.
  struct Task {
    ForwardSteps head;
    Expr firstQuery, item;
  };

  Task taskAt(Expr item) const {
    Assignment work = itemAt(item).work;
    return {headOf(work, warp), work.firstQuery, item};
  }

  void attend(const Task &task) {
    awaitKeys();
    Fragment correction = weigh(task, multiplyKeys(task).await());
    if (config.accumulates)
      state.accumulator = state.accumulator * correction;
    weights = pack(weights, config.type);

    auto advance = [&] {
      Expr before = std::exchange(cursor, keys.next(cursor));
      correction =
          tiling.overlap ? overlapped(task, before) : inOrder(task, before);
      weights = pack(weights, config.type);
      state.accumulator = warp.rescale(state.accumulator, correction);
    };
    carry(cursor, step.word, weights, state)
        .loopWhile([&] { return !step.isLast(); }, advance);

    releaseEarly(task.item);
    awaitValues(multiplyValues(cursor), cursor);
    cursor = keys.next(cursor);
  }

  // These two multiply the weights of the tile `before` by V, and `weigh`.

  Fragment inOrder(const Task &task, Expr before) {
    takeTurn();
    awaitValues(multiplyValues(before), before);
    awaitKeys();
    Product products = multiplyKeys(task);
    passTurn();
    return weigh(task, std::move(products).await());
  }

  Fragment overlapped(const Task &task, Expr before) {
    awaitKeys();
    takeTurn();
    Product products = multiplyKeys(task), sums = multiplyValues(before);
    passTurn();
    Fragment correction = weigh(task, std::move(products).await(/*younger=*/1));
    // This phase has long ended. But ptxas would move the next wait above the
    // exponentials, and it moves few of them across a loop.
    values.wait(before);
    awaitValues(std::move(sums), before);
    return correction;
  }

  void awaitKeys() {
    keys.wait(cursor);
    step = keyNotes[keys.stage(cursor)].read();
  }

  Product multiplyKeys(const Task &task) const {
    // The widest Q has more descriptors than the loop has registers for. A
    // shuffle stays in the loop, so they are made anew each turn.
    constexpr int64_t kWidestKept = 192;
    Expr group = config.headSize > kWidestKept ? uniform(consumer.group)
                                               : consumer.group;
    SharedTile all = rowsAt(task.item, config.headSize);
    return {all.slice(tile::Side::Rows, group * kGroupRows, kGroupRows),
            transposed(k[keys.stage(cursor)])};
  }

  Product multiplyValues(Expr at) const {
    values.wait(at);
    return {weights, v[values.stage(at)], state.accumulator};
  }

  void awaitValues(Product sums, Expr at) {
    state.accumulator = std::move(sums).await();
    values.release(at);
  }

  /// Makes the weights, and returns what to multiply the accumulator by. It
  /// releases K once its tags have been read.
  Fragment weigh(const Task &task, const Fragment &products) {
    auto tags = [&](bool ofQueries, tile::Plane plane) {
      Expr zero = emit.i32(0);
      if (ofQueries)
        return queryTags[queries.stage(task.item)].read(scorePatch.rows(zero),
                                                        plane);
      return keyTags[keys.stage(cursor)].read(scorePatch.columns(zero), plane);
    };
    ForwardSteps pair = task.head.at(scorePatch.rows(task.firstQuery), tags);
    Fragment scores = pair.score(products, !step.visit().isPartial());
    // Only the last step reads the queries' indices, and then the keys' too.
    bool readsLate = config.needsQueryIndices();
    if (!readsLate)
      keys.release(cursor);
    Fragment correction = pair.raise(state.softmax, pair.peak(scores));
    weights = pair.apply(pair.weigh(state.softmax, scores));
    if (readsLate)
      keys.release(cursor);
    return correction;
  }

  void finish(const Task &task) {
    auto send = [&](const Fragment &output) {
      Fragment rounded = pack(output, config.type);
      // All of the consumer's warps must be done with Q.
      NamedBarrier{consumer.group + kFirstOwnBarrier, kGroupThreads}
          .arriveAndWait();
      storeSquares(consumer.all, rounded, rowsAt(task.item, config.valueSize));
      fenceAsyncProxy(emit);
      queries.release(task.item);
    };
    state.finish(outputPatch, task.head, task.firstQuery, /*width=*/4, send);
  }

  /// Q's stage is free after its last product, unless the output goes there.
  void releaseEarly(Expr item) const {
    if (!config.finalizes)
      queries.release(item);
  }

  void takeTurn() const {
    if (tiling.pingpong)
      NamedBarrier{ownTurn, 2 * kGroupThreads}.arriveAndWait();
  }

  void passTurn() const {
    if (tiling.pingpong)
      NamedBarrier{nextTurn, 2 * kGroupThreads}.arrive();
  }

  Consumer consumer;
  Warp warp{thread, config.type};
  Patch scorePatch{consumer.all, tiling.queries, tiling.keys};
  Patch outputPatch{consumer.all, tiling.queries, config.valueSize};
  Expr ownTurn = consumer.group + kFirstTurnBarrier;
  Expr isLast = consumer.group == tiling.roles().consumers - 1;
  Expr nextTurn = select(isLast, 0, consumer.group + 1) + kFirstTurnBarrier;

  /// The weights belong to the tile of keys at `cursor`, and have yet to meet
  /// V.
  Expr cursor = emit.i32(0);
  Step step;
  Fragment weights;
  Running state;
};

} // namespace

void ForwardBlock::consume(const Consumer &consumer) const {
  Group(*this, consumer).run();
}

} // namespace meshattn::kernels::gpu::hopper
