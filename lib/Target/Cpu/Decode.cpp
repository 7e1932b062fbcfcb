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

#include "Target/Cpu/Decode.h"

#include "Kernels/Parallel.h"
#include "Target/Cpu/CacheReader.h"
#include "Target/Cpu/Counts.h"
#include "Target/Cpu/Entry.h"
#include "Target/Cpu/RunRange.h"
#include "Target/Redo.h"

using namespace mlir;

namespace meshattn::kernels::cpu {
namespace {

/// The rows that a task has room for, over all of its KV heads.
constexpr int64_t kTaskRows = 64;
/// A task has fewer KV heads if the launch would have fewer tasks than this.
constexpr int64_t kLeastTasks = 32;

/// How a launch is cut into tasks. The compiler and the kernel both evaluate
/// it, from sizes alone.
template <typename Integer>
struct Grid {
  Grid(const auto &size, Integer usualRows) {
    auto piecesOf = [](Integer all, Integer each) {
      return (all + each - 1) / each;
    };
    rows =
        greatest(least(usualRows + (kBandRows - 1), kTaskRows) / kBandRows, 1) *
        kBandRows;
    rowTiles = piecesOf(usualRows, rows);
    Integer others = size("batch") * size("splits") * rowTiles;
    Integer most = least(kTaskRows / rows, size("kv_heads"));
    kvHeads = greatest(least(others * size("kv_heads") / kLeastTasks, most), 1);
    headTiles = piecesOf(size("kv_heads"), kvHeads);
    tasks = others * headTiles;
  }

  /// A task has `rows` rows, in whole bands, of each of `kvHeads` heads.
  Integer rows, kvHeads;
  Integer rowTiles, headTiles, tasks;
};

struct Scratch : ReaderScratch {
  Scratch(const DecodeConfig &config, const RegisterBlock &block)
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
  const ForwardHead &head;
  Expr query, place;

  Coordinates coordinates() const { return {Fragment::of(query)}; }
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
  DecodeTask(Emitter &emit, const Entry &entry, const DecodeConfig &config,
             const Target &target, const Work &work)
      : emit(emit), config(config), work(work),
        arguments(argumentsOfSplit(config, entry.arguments, work.split)),
        block(target), scratch(config, block), base{entry.scratch},
        panels(block, base, 0),
        reader(config, arguments, scratch, base, work.batch, work.kvHeads) {}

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
    emit.loop(work.split * reader.tileKeys, reader.keys.count() + step, step,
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
  Expr endRow(const GroupRows &group) const {
    return min(work.firstRow + work.rows, group.count());
  }

  using RowFolder = function_ref<Exprs(const Row &, const Exprs &)>;
  Exprs forEachRow(Expr kvHead, Expr first, Expr end, ArrayRef<Expr> initial,
                   RowFolder body) const {
    GroupRows group(arguments, kvHead);
    return emit.loop(first, end, 1, initial, [&](Expr row, const Exprs &known) {
      ForwardHead head(config, arguments, layout, work.batch, group.head(row));
      return body({head, group.query(row), placeOf(kvHead, row)}, known);
    });
  }
  Exprs forEachRow(ArrayRef<Expr> initial, RowFolder body) const {
    return emit.loop(work.kvHeads.first, work.kvHeads.end, 1, initial,
                     [&](Expr kvHead, const Exprs &known) {
                       return forEachRow(kvHead, work.firstRow,
                                         endRow({arguments, kvHead}), known,
                                         body);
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
      panels.convertRow(at(scratch.q, row.place), row.head.q[row.query],
                        config.headSize);
      scratch.kFormat.arrange(at(scratch.q, row.place));
      at(scratch.max, row.place)
          .store(0, row.head.start(row.coordinates()).max.at(0));
      Tags tags = row.head.queries.tags(row.coordinates());
      Expr position = tags.position.at(0), segment = tags.segment.at(0);
      return Bounds::of(known)
          .join({position, position, segment, segment})
          .values();
    };
    return Bounds::of(forEachRow({high, low, high, low}, startRow));
  }

  void finish(const Row &row) const {
    Expr sum = doubles(scratch.sum, row.place).load().to(base.element);
    row.head.finish(
        {Fragment::of(at(scratch.max, row.place).load()), Fragment::of(sum)},
        row.coordinates());
    Pointer result = row.head.result[row.query];
    panels.convertRow(result, doubles(scratch.acc, row.place),
                      config.valueSize);
    Expr size = emit.i64(config.valueSize);
    Expr probe =
        Span(size, size).sum(size, base.element, [&](Expr column, Expr known) {
          return known + result.load(column, known.lanes());
        });
    emit.when(!isFinite(probe), [&] {
      Redo(config, row.head, row.query, work.split, reader.tileKeys)
          .mend(result, 1, sum, emit.i32(-1));
    });
  }

  /// For all of the task's heads, which only a mask function tells apart.
  TileClass classify(const Bounds &queries, const Bounds &tile) const {
    auto forHead = [&](Expr head) {
      return config.visibility.classify({arguments, layout, work.batch, head},
                                        queries, tile);
    };
    Expr first = GroupRows(arguments, work.kvHeads.first).firstHead;
    if (!config.visibility.function)
      return forHead(first);
    GroupRows last(arguments, work.kvHeads.end - 1);
    Exprs all =
        emit.loop(first, last.firstHead + last.headCount, 1,
                  {emit.boolean(false), emit.boolean(true)},
                  [&](Expr head, const Exprs &known) -> Exprs {
                    TileClass own = forHead(head);
                    return {known[0] | own.visible, known[1] & own.full};
                  });
    return {all[0], all[1]};
  }

  /// The tile may lie past the end.
  RunRange find(const Bounds &queries, Expr firstKey) const {
    Expr length = max(min(reader.keys.count() - firstKey, reader.tileKeys), 0);
    return RunRange::find(length, [&](Expr key) {
      return classify(queries, reader.keys.bounds(firstKey + key, kRunLength));
    });
  }

  void attendTile(Expr firstKey, const RunRange &seen, Expr table,
                  Expr nextTable) const {
    emit.loop(work.kvHeads.first, work.kvHeads.end, 1, [&](Expr kvHead) {
      std::pair tiles =
          reader.open(kvHead, table, nextTable, seen.begin, seen.end);
      const CacheTile &k = tiles.first, &v = tiles.second;
      Expr end = endRow({arguments, kvHead});
      emit.loop(work.firstRow, end, kBandRows, [&](Expr first) {
        Expr band = placeOf(kvHead, first);
        k.multiply(at(scratch.q, band), at(scratch.scores));
        forEachRow(kvHead, first, min(first + kBandRows, end), {},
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
    const ForwardHead &head = row.head;
    Pointer scores = at(scratch.scores, inBand);
    auto columns = [&](Expr key) {
      return Coordinates{Fragment::of(firstKey + key), block.lanes};
    };
    auto scaled = [&](const Fragment &values, Region scales, Expr key) {
      return config.quantized ? values * panels.load(at(scales) + key, 1)
                              : values;
    };
    auto overKeys = [&](double initial,
                        function_ref<Fragment(Expr, Fragment)> body) {
      return emit.loop(seen.begin, seen.end, block.lanes,
                       panels.filled(1, 1, initial).values(),
                       [&](Expr key, const Exprs &known) {
                         return body(key, Fragment::of(known[0])).values();
                       })[0];
    };

    Expr peaks = overKeys(kMinusInfinity, [&](Expr key, const Fragment &peak) {
      Fragment own =
          head.score(scaled(panels.load(scores + key, 1), scratch.kScales, key),
                     row.coordinates(), columns(key), seen.isFull(key));
      panels.store(scores + key, own);
      return head.softmax.peak(own, peak);
    });
    Expr peak = reduceLanes(
        peaks, [&](Expr a, Expr b) { return layout.maximum(a, b); });
    Pointer max = at(scratch.max, row.place);
    SoftmaxState state{Fragment::of(max.load()), Fragment::of(emit.f32(0))};
    Expr correction = head.softmax.raise(state, Fragment::of(peak)).at(0);
    max.store(0, state.max.at(0));
    at(scratch.correction, inBand).store(0, correction);

    Expr sums = overKeys(0, [&](Expr key, const Fragment &sum) {
      SoftmaxState part{state.max, sum};
      Fragment weights =
          head.drop(head.softmax.weigh(part, panels.load(scores + key, 1)),
                    [&] { return head.tags(row.coordinates(), columns(key)); });
      panels.store(scores + key, scaled(weights, scratch.vScales, key));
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
  const DecodeConfig &config;
  Work work;
  Arguments arguments;
  VectorLayout layout;
  RegisterBlock block;
  Scratch scratch;
  Pointer base;
  Panels panels;
  CacheReader reader;
};

} // namespace

Resources decodeResources(const DecodeConfig &config, const Target &target) {
  return Scratch(config, RegisterBlock(target)).resources();
}

int64_t decodeBlockCount(IntegerLookup integer) {
  return Grid<int64_t>(integer, GroupRows::usualCount(integer)).tasks;
}

OwningOpRef<ModuleOp> generateDecode(MLIRContext *context, const Kernel &kernel,
                                     const DecodeConfig &config,
                                     const Target &target) {
  return buildKernel(context, kernel, [&](Emitter &emit, const Entry &entry) {
    const Arguments &arguments = entry.arguments;
    Grid<Expr> grid([&](StringRef name) { return arguments[name]; },
                    GroupRows::usualCount(arguments));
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
          return Exprs{max(most[0], GroupRows(arguments, kvHead).count())};
        })[0];
    emit.loop(
        rowTile * grid.rows, mostRows, grid.rowTiles * grid.rows,
        [&](Expr firstRow) {
          Work work{
              rest, split, {first, end, grid.kvHeads}, firstRow, grid.rows};
          DecodeTask(emit, entry, config, target, work).run();
        });
  });
}

} // namespace meshattn::kernels::cpu
