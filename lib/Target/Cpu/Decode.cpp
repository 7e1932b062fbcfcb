// A task takes some rows of a few KV heads through one split of the keys. If it
// has many, it takes them in strips, as the forward pass does. Otherwise they
// are too few to fill the lanes, so the softmax has keys across them:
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

#include "Target/Cpu/CacheTile.h"
#include "Target/Cpu/GroupStrips.h"
#include "Target/Redo.h"

using namespace mlir;

namespace meshattn::kernels::cpu {
namespace {

/// The rows that a task has room for in bands, over all of its KV heads.
constexpr int64_t kTaskRows = 64;
/// A task has fewer KV heads if the launch would have fewer tasks than this.
constexpr int64_t kLeastTasks = 32;
/// Of K and V, over all the heads that are read together.
constexpr int64_t kTileBytes = 128 << 10;
/// Enough to pay for rescaling the sums.
constexpr int64_t kLeastTileKeys = 32;

/// How a launch is cut into tasks. Each has `rows` rows, in whole bands, of
/// each of `kvHeads` heads. A lone head may have up to `mostRows`.
struct Grid {
  const Arguments &sizes;
  Expr usualRows, splits;
  int64_t mostRows;
  Expr rowTiles = ceilDiv(usualRows, mostRows);
  Expr even = max(ceilDiv(usualRows, max(rowTiles, 1)), 1);
  Expr unit =
      select(even > kTaskRows, sizes.emitter().i64(kStripRows), kBandRows);
  Expr rows = ceilDiv(even, unit) * unit;
  Expr others = sizes["batch"] * splits * rowTiles;
  Expr most = min(kTaskRows / rows, sizes["kv_heads"]);
  Expr kvHeads = max(min(others * sizes["kv_heads"] / kLeastTasks, most), 1);
  Expr headTiles = ceilDiv(sizes["kv_heads"], kvHeads);
  /// Of one batch row.
  Expr tasks = splits * rowTiles * headTiles;
};

struct Scratch : AttentionPlan {
  RegisterBlock pairs;
  RowFormat kFormat{pairs, config.stored, headSize, config.strided},
      vFormat{pairs, config.stored, valueSize, config.strided,
              config.type.isBF16()};
  /// The i64 offsets of two tiles, and those to prefetch.
  Region tables = take(1, SlotTables::floats(kMostTileKeys)),
         ahead = take(2, 2 * kMostTileKeys);
  Region zeros = take(1, std::max(kFormat.width, vFormat.width));
  /// A tile's scales of K and of V, and its rows if they are staged.
  Region scales = take(2, kMostTileKeys),
         kRows = take(kFormat.isStaged ? kMostTileKeys + 1 : 0, kFormat.width),
         vRows = take(vFormat.isStaged ? kMostTileKeys + 1 : 0, vFormat.width);
  /// A row of these is one of the task's. `acc` and `sums` are f64.
  Region q = take(kTaskRows, kFormat.width),
         acc = take(kTaskRows, 2 * vFormat.width), sums = take(kTaskRows, 2);
  /// A row of these is one of a band's.
  Region corrections = take(kBandRows, 1),
         scores = take(kBandRows, kMostTileKeys);
  Region staging{};
};

/// A core reads memory fastest from several places at once, each in the order
/// of its addresses, as that is what its own prefetcher follows. So what is
/// prefetched is cut by key into streams, which take turns a row at a
/// time. It is the next KV head's part of the tile. But where a token's heads
/// are neighbours, it is the next tile of all the task's heads, and tiles are
/// short enough that two stay in the second-level cache.
struct CacheReader : AttentionTask<Scratch> {
  /// `steps` are those of the task's first KV head.
  CacheReader(const AttentionTask &task, const ForwardSteps &steps,
              Expr endHead, Expr usualHeads)
      : AttentionTask(task), steps(steps), endHead(endHead),
        readsAcross((k.stride < steps.k.stride) & (usualHeads > 1)) {
    int64_t keyBytes =
        (headSize + valueSize) * config.stored.getIntOrFloatBitWidth() / 8;
    Expr runs = kTileBytes / (keyBytes * kRunLength) / usualHeads;
    Expr keys = max(min(runs * kRunLength, kMostTileKeys), kLeastTileKeys);
    tileKeys = select(readsAcross, keys, kMostTileKeys);
    panels.clearRow(at(zeros), zeros.stride);
  }

  /// An address less the terms of the keys, with a row for each KV head.
  Rows byHead(const Terms &terms, Type element) const {
    Scope own(steps);
    // The head is the grid's last index.
    Value head = program.held->getBlock()->getArguments().back();
    Expr stride = own.scalar(
        terms.strides[llvm::find(terms.indices, head) - terms.indices.begin()]);
    return {own.start(terms, element) + -firstHead * stride, stride};
  }

  /// Lists the rows to prefetch under the work on `kvHead`.
  void listAhead(Expr kvHead, Expr nextHead, Expr table) const {
    Expr length = tileKeys / streams, count = endHead - firstHead;
    Expr done = (kvHead - firstHead) * length;
    Exprs start = {select(readsAcross, done / count, 0),
                   select(readsAcross, firstHead + done % count, nextHead)};
    emit.loop(0, length, 1, start, [&](Expr turn, const Exprs &at) -> Exprs {
      Expr key = at[0], head = at[1];
      for (auto [tensor, stride] : llvm::enumerate(Exprs{k.stride, v.stride})) {
        Pointer from = slots.offsets(table, tensor) + key;
        for (int64_t stream = 0; stream < streams; ++stream)
          (integers(ahead, tensor) + turn * streams)
              .store(stream, from.load(length * stream) + head * stride);
      }
      Expr wraps = head + 1 == endHead;
      return {select(readsAcross & !wraps, key, key + 1),
              select(readsAcross, select(wraps, firstHead, head + 1), head)};
    });
  }

  /// K and V of one head in the tile that `table` lists. Any scales go to
  /// scratch. `nextTable` lists the tile that will be read after it.
  std::array<CacheTile, 2> open(Expr kvHead, Expr table, Expr nextTable,
                                const RunRange &keys) const {
    Expr isLast = kvHead + 1 == endHead;
    Expr nextHead = select(isLast, firstHead, kvHead + 1);
    listAhead(kvHead, nextHead, select(readsAcross | isLast, nextTable, table));
    auto tile = [&](RowFormat format, Rows stored, int tensor, TileRows next) {
      TileRows own{stored[kvHead], slots.offsets(table, tensor)};
      return CacheTile{format, own, next, keys, tileKeys, at(zeros)};
    };
    for (auto [which, read] : llvm::enumerate(program.scales)) {
      Rows stored = byHead(read, base.element);
      Pointer next = slots.offsets(select(isLast, nextTable, table), kScales);
      // A row of scales has one element.
      RowFormat format{block, base.element, 1,
                       /*isStrided=*/false};
      CacheTile own = tile(format, stored, kScales, {stored[nextHead], next});
      Pointer to = at(scales, which);
      emit.loop(keys.begin, keys.end, 1, [&](Expr key) {
        own.prefetch(key);
        to.store(key, own.row(key).load());
      });
    }
    std::array both{tile(kFormat, k, kK, {k.first, integers(ahead, +kK)}),
                    tile(vFormat, v, kV, {v.first, integers(ahead, +kV)})};
    both[0].stage(at(kRows), steps.stepOf(program.k));
    both[1].stage(at(vRows), steps.stepOf(program.v));
    return both;
  }

  const ForwardSteps &steps;
  const ForwardProgram &program = steps.program;
  SlotTables slots{integers(tables), kMostTileKeys};
  /// The task's KV heads, as i64.
  Expr firstHead = steps.point.back(), endHead;
  Rows k = byHead(program.k, config.stored),
       v = byHead(program.v, config.stored);
  /// An i1: whether to prefetch all of the heads together.
  Expr readsAcross;
  /// An i64, of whole runs. It is the same in all the tasks of a launch.
  Expr tileKeys;
  /// They divide a run. These were the fastest on Zen 5, and on Ice Lake.
  int64_t streams = block.isAmd ? 2 : 8;
};

/// The rows of a task. Either way of attending stores their sums of V, and
/// leaves the rest of their partials in scratch.
struct TaskRows {
  /// Each KV head has `rows` from `firstRow` on, or as many of those as exist.
  Expr firstHead, endHead, firstRow, rows;
  function_ref<ForwardSteps(Expr kvHead)> stepsOf;
  /// An f32 for each place, and a vector's worth to spare.
  Pointer maxima, totals;

  Expr endRow(const ForwardSteps &head) const {
    return min(firstRow + rows, head.rowCount);
  }
  Expr placeOf(const ForwardSteps &head, Expr row) const {
    return (head.point.back() - firstHead) * rows + (row - firstRow);
  }

  /// `body` takes the steps at each row, the row and its place.
  void forEach(auto body) const {
    Emitter &emit = rows.emitter();
    emit.loop(firstHead, endHead, 1, [&](Expr kvHead) {
      ForwardSteps head = stepsOf(kvHead);
      emit.loop(firstRow, endRow(head), 1, [&](Expr row) {
        body(head.at({Fragment::of(row)}), row, placeOf(head, row));
      });
    });
  }

  /// The splits were dealt tiles of `tileKeys`.
  void finish(Expr tileKeys, int64_t lanes) const {
    Emitter &emit = rows.emitter();
    forEach([&](const ForwardSteps &own, Expr row, Expr place) {
      Expr sum = totals.load(place);
      own.finish({Fragment::of(maxima.load(place)), Fragment::of(sum)});
      Pointer result = own.rowOf(own.program.stores[0], totals.element);
      int64_t size = own.program.valueSize;
      int64_t width = size < lanes ? 1 : lanes;
      // The last vector may overlap the one before.
      auto add = [&](Expr column, Expr known) {
        return known + result.load(min(column, size - width), width);
      };
      Expr probe = fold(0, size, width, emit.f32(0).broadcast(width), add);
      emit.when(!isFinite(reduceLanes(probe, std::plus<Expr>())), [&] {
        Redo(own, row, tileKeys).mend(result, 1, sum, emit.i32(-1));
      });
    });
  }
};

struct BandTask : CacheReader {
  const TaskRows &task;

  void run() const {
    Bounds queries = start();
    // Each turn lists one tile, so that it can be prefetched, and attends to
    // the one before.
    Expr step = steps.splits() * tileKeys, zero = emit.i64(0);
    auto turn = [&](Expr firstKey, const Exprs &before) -> Exprs {
      RunRange seen{before[0], before[1], before[2]};
      Expr table = before[3];
      // The tile may lie past the end.
      Expr length = max(min(steps.keys.count() - firstKey, tileKeys), 0);
      RunRange next = RunRange::find(length, [&](Expr key) {
        return classify(queries, steps.keys.bounds(firstKey + key, kRunLength));
      });
      emit.when(next.isVisible(), [&] {
        slots.list(steps, firstKey, zero, tileKeys, 1 - table);
      });
      emit.when(seen.isVisible(), [&] {
        attendTile(firstKey - step, seen, table,
                   select(next.isVisible(), 1 - table, table));
      });
      return {next.begin, next.end, next.fullRuns, 1 - table};
    };
    emit.loop(steps.point[1] * tileKeys, steps.keys.count() + step, step,
              {zero, zero, zero, zero}, turn);
    task.forEach([&](const ForwardSteps &own, Expr, Expr place) {
      task.totals.store(place, doubles(sums, place).load().to(base.element));
      panels.convertRow(own.rowOf(program.stores[0], base.element),
                        doubles(acc, place), valueSize);
    });
  }

  Pointer doubles(Region region, Expr row) const {
    return at(region, row).as(emit.getF64Type());
  }

  /// Brings the queries into scratch, and returns their bounds. Those stored
  /// for runs would count what lies past a lone query as padding.
  Bounds start() const {
    panels.clearRow(at(corrections), kBandRows);
    emit.loop(0, (endHead - firstHead) * task.rows, 1, [&](Expr place) {
      panels.clearRow(at(q, place), q.stride);
      panels.clearRow(at(acc, place), acc.stride);
      doubles(sums, place).store(0, emit.constant(emit.getF64Type(), 0));
    });
    return fold(
        firstHead, endHead, 1, noBounds(emit), [&](Expr kvHead, Bounds some) {
          ForwardSteps head = task.stepsOf(kvHead);
          return fold(task.firstRow, task.endRow(head), 1, some,
                      [&](Expr row, Bounds known) {
                        ForwardSteps own = head.at({Fragment::of(row)});
                        Expr place = task.placeOf(head, row);
                        panels.convertRow(at(q, place),
                                          own.rowOf(program.q, config.type),
                                          headSize);
                        kFormat.arrange(at(q, place));
                        task.maxima.store(place, own.initial().max.at(0));
                        Expr query = own.queryIndices().indices.at(0);
                        return known.join(steps.queries.boundsOf(query));
                      });
        });
  }

  /// For all of the task's heads, which only a mask function tells apart.
  TileClass classify(const Bounds &queries, const Bounds &tile) const {
    if (!config.has(Trait::LongMask))
      return steps.classify(queries, tile);
    auto join = [&](Expr kvHead, const Exprs &known) -> Exprs {
      TileClass own = task.stepsOf(kvHead).classify(queries, tile);
      return {known[0] | own.visible, known[1] & own.full};
    };
    Exprs all = emit.loop(firstHead, endHead, 1,
                          {emit.boolean(false), emit.boolean(true)}, join);
    return {all[0], all[1]};
  }

  void attendTile(Expr firstKey, const RunRange &seen, Expr table,
                  Expr nextTable) const {
    emit.loop(firstHead, endHead, 1, [&](Expr kvHead) {
      std::array tiles = open(kvHead, table, nextTable, seen);
      ForwardSteps head = task.stepsOf(kvHead);
      Expr end = task.endRow(head);
      emit.loop(task.firstRow, end, kBandRows, [&](Expr begin) {
        Expr band = task.placeOf(head, begin);
        for (CacheTile &tile : tiles) {
          tile.band = (begin - task.firstRow) / kBandRows;
          tile.bands = ceilDiv(end - task.firstRow, kBandRows);
        }
        tiles[kK].multiply(at(q, band), at(scores));
        emit.loop(begin, min(begin + kBandRows, end), 1, [&](Expr row) {
          ForwardSteps own = head.at({Fragment::of(row)});
          weigh(own, task.placeOf(head, row), band, firstKey, seen);
        });
        tiles[kV].mix(at(scores), [&](Expr column, const Fragment &terms) {
          for (unsigned row = 0; row < terms.rows(); ++row)
            for (unsigned vector = 0; vector < terms.columns(); ++vector)
              addTo(doubles(acc, band + row) + column + vector * block.lanes,
                    at(corrections, row).load(), terms.at(row, vector));
        });
      });
    });
  }

  /// Turns a row's products into what multiplies the rows of V.
  void weigh(const ForwardSteps &head, Expr place, Expr band, Expr firstKey,
             const RunRange &seen) const {
    Expr inBand = place - band;
    Pointer own = at(scores, inBand);
    auto atKeys = [&](Expr key) {
      return head.atKeys({Fragment::of(firstKey + key), block.lanes})
          .withScale(0, panels.load(at(scales, 0) + key, 1))
          .withScale(1, panels.load(at(scales, 1) + key, 1));
    };
    auto overKeys = [&](double initial, auto body) {
      Fragment first = panels.filled(1, 1, initial);
      return fold(seen.begin, seen.end, block.lanes, first, body).at(0);
    };

    Expr peaks = overKeys(-kInfinity, [&](Expr key, const Fragment &peak) {
      Fragment some =
          atKeys(key).score(panels.load(own + key, 1), seen.isFull(key));
      panels.store(own + key, some);
      return head.peak(some, peak);
    });
    Expr peak = reduceLanes(peaks, head.maximum());
    Pointer max = task.maxima + place;
    SoftmaxState state{Fragment::of(max.load()), Fragment::of(emit.f32(0))};
    Expr correction = head.raise(state, Fragment::of(peak)).at(0);
    max.store(0, state.max.at(0));
    at(corrections, inBand).store(0, correction);

    Expr added = overKeys(0, [&](Expr key, const Fragment &sum) {
      SoftmaxState part{state.max, sum};
      Fragment weights = head.weigh(part, panels.load(own + key, 1));
      panels.store(own + key, atKeys(key).apply(weights));
      return part.sum;
    });
    vFormat.narrow(own, seen.begin, seen.end, kMostTileKeys);
    addTo(doubles(sums, place), correction,
          reduceLanes(added, std::plus<Expr>()));
  }

  static void addTo(Pointer total, Expr correction, Expr terms) {
    total.store(0, fma(total.load(0, terms.lanes()),
                       correction.to(total.element), terms.to(total.element)));
  }
};

struct Decode final : Schedule {
  Decode(const AttentionPlan &fewRows, const AttentionPlan &manyRows)
      : bands{fewRows, manyRows.block},
        strips{{inStripsOf(kStripRows, manyRows)}},
        narrow{{inStripsOf(kRunLength, manyRows)}} {}

  /// The tasks' maxima and totals come first, and then any one plan.
  Resources resources() const override {
    Resources own = bands.resources();
    own.scratchBytes =
        std::max({own.scratchBytes, strips.resources().scratchBytes,
                  narrow.resources().scratchBytes}) +
        2 * places * sizeof(float);
    return own;
  }

  Expr blockCount(const Arguments &sizes, ArrayRef<Expr>) const override {
    return sizes["batch"] * gridOf(sizes, sizes["splits"]).tasks;
  }

  /// Those of few rows, for which K and V are widened as they are read.
  LogicalResult assignLayouts(tile::KernelOp op) const override {
    Attribute lanes = bands.alongColumns, rows = bands.inRows;
    return ForwardProgram(op).assignLayouts(
        {kTaskRows, kMostTileKeys, lanes, rows, lanes, lanes, rows});
  }

  void lower(tile::KernelOp op, const Entry &entry) const override {
    const Arguments &sizes = entry.arguments;
    ForwardProgram program(op);
    Expr zero = entry.emit.i64(0), tasks = gridOf(sizes, sizes["splits"]).tasks;
    Expr batch = entry.block / tasks;
    // A row that uses fewer splits is cut up as if the launch had no more.
    Grid grid = gridOf(
        sizes,
        ForwardSteps(program, sizes, layout, {batch, zero, zero}).splits());
    entry.emit.loop(entry.block % tasks, grid.tasks, tasks, [&](Expr task) {
      runTask(program, entry, grid, batch, task);
    });
  }

private:
  Grid gridOf(const Arguments &sizes, Expr splits) const {
    return {sizes, bands.config.usualRows(sizes), splits, strips.taskRows};
  }

  void runTask(const ForwardProgram &program, const Entry &entry,
               const Grid &grid, Expr batch, Expr rest) const {
    const Arguments &sizes = entry.arguments;
    auto digit = [&](Expr size) {
      return std::exchange(rest, rest / size) % size;
    };
    // The tasks that read the same keys are consecutive.
    Expr rowTile = digit(grid.rowTiles);
    Expr first = digit(grid.headTiles) * grid.kvHeads;

    Expr end = min(first + grid.kvHeads, sizes["kv_heads"]);
    auto stepsOf = [&](Expr kvHead) {
      return ForwardSteps(program, sizes, layout,
                          {batch, /*split=*/rest, kvHead});
    };
    Expr rows = fold(first, end, 1, entry.emit.i64(0), [&](Expr h, Expr most) {
      return max(most, stepsOf(h).rowCount);
    });
    Emitter &emit = entry.emit;
    Pointer scratch = entry.scratch + 2 * places;
    emit.loop(rowTile * grid.rows, rows, grid.rowTiles * grid.rows,
              [&](Expr firstRow) {
                // The choice is the same in each split, as they must agree on
                // the tiles.
                Expr count = min(rows - firstRow, grid.rows);
                TaskRows task{first,
                              end,
                              firstRow,
                              ceilDiv(count, kBandRows) * kBandRows,
                              stepsOf,
                              entry.scratch,
                              entry.scratch + places};
                Exprs tileKeys = emit.choose(
                    count > mostInBands(),
                    [&] { return Exprs{runStrips(task, scratch)}; },
                    [&] {
                      ForwardSteps steps = stepsOf(first);
                      CacheReader reader({bands, scratch}, steps, end,
                                         grid.kvHeads);
                      BandTask{reader, task}.run();
                      return Exprs{reader.tileKeys};
                    });
                task.finish(tileKeys[0], bands.block.lanes);
              });
  }

  /// With more rows, a strip's idle lanes cost less than a further band.
  int64_t mostInBands() const {
    return strips.block.isPaired() && !bands.vFormat.isPaired ? 8 : 12;
  }

  /// Returns the length of their tiles.
  Expr runStrips(const TaskRows &task, Pointer scratch) const {
    Emitter &emit = task.rows.emitter();
    emit.loop(task.firstHead, task.endHead, 1, [&](Expr kvHead) {
      ForwardSteps head = task.stepsOf(kvHead);
      Expr count = task.endRow(head) - task.firstRow;
      Expr place = task.placeOf(head, task.firstRow);
      auto run = [&](const GroupScratch &plan) {
        GroupStrips(plan, scratch, head, task.firstRow, count)
            .run(task.maxima + place, task.totals + place);
      };
      emit.when(count > 0, [&] {
        if (narrow.block.rows() == strips.block.rows())
          return run(strips);
        emit.when(
            count > narrow.block.rows(), [&] { run(strips); },
            [&] { run(narrow); });
      });
    });
    return emit.i64(strips.tileKeys);
  }

  Scratch bands;
  /// These have the same tiles.
  GroupScratch strips, narrow;
  int64_t places = strips.taskRows + kRunLength;
  VectorLayout layout;
};

} // namespace

std::unique_ptr<Schedule> scheduleDecode(const AttentionPlan &fewRows,
                                         const AttentionPlan &manyRows) {
  return std::make_unique<Decode>(fewRows, manyRows);
}

} // namespace meshattn::kernels::cpu
