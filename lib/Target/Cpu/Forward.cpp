// A task takes a block of one head's queries through all the keys. Queries lie
// across the vector lanes, so both products broadcast their right operand and
// the softmax never moves a value between lanes:
//
//   for each tile of keys that the task sees      copied to scratch
//     for each strip of queries that sees it      one register block tall
//       scores[key][row]  = sum over d of q[d][row] * k[key][d]
//       scores[key][row]  = exp(scores[key][row] - max[row])
//       acc[d][row]       = acc[d][row] * correction[row]
//                           + sum over keys of scores[key][row] * v[key][d]
//
// A long chain of f32 additions drifts, so sums have three levels: a tile's
// terms, the recent tiles', and the settled rest. Tasks share nothing, so
// results do not depend on the number of threads.

#include "Target/Cpu/Cpu.h"
#include "Target/Cpu/Panels.h"
#include "Target/Cpu/RunRange.h"
#include "Target/Cpu/Scratch.h"
#include "Target/ForwardSteps.h"
#include "Target/Redo.h"

using namespace mlir;

namespace meshattn::kernels::cpu {
namespace {

/// Enough rows to pay for copying each tile of K and V.
constexpr int64_t kTaskRows = 512;
/// Whole runs of bounds, and whole register blocks.
constexpr int64_t kTileKeys = 192;
constexpr int64_t kColumns = RegisterBlock::kColumns;
constexpr int64_t kUnroll = Panels::kUnroll;
/// How many keys the recent sums take in before they are settled.
constexpr int64_t kRecentKeys = 16 * kTileKeys;
static_assert(kTileKeys % kRunLength == 0 && kTileKeys % kColumns == 0 &&
              kRunLength % (2 * kUnroll) == 0);

/// A mergeable partial for each of the task's queries.
struct Partial {
  Region acc, max, sum;
};

struct Scratch : ScratchPlan {
  Scratch(const AttentionWork &config, const RegisterBlock &block)
      : ScratchPlan(block) {
    int64_t strips = kTaskRows / block.rows();
    q = takePanels(kTaskRows, block.words(config.headSize));
    for (Partial *partial : {&recent, &settled})
      *partial = {takePanels(kTaskRows, config.valueSize),
                  take(strips, block.rows()), take(strips, block.rows())};
    k = takeRows(kTileKeys, block.words(config.headSize));
    v = takeOperandRows(kTileKeys, config.valueSize);
    scores = take(kTileKeys, block.rows());
    staging = take(block.lanes, std::max(k.stride, v.across.stride));
    cursor = take(1, 2);
  }

  /// A row of these is a strip's panel: `[element][query]`.
  Region q;
  Partial recent, settled;
  /// A row of these is a key.
  Region k, scores;
  OperandRows v;
  Region staging;
  /// An i64: how many keys of the next tile have been prefetched.
  Region cursor;
};

Expr multiplyAdd(Expr a, Expr b, Expr c) { return fma(a, b, c); }

class ForwardTask {
public:
  ForwardTask(const Entry &entry, const RegisterBlock &block,
              const ForwardSteps &head, Expr firstRow)
      : emit(entry.emit), config(head.program), head(head), block(block),
        scratch(config, block), base{entry.scratch},
        panels(block, base + scratch.staging.offset, scratch.staging.stride),
        firstRow(firstRow), rowCount(min(head.rowCount - firstRow, kTaskRows)) {
  }

  void run() const {
    Expr paddedRows = ceilDiv(rowCount, block.rows()) * block.rows();
    emit.loop(0, paddedRows, block.lanes, [&](Expr row) { start(row); });
    Bounds bounds = head.queries.bounds(firstRow, kTaskRows);
    // A group of keys is settled only when another comes, so short rows never
    // touch the settled accumulator.
    auto attendGroup = [&](Expr first, const Exprs &before) -> Exprs {
      Expr groups = before[0];
      Expr visible =
          head.classify(bounds, head.keys.bounds(first, kRecentKeys)).visible;
      emit.when(visible, [&] {
        emit.when(groups > 0, [&] { settleAll(groups); });
        emit.loop(first, min(first + kRecentKeys, head.keys.count()), kTileKeys,
                  [&](Expr key) { attendTile(bounds, key); });
      });
      return {select(visible, groups + 1, groups)};
    };
    Expr groups = emit.loop(0, head.keys.count(), kRecentKeys, emit.i64(0),
                            attendGroup)[0];
    Expr settles = groups > (config.accumulates ? 0 : 1);
    emit.when(settles, [&] { settleAll(groups); });
    // The two partials are laid out alike.
    int64_t apart = scratch.settled.acc.offset - scratch.recent.acc.offset;
    Expr shift = select(settles | config.accumulates, emit.i64(apart), 0);
    emit.loop(0, rowCount, block.lanes, [&](Expr row) { finish(shift, row); });
  }

private:
  Pointer at(Region region, Expr row) const { return region.at(base, row); }

  /// Where the task's query `row` is in a region of panels.
  Pointer panel(Region region, Expr row) const {
    return at(region, row / block.rows()) + row % block.rows();
  }

  SoftmaxState loadState(const Partial &partial, Expr row,
                         unsigned vectors) const {
    return {panels.load(panel(partial.max, row), vectors),
            panels.load(panel(partial.sum, row), vectors)};
  }

  void storeState(const Partial &partial, Expr row,
                  const SoftmaxState &state) const {
    panels.store(panel(partial.max, row), state.max);
    panels.store(panel(partial.sum, row), state.sum);
  }

  ForwardSteps rowsFrom(Expr row, unsigned vectors) const {
    auto first = [&](unsigned vector, unsigned) {
      return firstRow + row + vector * block.lanes;
    };
    return head.at({Fragment(vectors, 1, first), block.lanes});
  }

  /// Zeros one vector of a panel's rows.
  void clear(Region region, Expr row) const {
    Pointer first = panel(region, row);
    emit.loop(0, region.stride, block.rows(), [&](Expr offset) {
      panels.store(first + offset, panels.filled(1, 1, 0));
    });
  }

  /// Brings one vector of queries into scratch.
  void start(Expr row) const {
    auto stage = [&](const Rows &from, int64_t size, Expr lane, Pointer to) {
      Expr token = firstRow + row + lane;
      panels.prefetchRow(from[token + block.lanes], size);
      panels.copyRowIf(head.queries.isReal(token), to, from[token], size);
    };
    panels.read(panel(scratch.q, row), block.words(config.headSize),
                [&](Expr lane, Pointer to) {
                  stage(head.q, config.headSize, lane, panels.operand(to));
                });
    if (config.accumulates)
      panels.read(panel(scratch.settled.acc, row), config.valueSize,
                  [&](Expr lane, Pointer to) {
                    stage(head.acc, config.valueSize, lane, to);
                  });
    clear(scratch.recent.acc, row);
    SoftmaxState state = rowsFrom(row, 1).initial();
    storeState(scratch.settled, row, state);
    storeState(scratch.recent, row, {state.max, panels.filled(1, 1, 0)});
  }

  /// Takes what hidden keys have spoilt out of a strip, from `row` on.
  void mend(Pointer acc, Pointer sums, Expr row) const {
    auto add = [&](Expr offset, const Exprs &known) {
      return Exprs{known[0] + acc.load(offset)};
    };
    Expr probe = emit.loop(0, config.valueSize * block.rows(), block.rows(),
                           emit.f32(0), add)[0];
    auto mendRow = [&](Expr place, const Exprs &hint) {
      return Exprs{
          Redo(head, firstRow + row + place)
              .mend(acc + place, block.rows(), sums.load(place), hint[0])};
    };
    emit.when(!isFinite(probe), [&] {
      emit.loop(0, min(rowCount - row, block.rows()), 1, emit.i32(-1), mendRow);
    });
  }

  /// The finished partial is `shift` floats after the recent one.
  void finish(Expr shift, Expr row) const {
    auto finished = [&](Region region) { return panel(region, row) + shift; };
    Pointer acc = finished(scratch.recent.acc);
    Pointer sums = finished(scratch.recent.sum);
    emit.when(row % block.rows() == 0, [&] { mend(acc, sums, row); });
    ForwardSteps ended = rowsFrom(row, 1).finish(
        {panels.load(finished(scratch.recent.max), 1), panels.load(sums, 1)});
    panels.write(
        acc, config.valueSize,
        [&](const Fragment &part) { return ended.output(part); },
        [&](Expr lane, Pointer staged) {
          Expr token = firstRow + row + lane;
          panels.prefetchRow(head.result[token + block.lanes],
                             config.valueSize);
          emit.when(row + lane < rowCount, [&] {
            panels.convertRow(head.result[token], staged, config.valueSize);
          });
        });
  }

  /// Settles the last of `groups` groups of keys.
  void settleAll(Expr groups) const {
    emit.loop(0, rowCount, block.rows(), [&](Expr row) {
      if (!config.accumulates)
        emit.when(groups == 1, [&] {
          emit.loop(row, row + block.rows(), block.lanes,
                    [&](Expr first) { clear(scratch.settled.acc, first); });
        });
      settle(row);
    });
  }

  /// Moves a strip's recent sums into the settled ones. The recent maximum
  /// carries on, so it is never the lesser.
  void settle(Expr row) const {
    SoftmaxState recent = loadState(scratch.recent, row, block.vectors);
    SoftmaxState settled = loadState(scratch.settled, row, block.vectors);
    Fragment correction = head.raiseTo(settled, recent.max);
    Fragment zeros = panels.filled(block.vectors, 1, 0);
    storeState(scratch.settled, row, {settled.max, settled.sum + recent.sum});
    storeState(scratch.recent, row, {recent.max, zeros});
    Pointer from = panel(scratch.recent.acc, row);
    Pointer to = panel(scratch.settled.acc, row);
    emit.loop(0, config.valueSize * block.rows(), block.rows(),
              [&](Expr column) {
                accumulate(to + column, correction,
                           panels.load(from + column, block.vectors));
                panels.store(from + column, zeros);
              });
  }

  void accumulate(Pointer acc, const Fragment &correction,
                  const Fragment &terms) const {
    Fragment known = panels.load(acc, terms.rows(), terms.columns());
    panels.store(acc, map(multiplyAdd, known, correction, terms));
  }

  void whenVisible(const Bounds &queries, Expr firstKey,
                   function_ref<void(const RunRange &)> body) const {
    RunRange keys = RunRange::find(emit.i64(kTileKeys), [&](Expr key) {
      return head.classify(queries,
                           head.keys.bounds(firstKey + key, kRunLength));
    });
    emit.when(keys.isVisible(), [&] { body(keys); });
  }

  void copyTile(Expr firstKey, const RunRange &keys) const {
    Expr begin = keys.blockBegin(), end = keys.blockEnd();
    emit.loop(begin, end, 1, [&](Expr key) {
      Expr token = firstKey + key;
      Expr isReal = head.keys.isReal(token);
      panels.copyRowIf(isReal, panels.operand(at(scratch.k, key)),
                       head.k[token], config.headSize);
      panels.copyRowIf(isReal, panels.operand(at(scratch.v.along, key)),
                       head.v[token], config.valueSize);
    });
    panels.pairRows(base, scratch.v, begin, end, config.valueSize);
  }

  Pointer cursor() const {
    return (base + scratch.cursor.offset).as(emit.getI64Type());
  }

  /// Asks for one more key of the next tile. Each register block of scores
  /// does, so the tile arrives a few lines at a time, whichever strips are
  /// visible.
  void prefetch(Expr firstKey) const {
    Expr key = cursor().load();
    emit.when(key < kTileKeys, [&] {
      cursor().store(0, key + 1);
      Expr token = firstKey + kTileKeys + key;
      panels.prefetchRow(head.k[token], config.headSize);
      panels.prefetchRow(head.v[token], config.valueSize);
    });
  }

  void attendTile(const Bounds &taskBounds, Expr firstKey) const {
    whenVisible(taskBounds, firstKey, [&](const RunRange &needed) {
      copyTile(firstKey, needed);
      cursor().store(0, emit.i64(0));
      emit.loop(0, rowCount, block.rows(), [&](Expr row) {
        whenVisible(
            head.queries.bounds(firstRow + row, block.rows()), firstKey,
            [&](const RunRange &keys) { attendStrip(row, firstKey, keys); });
      });
    });
  }

  void attendStrip(Expr row, Expr firstKey, const RunRange &keys) const {
    Fragment peak = storeScores(row, firstKey, keys);
    SoftmaxState state = loadState(scratch.recent, row, block.vectors);
    Fragment correction = head.raise(state, peak);
    Fragment added = weighScores(state.max, row, firstKey, keys);
    storeState(scratch.recent, row, {state.max, state.sum + added});

    Pointer weights = base + scratch.scores.offset;
    Pointer acc = panel(scratch.recent.acc, row);
    panels.forEachBlock(config.valueSize, [&](Expr first, int64_t columns) {
      Factor v{base + scratch.v.across.offset + first, scratch.v.across.stride,
               1};
      accumulate(acc + first * block.rows(), correction,
                 panels.dot(weights, v, columns, keys.begin, keys.end));
    });
  }

  /// Leaves a strip's scores in scratch, and returns their peak.
  Fragment storeScores(Expr row, Expr firstKey, const RunRange &keys) const {
    Pointer q = panel(scratch.q, row);
    Fragment peak = panels.filled(block.vectors, 1, -kInfinity);
    auto turn = [&](Expr key, const Exprs &known) {
      Factor k{at(scratch.k, key), 1, scratch.k.stride};
      prefetch(firstKey);
      Fragment products = panels.dot(q, k, kColumns, config.headSize);
      Coordinates columns{Fragment(1, kColumns, [&](unsigned, unsigned column) {
        return firstKey + key + column;
      })};
      Expr full = keys.isFull(key) & keys.isFull(key + (kColumns - 1));
      Fragment scores =
          rowsFrom(row, block.vectors).atKeys(columns).score(products, full);
      panels.store(at(scratch.scores, key), scores);
      return head.peak(scores, peak.with(known)).values();
    };
    return peak.with(
        emit.loop(keys.blockBegin(), keys.end, kColumns, peak.values(), turn));
  }

  /// Turns the scores in scratch into weights, and returns their sum. One word
  /// of keys a turn, as more would spill the polynomial.
  Fragment weighScores(const Fragment &max, Expr row, Expr firstKey,
                       const RunRange &keys) const {
    Fragment sum = panels.filled(block.vectors, 1, 0);
    auto turn = [&](Expr first, const Exprs &known) {
      SoftmaxState state{max, sum.with(known)};
      SmallVector<Fragment> weights;
      for (int64_t step = 0; step < block.wordSteps; ++step) {
        Expr key = first + step;
        Fragment scores = panels.load(at(scratch.scores, key));
        ForwardSteps pair =
            rowsFrom(row, block.vectors).atKeys({Fragment::of(firstKey + key)});
        weights.push_back(pair.apply(pair.weigh(state, scores)));
      }
      panels.store(at(scratch.scores, block.wordOf(first)),
                   panels.pack(weights));
      return state.sum.values();
    };
    return sum.with(
        emit.loop(keys.begin, keys.end, block.wordSteps, sum.values(), turn));
  }

  Emitter &emit;
  const ForwardProgram &config;
  const ForwardSteps &head;
  RegisterBlock block;
  Scratch scratch;
  Pointer base;
  Panels panels;
  /// The task's queries.
  Expr firstRow, rowCount;
};

class Forward final : public Schedule {
public:
  Forward(const AttentionWork &work, const Target &target)
      : block(target, work.type, work.type), scratch(work, block) {}

  Resources resources() const override { return scratch.resources(); }

  Expr blockCount(const Arguments &sizes,
                  ArrayRef<Expr> extents) const override {
    return extents[0] * extents[1] * ceilDiv(sizes["queries"], kTaskRows);
  }

  LogicalResult assignLayouts(tile::KernelOp op) const override {
    MLIRContext *context = op.getContext();
    Attribute panels = scratch.operandsIn(context, tile::Form::Panels);
    Attribute rows = scratch.operandsIn(context, tile::Form::Rows);
    return ForwardProgram(op).assignLayouts(
        {kTaskRows, kTileKeys, scratch.sumsAlong(context, tile::Side::Rows),
         panels, rows, rows, panels});
  }

  void lower(tile::KernelOp op, const Entry &entry) const override {
    // A head's tasks are consecutive, to find its keys in the cache, and its
    // last queries come first, as under a causal mask they take longest.
    Expr blocks = ceilDiv(entry.arguments["queries"], kTaskRows);
    Expr heads = entry.arguments["heads"], slice = entry.block / blocks;
    VectorLayout layout;
    ForwardProgram program(op);
    ForwardSteps head(program, entry.arguments, layout,
                      {slice / heads, slice % heads});
    ForwardTask(entry, block, head,
                (blocks - 1 - entry.block % blocks) * kTaskRows)
        .run();
  }

private:
  RegisterBlock block;
  Scratch scratch;
};

} // namespace

MaybeSchedule scheduleForward(Attribute work, const Target &target) {
  return std::make_unique<Forward>(AttentionWork(work), target);
}

} // namespace meshattn::kernels::cpu
