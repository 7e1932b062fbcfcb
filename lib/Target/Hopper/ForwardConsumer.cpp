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

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

#include <numbers>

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
      if (tiling.heads == 1)
        return finish(taskAt(item));
      // An item may have too few heads for every warp.
      Item all = itemAt(item);
      emit.when(
          all.work.head + slot < all.endHead, [&] { finish(taskAt(item)); },
          [&] {
            if (config.finalizes) {
              meetGroup();
              queries.release(item);
            }
          });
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

  /// What to multiply the accumulator by, if the warp's i1 holds.
  struct Correction {
    Expr isDue;
    Fragment factors;
  };

  Task taskAt(Expr item) const {
    Item all = itemAt(item);
    Assignment work = all.work;
    if (tiling.heads > 1)
      work.head = min(work.head + slot, all.endHead - 1);
    return {headOf(work, warp), work.firstQuery + firstToken, item};
  }

  void attend(const Task &task) {
    awaitKeys();
    Correction first =
        weigh(task, multiplyKeys(task).await(), /*isFirst=*/true);
    if (config.accumulates)
      state.accumulator = state.accumulator * first.factors;
    weights = pack(weights, config.type);

    auto advance = [&] {
      Expr before = std::exchange(cursor, keys.next(cursor));
      Correction correction =
          tiling.overlap ? overlapped(task, before) : inOrder(task, before);
      weights = pack(weights, config.type);
      carry(state.accumulator).when(correction.isDue, [&] {
        state.accumulator = state.accumulator * correction.factors;
      });
    };
    carry(cursor, step.word, weights, state)
        .loopWhile([&] { return !step.isLast(); }, advance);

    releaseEarly(task.item);
    awaitValues(multiplyValues(cursor), cursor);
    cursor = keys.next(cursor);
  }

  // These two multiply the weights of the tile `before` by V, and `weigh`.

  Correction inOrder(const Task &task, Expr before) {
    takeTurn();
    awaitValues(multiplyValues(before), before);
    awaitKeys();
    Product products = multiplyKeys(task);
    passTurn();
    return weigh(task, std::move(products).await());
  }

  Correction overlapped(const Task &task, Expr before) {
    awaitKeys();
    takeTurn();
    Product products = multiplyKeys(task), sums = multiplyValues(before);
    passTurn();
    Correction correction =
        weigh(task, std::move(products).await(/*younger=*/1));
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
    values.release(at, tiling.cluster);
  }

  /// Hides the keys past each row's count. ptxas turns seven bits of a word
  /// into predicates at once, which leaves a selection for each score.
  Fragment cut(const Fragment &scores) const {
    constexpr unsigned kBits = 32;
    Pointer counts = keyTags[keys.stage(cursor)].words();
    Expr seen, hidden;
    auto hide = [&](unsigned row, unsigned index) {
      if (index == 0) {
        // The thread has two neighbours in each square.
        Expr past = counts.load(scorePatch.rows(firstToken).indices.at(row)) +
                    (kSquare - 1 - scorePatch.column());
        seen = (past >> 3) + ((past - 1) >> 3);
      }
      // This shift may be by more than a word, and LLVM cannot make comparisons
      // of its bits.
      if (index % kBits == 0)
        hidden = emit.wrap(LLVM::CallIntrinsicOp::create(
                               emit, emit.getI32Type(),
                               emit.getStringAttr("llvm.nvvm.fshl.clamp"),
                               unwrap({emit.i32(-1), emit.i32(0),
                                       index ? max(seen - index, 0) : seen}))
                               .getResult(0));
      Expr bit = emit.i32(static_cast<int32_t>(1U << index % kBits));
      return select((hidden & bit) == 0, scores.at(row, index), -kInfinity);
    };
    return {scores.rows(), scores.columns(), hide};
  }

  /// After the first tile a maximum seldom moves, so the threads of a row do
  /// not even compare their peaks unless one of them finds that it must.
  Correction raise(const ForwardSteps &pair, const Fragment &peak) {
    double margin = static_cast<double>(tiling.threshold) * std::numbers::ln2;
    Correction own{inAnyLane(pair.outgrows(state.softmax, peak, margin)), peak};
    carry(state.softmax.max, state.softmax.sum, own.factors)
        .when(own.isDue, [&] {
          own.factors = pair.raisePast(state.softmax, peak, margin);
        });
    return own;
  }

  /// Makes the weights. It releases K once its tags have been read.
  Correction weigh(const Task &task, const Fragment &products,
                   bool isFirst = false) {
    auto tags = [&](bool ofQueries, tile::Plane plane) {
      Expr zero = emit.i32(0);
      if (ofQueries)
        return queryTags[queries.stage(task.item)].read(
            scorePatch.rows(firstToken), plane);
      return keyTags[keys.stage(cursor)].read(scorePatch.columns(zero), plane);
    };
    ForwardSteps pair = task.head.at(scorePatch.rows(task.firstQuery), tags);
    Fragment scores = pair.score(products, !step.visit().isPartial());
    if (cutsSteps())
      carry(scores).when(step.isCut(), [&] { scores = cut(scores); });
    // Only the last step reads the queries' indices, and then the keys' too.
    bool readsLate = config.needsQueryIndices();
    if (!readsLate)
      keys.release(cursor, tiling.cluster);
    Fragment peak = pair.peak(scores);
    Correction correction =
        isFirst ? Correction{{}, pair.raise(state.softmax, peak)}
                : raise(pair, peak);
    weights = pair.apply(pair.weigh(state.softmax, scores));
    if (readsLate)
      keys.release(cursor, tiling.cluster);
    return correction;
  }

  void finish(const Task &task) {
    auto send = [&](const Fragment &output) {
      Fragment rounded = pack(output, config.type);
      meetGroup();
      storeSquares(consumer.all, rounded, rowsAt(task.item, config.valueSize));
      fenceAsyncProxy(emit);
      queries.release(task.item);
    };
    state.finish(outputPatch, task.head, task.firstQuery, /*width=*/4, send);
  }

  /// All of the consumer's warps must be done with Q before one overwrites it.
  void meetGroup() const {
    NamedBarrier{consumer.group + kFirstOwnBarrier, kGroupThreads}
        .arriveAndWait();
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
  /// Which of an item's heads this warp has, and which of that head's queries
  /// the tile's first row would be.
  Expr slot = tiling.heads > 1 ? uniform(consumer.all.thread /
                                         (tiling.tokens() / kStep * kWarpSize))
                               : emit.i32(0);
  Expr firstToken = slot * -tiling.tokens();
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
