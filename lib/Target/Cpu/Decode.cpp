// A task takes some rows of a few KV heads through one split of the keys. There
// are too few rows to fill the lanes, so the softmax has keys across them:
//
//   for each tile of the split that the task sees
//     for each KV head
//       for each band of four rows
//         scores[row][key] = q[row] . k[key]
//         scores[row][key] = exp(scores[row][key] - max[row])
//         acc[row]         = acc[row] * correction[row]
//                            + sum over keys of scores[row][key] * v[key]
//
// The heads of a token are often neighbours in memory, and a task that reads
// several of them leaves it in long runs. A tile's sums are f32 and the running
// sums f64, so that a long split does not drift.

#include "Target/Cpu/CacheReader.h"
#include "Target/Cpu/Cpu.h"
#include "Target/Cpu/RunRange.h"
#include "Target/Redo.h"

using namespace mlir;

namespace meshattn::kernels::cpu {
namespace {

/// The rows that a task has room for, over all of its KV heads.
constexpr int64_t kTaskRows = 64;
/// A task has fewer KV heads if the launch would have fewer tasks than this.
constexpr int64_t kLeastTasks = 32;

/// How a launch is cut into tasks.
struct Grid {
  Grid(const Arguments &sizes, Expr usualRows) {
    rows = max(min(usualRows + (kBandRows - 1), kTaskRows) / kBandRows, 1) *
           kBandRows;
    rowTiles = ceilDiv(usualRows, rows);
    Expr others = sizes["batch"] * sizes["splits"] * rowTiles;
    Expr most = min(kTaskRows / rows, sizes["kv_heads"]);
    kvHeads = max(min(others * sizes["kv_heads"] / kLeastTasks, most), 1);
    headTiles = ceilDiv(sizes["kv_heads"], kvHeads);
    tasks = others * headTiles;
  }

  /// A task has `rows` rows, in whole bands, of each of `kvHeads` heads.
  Expr rows, kvHeads;
  Expr rowTiles, headTiles, tasks;
};

struct Scratch : ReaderScratch {
  Scratch(const AttentionWork &config, const RegisterBlock &block)
      : ReaderScratch(config, block), q(take(kTaskRows, kFormat.width)),
        acc(take(kTaskRows, 2 * vFormat.width)), sum(take(kTaskRows, 2)),
        max(take(kTaskRows, 1)), correction(take(kBandRows, 1)),
        scores(take(kBandRows, kMostTileKeys)) {}

  /// A row of these is one of the task's. `acc` and `sum` are f64.
  Region q, acc, sum, max;
  /// A row of these is one of a band's.
  Region correction, scores;
};

/// One of the task's rows, and its place among them.
struct Row {
  ForwardSteps steps;
  Expr index, place;
};

/// Which rows a task has. Each of its KV heads has `rows` from `firstRow` on,
/// or as many of those as exist.
struct Work {
  Expr batch, split;
  HeadRange kvHeads;
  Expr firstRow, rows;
};

class DecodeTask {
public:
  DecodeTask(const Entry &entry, const ForwardProgram &config,
             const RegisterBlock &block, const Work &work)
      : emit(entry.emit), config(config), work(work),
        arguments(entry.arguments), block(block), scratch(config, block),
        base(entry.scratch), panels(block, base, 0),
        first(stepsOf(work.kvHeads.first)),
        reader(first, scratch, base, work.kvHeads) {}

  void run() const {
    Bounds queries = start();
    // Each turn lists one tile, so that it can be prefetched, and attends to
    // the one before.
    Expr step = arguments["splits"] * reader.tileKeys;
    Expr zero = emit.i64(0);
    auto turn = [&](Expr firstKey, const Exprs &before) -> Exprs {
      RunRange seen{before[0], before[1], before[2]};
      Expr table = before[3];
      RunRange next = find(queries, firstKey);
      emit.when(next.isVisible(), [&] { reader.list(firstKey, 1 - table); });
      emit.when(seen.isVisible(), [&] {
        attendTile(firstKey - step, seen, table,
                   select(next.isVisible(), 1 - table, table));
      });
      return {next.begin, next.end, next.fullRuns, 1 - table};
    };
    emit.loop(work.split * reader.tileKeys, first.keys.count() + step, step,
              {zero, zero, zero, zero}, turn);
    forEachRow({}, [&](const Row &row, const Exprs &) {
      finish(row);
      return Exprs();
    });
  }

private:
  Pointer at(Region region, Operand row = 0) const {
    return region.at(base, row);
  }
  Pointer doubles(Region region, Expr row) const {
    return at(region, row).as(emit.getF64Type());
  }
  Expr placeOf(Expr kvHead, Expr row) const {
    return (kvHead - work.kvHeads.first) * work.rows + (row - work.firstRow);
  }
  ForwardSteps stepsOf(Expr kvHead) const {
    return {config, arguments, layout, {work.batch, work.split, kvHead}};
  }
  Expr endRow(const ForwardSteps &head) const {
    return min(work.firstRow + work.rows, head.rowCount);
  }

  using RowFolder = function_ref<Exprs(const Row &, const Exprs &)>;

  Exprs forEachRow(const ForwardSteps &head, Expr begin, Expr end,
                   ArrayRef<Expr> initial, RowFolder body) const {
    return emit.loop(begin, end, 1, initial, [&](Expr row, const Exprs &known) {
      return body(
          {head.at({Fragment::of(row)}), row, placeOf(head.point.back(), row)},
          known);
    });
  }

  Exprs forEachRow(ArrayRef<Expr> initial, RowFolder body) const {
    return emit.loop(work.kvHeads.first, work.kvHeads.end, 1, initial,
                     [&](Expr kvHead, const Exprs &known) {
                       ForwardSteps head = stepsOf(kvHead);
                       return forEachRow(head, work.firstRow, endRow(head),
                                         known, body);
                     });
  }

  /// Brings the queries into scratch, and returns their bounds. Those stored
  /// for runs would count what lies past a lone query as padding.
  Bounds start() const {
    panels.clearRow(at(scratch.correction), kBandRows);
    Expr places = (work.kvHeads.end - work.kvHeads.first) * work.rows;
    emit.loop(0, places, 1, [&](Expr place) {
      panels.clearRow(at(scratch.q, place), scratch.q.stride);
      panels.clearRow(at(scratch.acc, place), scratch.acc.stride);
      doubles(scratch.sum, place).store(0, emit.constant(emit.getF64Type(), 0));
    });
    using Limits = std::numeric_limits<int32_t>;
    Expr low = emit.i32(Limits::min()), high = emit.i32(Limits::max());
    auto startRow = [&](const Row &row, const Exprs &known) {
      panels.convertRow(at(scratch.q, row.place),
                        row.steps.rowOf(config.q, config.type),
                        config.headSize);
      scratch.kFormat.arrange(at(scratch.q, row.place));
      at(scratch.max, row.place).store(0, row.steps.initial().max.at(0));
      Expr query = row.steps.queryIndices().indices.at(0);
      return Bounds::of(known).join(first.queries.boundsOf(query)).values();
    };
    return Bounds::of(forEachRow({high, low, high, low}, startRow));
  }

  void finish(const Row &row) const {
    Expr sum = doubles(scratch.sum, row.place).load().to(base.element);
    row.steps.finish(
        {Fragment::of(at(scratch.max, row.place).load()), Fragment::of(sum)});
    Pointer result = row.steps.rowOf(config.stores[0], base.element);
    panels.convertRow(result, doubles(scratch.acc, row.place),
                      config.valueSize);
    // Past the row's end, the sums are zeros.
    Expr probe = emit.loop(
        0, config.valueSize, block.lanes, emit.f32(0).broadcast(block.lanes),
        [&](Expr column, const Exprs &known) -> Exprs {
          Pointer sums = doubles(scratch.acc, row.place);
          return {known[0] + sums.load(column, block.lanes).to(base.element)};
        })[0];
    emit.when(!isFinite(reduceLanes(probe, std::plus<Expr>())), [&] {
      Redo(row.steps, row.index, reader.tileKeys)
          .mend(result, 1, sum, emit.i32(-1));
    });
  }

  /// For all of the task's heads, which only a mask function tells apart.
  TileClass classify(const Bounds &queries, const Bounds &tile) const {
    if (!config.has(Trait::LongMask))
      return first.classify(queries, tile);
    Exprs all =
        emit.loop(work.kvHeads.first, work.kvHeads.end, 1,
                  {emit.boolean(false), emit.boolean(true)},
                  [&](Expr kvHead, const Exprs &known) -> Exprs {
                    TileClass own = stepsOf(kvHead).classify(queries, tile);
                    return {known[0] | own.visible, known[1] & own.full};
                  });
    return {all[0], all[1]};
  }

  /// The tile may lie past the end.
  RunRange find(const Bounds &queries, Expr firstKey) const {
    Expr length = max(min(first.keys.count() - firstKey, reader.tileKeys), 0);
    return RunRange::find(length, [&](Expr key) {
      return classify(queries, first.keys.bounds(firstKey + key, kRunLength));
    });
  }

  void attendTile(Expr firstKey, const RunRange &seen, Expr table,
                  Expr nextTable) const {
    emit.loop(work.kvHeads.first, work.kvHeads.end, 1, [&](Expr kvHead) {
      std::pair tiles =
          reader.open(kvHead, table, nextTable, seen.begin, seen.end);
      const CacheTile &k = tiles.first, &v = tiles.second;
      ForwardSteps head = stepsOf(kvHead);
      Expr end = endRow(head);
      emit.loop(work.firstRow, end, kBandRows, [&](Expr begin) {
        Expr band = placeOf(kvHead, begin);
        k.multiply(at(scratch.q, band), at(scratch.scores));
        forEachRow(head, begin, min(begin + kBandRows, end), {},
                   [&](const Row &row, const Exprs &) {
                     weigh(row, row.place - band, firstKey, seen);
                     return Exprs();
                   });
        v.mix(at(scratch.scores), [&](Expr column, const Fragment &sums) {
          accumulate(band, column, sums);
        });
      });
    });
  }

  /// Turns a row's products into what multiplies the rows of V.
  void weigh(const Row &row, Expr inBand, Expr firstKey,
             const RunRange &seen) const {
    const ForwardSteps &head = row.steps;
    Pointer scores = at(scratch.scores, inBand);
    auto atKeys = [&](Expr key) {
      return head.atKeys({Fragment::of(firstKey + key), block.lanes})
          .withScale(0, panels.load(at(scratch.kScales) + key, 1))
          .withScale(1, panels.load(at(scratch.vScales) + key, 1));
    };
    auto overKeys = [&](double initial,
                        function_ref<Fragment(Expr, Fragment)> body) {
      return emit.loop(seen.begin, seen.end, block.lanes,
                       panels.filled(1, 1, initial).values(),
                       [&](Expr key, const Exprs &known) {
                         return body(key, Fragment::of(known[0])).values();
                       })[0];
    };

    Expr peaks = overKeys(-kInfinity, [&](Expr key, const Fragment &peak) {
      Fragment own =
          atKeys(key).score(panels.load(scores + key, 1), seen.isFull(key));
      panels.store(scores + key, own);
      return head.peak(own, peak);
    });
    Expr peak = reduceLanes(
        peaks, [&](Expr a, Expr b) { return layout.maximum(a, b); });
    Pointer max = at(scratch.max, row.place);
    SoftmaxState state{Fragment::of(max.load()), Fragment::of(emit.f32(0))};
    Expr correction = head.raise(state, Fragment::of(peak)).at(0);
    max.store(0, state.max.at(0));
    at(scratch.correction, inBand).store(0, correction);

    Expr sums = overKeys(0, [&](Expr key, const Fragment &sum) {
      SoftmaxState part{state.max, sum};
      Fragment weights = head.weigh(part, panels.load(scores + key, 1));
      panels.store(scores + key, atKeys(key).apply(weights));
      return part.sum;
    });
    addTo(doubles(scratch.sum, row.place), correction,
          reduceLanes(sums, [](Expr a, Expr b) { return a + b; }));
  }

  static void addTo(Pointer total, Expr correction, Expr terms) {
    total.store(0, fma(total.load(0, terms.lanes()),
                       correction.to(total.element), terms.to(total.element)));
  }

  void accumulate(Expr band, Expr column, const Fragment &sums) const {
    for (unsigned row = 0; row < sums.rows(); ++row)
      for (unsigned vector = 0; vector < sums.columns(); ++vector)
        addTo(doubles(scratch.acc, band + row) + column + vector * block.lanes,
              at(scratch.correction, row).load(), sums.at(row, vector));
  }

  Emitter &emit;
  const ForwardProgram &config;
  Work work;
  const Arguments &arguments;
  VectorLayout layout;
  RegisterBlock block;
  Scratch scratch;
  Pointer base;
  Panels panels;
  /// The steps of the first KV head.
  ForwardSteps first;
  CacheReader reader;
};

class Decode final : public Schedule {
public:
  Decode(const AttentionWork &work, const Target &target)
      : work(work), block(target), scratch(work, block) {}

  Resources resources() const override { return scratch.resources(); }

  Expr blockCount(const Arguments &sizes, ArrayRef<Expr>) const override {
    return Grid(sizes, work.usualRows(sizes)).tasks;
  }

  /// K and V are widened as they are read, where they lie.
  LogicalResult assignLayouts(tile::KernelOp op) const override {
    Attribute lanes = scratch.sumsAlong(op.getContext(), tile::Side::Columns);
    Attribute rows = scratch.operandsIn(op.getContext(), tile::Form::Rows);
    return ForwardProgram(op).assignLayouts(
        {kTaskRows, kMostTileKeys, lanes, rows, lanes, lanes, rows});
  }

  void lower(tile::KernelOp op, const Entry &entry) const override {
    Emitter &emit = entry.emit;
    const Arguments &arguments = entry.arguments;
    ForwardProgram program(op);
    Grid grid(arguments, work.usualRows(arguments));
    Expr rest = entry.block;
    auto digit = [&](Expr size) {
      return std::exchange(rest, rest / size) % size;
    };
    // The tasks that read the same keys are consecutive.
    Expr rowTile = digit(grid.rowTiles);
    Expr first = digit(grid.headTiles) * grid.kvHeads;
    Expr split = digit(arguments["splits"]);
    Expr end = min(first + grid.kvHeads, arguments["kv_heads"]);
    Expr mostRows = emit.loop(
        first, end, 1, emit.i64(0), [&](Expr kvHead, const Exprs &most) {
          VectorLayout layout;
          ForwardSteps head(program, arguments, layout, {rest, split, kvHead});
          return Exprs{max(most[0], head.rowCount)};
        })[0];
    emit.loop(
        rowTile * grid.rows, mostRows, grid.rowTiles * grid.rows,
        [&](Expr firstRow) {
          DecodeTask(
              entry, program, block,
              {rest, split, {first, end, grid.kvHeads}, firstRow, grid.rows})
              .run();
        });
  }

private:
  AttentionWork work;
  RegisterBlock block;
  Scratch scratch;
};

} // namespace

MaybeSchedule scheduleDecode(Attribute work, const Target &target) {
  return std::make_unique<Decode>(AttentionWork(work), target);
}

} // namespace meshattn::kernels::cpu
