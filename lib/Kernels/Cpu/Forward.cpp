// A task takes a block of one head's queries through all the keys. Queries lie
// across the vector lanes, so both products broadcast their right operand and
// the softmax never moves a value between lanes:
//
//   for each tile of keys that the task sees      copied to scratch as f32
//     for each strip of queries that sees it      one register block tall
//       scores[key][row]  = sum over d of q[d][row] * k[key][d]
//       scores[key][row]  = exp(scores[key][row] - max[row])
//       acc[d][row]       = acc[d][row] * correction[row]
//                           + sum over keys of scores[key][row] * v[key][d]
//
// Tasks share nothing, so results do not depend on the number of threads.

#include "Kernels/Cpu/Forward.h"

#include "Kernels/Cpu/Backend.h"
#include "Kernels/Cpu/Vectors.h"

using namespace mlir;

namespace meshattn::kernels::cpu {
namespace {

/// Enough rows to pay for copying each tile of K and V.
constexpr int64_t kTaskRows = 256;
/// Whole runs of bounds, and whole register blocks.
constexpr int64_t kTileKeys = 96;
constexpr int64_t kColumns = RegisterBlock::kColumns;
constexpr int64_t kLineFloats = 16;
/// Steps of a product, and keys of the softmax, in one turn of its loop.
constexpr int64_t kUnroll = 4;
static_assert(kTileKeys % kRunLength == 0 && kTileKeys % kColumns == 0 &&
              kRunLength % kUnroll == 0);

/// A matrix in scratch, whose place and row stride count floats.
struct Region {
  int64_t offset, stride;
};

struct Scratch {
  Scratch(const ForwardConfig &config, const RegisterBlock &block) {
    auto take = [&](int64_t rows, int64_t stride) {
      Region region{floats, stride};
      floats += llvm::alignToPowerOf2(rows * stride, kLineFloats);
      return region;
    };
    // An odd number of cache lines spreads a column over all the cache's sets.
    auto spread = [](int64_t size) {
      return (llvm::divideCeilSigned(size, kLineFloats) | 1) * kLineFloats;
    };
    auto panel = [&](int64_t size) {
      return llvm::divideCeilSigned(size, block.lanes) * block.lanes *
             block.rows();
    };
    int64_t strips = kTaskRows / block.rows();
    q = take(strips, panel(config.headSize));
    acc = take(strips, panel(config.valueSize));
    max = take(strips, block.rows());
    sum = take(strips, block.rows());
    k = take(kTileKeys, spread(config.headSize));
    v = take(kTileKeys, spread(config.valueSize));
    scores = take(kTileKeys, block.rows());
    staging = take(block.lanes, std::max(k.stride, v.stride));
  }

  int64_t floats = 0;
  /// A row of these is a strip's panel: `[element][query]`.
  Region q, acc, max, sum;
  /// A row of these is a key.
  Region k, v, scores;
  /// One vector's queries, on their way into or out of a panel.
  Region staging;
};

/// Which keys of a tile some queries need.
struct KeyRange {
  /// Whole runs, counted from the tile's first key. Empty if `end` is 0.
  Expr begin, end;
  /// Bit r is set if run r needs no mask.
  Expr fullRuns;

  /// `begin`, rounded down to a register block.
  Expr firstBlock() const { return begin - begin % kColumns; }
};

class ForwardTask {
public:
  ForwardTask(Emitter &emit, const Entry &entry, const ForwardConfig &config,
              const Target &target, const ForwardHead &head, Expr firstRow)
      : emit(emit), config(config), head(head), block(target),
        scratch(config, block), f32(emit.getF32Type()),
        base{entry.scratch, f32}, firstRow(firstRow),
        rowCount(min(head.queries.count() - firstRow, kTaskRows)) {}

  void run() const {
    Expr stripRows = ceilDiv(rowCount, block.rows()) * block.rows();
    emit.loop(0, stripRows, block.lanes, [&](Expr row) { start(row); });
    Bounds bounds = head.queries.bounds(firstRow, kTaskRows);
    emit.loop(0, head.keys.count(), kTileKeys, [&](Expr firstKey) {
      whenVisible(bounds, firstKey, [&](const KeyRange &needed) {
        copyTile(firstKey, needed);
        emit.loop(0, rowCount, block.rows(), [&](Expr row) {
          whenVisible(
              head.queries.bounds(firstRow + row, block.rows()), firstKey,
              [&](const KeyRange &keys) { attend(row, firstKey, keys); });
        });
      });
    });
    emit.loop(0, rowCount, block.lanes, [&](Expr row) { finish(row); });
  }

private:
  Pointer at(Region region, Expr row) const {
    return base + region.offset + row * region.stride;
  }

  /// Where the task's query `row` is in a region of panels.
  Pointer panel(Region region, Expr row) const {
    return at(region, row / block.rows()) + row % block.rows();
  }

  Expr zeros() const { return emit.f32(0).broadcast(block.lanes); }

  Expr loadVector(Pointer from, Operand offset) const {
    return from.load(offset, block.lanes, block.lanes * sizeof(float));
  }

  /// Columns of a panel, or of the scores.
  Tile loadTile(Pointer from, unsigned vectors, unsigned columns = 1) const {
    return {vectors, columns, [&](unsigned row, unsigned column) {
              return loadVector(from,
                                column * block.rows() + row * block.lanes);
            }};
  }

  void storeTile(Pointer to, const Tile &tile) const {
    for (unsigned column = 0; column < tile.columns(); ++column)
      for (unsigned row = 0; row < tile.rows(); ++row)
        to.store(column * block.rows() + row * block.lanes,
                 tile.at(row, column), block.lanes * sizeof(float));
  }

  SoftmaxState loadState(Expr row, unsigned vectors) const {
    return {loadTile(panel(scratch.max, row), vectors),
            loadTile(panel(scratch.sum, row), vectors)};
  }

  void storeState(Expr row, const SoftmaxState &state) const {
    storeTile(panel(scratch.max, row), state.max);
    storeTile(panel(scratch.sum, row), state.sum);
  }

  Coordinates rowsFrom(Expr row, unsigned vectors) const {
    return {Tile(vectors, 1,
                 [&](unsigned vector, unsigned) {
                   return firstRow + row + vector * block.lanes;
                 }),
            block.lanes};
  }

  /// Covers `size` items in pieces of `width`, and then one of what is left.
  void inPieces(int64_t size, int64_t width,
                function_ref<void(Expr, int64_t)> body) const {
    int64_t whole = size - size % width;
    if (whole > 0)
      emit.loop(0, whole, width, [&](Expr first) { body(first, width); });
    if (whole < size)
      body(emit.i64(whole), size - whole);
  }

  void convertRow(Pointer to, Pointer from, int64_t size) const {
    inPieces(size, 2 * block.lanes, [&](Expr first, int64_t width) {
      to.store(first, from.load(first, width).to(to.element));
    });
  }

  /// Zeros `size` floats of scratch, rounded up to whole vectors.
  void clear(Pointer to, int64_t size) const {
    emit.loop(0, size, block.lanes,
              [&](Expr first) { to.store(first, zeros()); });
  }

  /// Calls `body(in staging, in the panel)` for each square of elements.
  void forEachSquare(Pointer panelRows, int64_t size,
                     function_ref<void(Pointer, Pointer)> body) const {
    emit.loop(0, size, block.lanes, [&](Expr first) {
      body(base + scratch.staging.offset + first,
           panelRows + first * block.rows());
    });
  }

  /// Fills one vector of a panel from the task's `row` on.
  void readPanel(Region region, Expr row, const Rows &from,
                 int64_t size) const {
    emit.loop(0, block.lanes, 1, [&](Expr lane) {
      Pointer staged = at(scratch.staging, lane);
      Expr token = firstRow + row + lane;
      emit.when(
          head.queries.isReal(token),
          [&] { convertRow(staged, from[token], size); },
          [&] { clear(staged, size); });
    });
    forEachSquare(panel(region, row), size, [&](Pointer staged, Pointer to) {
      Exprs rows;
      for (int64_t lane = 0; lane < block.lanes; ++lane)
        rows.push_back(loadVector(staged, lane * scratch.staging.stride));
      Exprs columns = transpose(rows);
      storeTile(to, Tile(1, block.lanes, [&](unsigned, unsigned column) {
                  return columns[column];
                }));
    });
  }

  void start(Expr row) const {
    readPanel(scratch.q, row, head.q, config.headSize);
    storeState(row, head.start(rowsFrom(row, 1)));
    if (config.accumulates) {
      readPanel(scratch.acc, row, head.acc, config.valueSize);
      return;
    }
    Pointer acc = panel(scratch.acc, row);
    emit.loop(0, scratch.acc.stride, block.rows(),
              [&](Expr offset) { acc.store(offset, zeros()); });
  }

  void finish(Expr row) const {
    SoftmaxState total = head.finish(loadState(row, 1), rowsFrom(row, 1));
    forEachSquare(panel(scratch.acc, row), config.valueSize,
                  [&](Pointer staged, Pointer acc) {
                    Tile columns =
                        head.output(total, loadTile(acc, 1, block.lanes));
                    for (auto [lane, values] :
                         llvm::enumerate(transpose(columns.values())))
                      staged.store(lane * scratch.staging.stride, values);
                  });
    emit.loop(0, min(rowCount - row, block.lanes), 1, [&](Expr lane) {
      convertRow(head.result[firstRow + row + lane], at(scratch.staging, lane),
                 config.valueSize);
    });
  }

  void whenVisible(const Bounds &queries, Expr firstKey,
                   function_ref<void(const KeyRange &)> body) const {
    Exprs found =
        emit.loop(0, kTileKeys / kRunLength, 1,
                  {emit.i64(kTileKeys), emit.i64(0), emit.i64(0)},
                  [&](Expr run, Exprs known) -> Exprs {
                    Expr key = run * kRunLength;
                    TileClass pair = head.classify(
                        queries, head.keys.bounds(firstKey + key, kRunLength));
                    return {select(pair.visible, min(known[0], key), known[0]),
                            select(pair.visible, key + kRunLength, known[1]),
                            known[2] | (pair.full.to(run.type()) << run)};
                  });
    emit.when(found[1] > 0, [&] { body({found[0], found[1], found[2]}); });
  }

  void copyTile(Expr firstKey, const KeyRange &keys) const {
    Expr end = ceilDiv(keys.end, kColumns) * kColumns;
    emit.loop(keys.firstBlock(), end, 1, [&](Expr key) {
      Expr token = firstKey + key;
      emit.when(
          head.keys.isReal(token),
          [&] {
            convertRow(at(scratch.k, key), head.k[token], config.headSize);
            convertRow(at(scratch.v, key), head.v[token], config.valueSize);
          },
          [&] {
            clear(at(scratch.k, key), config.headSize);
            clear(at(scratch.v, key), config.valueSize);
          });
    });
  }

  /// The right operand of a product, whose elements are broadcast one by one.
  struct Factor {
    Pointer first;
    int64_t stepStride, columnStride;
  };

  /// Adds `steps` outer products, from step `first` on, to `sums`.
  Tile addSteps(Tile sums, Pointer left, const Factor &right, Expr first,
                int64_t steps) const {
    left = left + first * block.rows();
    Pointer elements = right.first + first * right.stepStride;
    for (int64_t step = 0; step < steps; ++step) {
      Tile rows = loadTile(left + step * block.rows(), block.vectors);
      Exprs next = sums.values();
      // A column at a time, so that only one broadcast is live.
      for (unsigned column = 0; column < sums.columns(); ++column) {
        Expr element =
            elements.load(step * right.stepStride + column * right.columnStride)
                .broadcast(block.lanes);
        for (unsigned row = 0; row < sums.rows(); ++row)
          next[row * sums.columns() + column] =
              fma(rows.at(row), element, sums.at(row, column));
      }
      sums = sums.with(next);
    }
    return sums;
  }

  /// The product of a panel and `right`, over a multiple of kUnroll steps.
  Tile dot(Pointer left, const Factor &right, unsigned columns, Operand begin,
           Operand end) const {
    Tile sums = Tile::filled(block.vectors, columns, zeros());
    return sums.with(emit.loop(
        begin, end, kUnroll, sums.values(), [&](Expr step, Exprs known) {
          return addSteps(sums.with(known), left, right, step, kUnroll)
              .values();
        }));
  }

  /// Leaves a strip's scores in scratch, and returns their peak.
  Tile storeScores(Expr row, Expr firstKey, const KeyRange &keys) const {
    Pointer q = panel(scratch.q, row);
    Tile peak = Tile::filled(block.vectors, 1,
                             emit.f32(kMinusInfinity).broadcast(block.lanes));
    auto body = [&](Expr key, Exprs known) {
      Factor k{at(scratch.k, key), 1, scratch.k.stride};
      int64_t rest = config.headSize % kUnroll;
      int64_t whole = config.headSize - rest;
      Tile products =
          addSteps(dot(q, k, kColumns, 0, whole), q, k, emit.i64(whole), rest);
      Coordinates columns{Tile(1, kColumns, [&](unsigned, unsigned column) {
        return firstKey + key + column;
      })};
      auto isFull = [&](Expr which) {
        return ((keys.fullRuns >> (which >> llvm::ConstantLog2<kRunLength>())) &
                1) != 0;
      };
      Tile scores = head.score(products, rowsFrom(row, block.vectors), columns,
                               isFull(key) & isFull(key + (kColumns - 1)));
      storeTile(at(scratch.scores, key), scores);
      return head.softmax.peak(scores, peak.with(known)).values();
    };
    return peak.with(
        emit.loop(keys.firstBlock(), keys.end, kColumns, peak.values(), body));
  }

  void attend(Expr row, Expr firstKey, const KeyRange &keys) const {
    Tile peak = storeScores(row, firstKey, keys);
    SoftmaxState state = loadState(row, block.vectors);
    Tile correction = head.softmax.raise(state, peak);

    // A tile's terms are summed apart from the rest, here and in the second
    // product, which keeps long rows accurate.
    Tile added = Tile::filled(block.vectors, 1, zeros());
    added = added.with(emit.loop(
        keys.begin, keys.end, kUnroll, added.values(),
        [&](Expr key, Exprs known) {
          SoftmaxState piece{state.max, added.with(known)};
          Pointer scores = at(scratch.scores, key);
          storeTile(scores,
                    head.softmax.weigh(
                        piece, loadTile(scores, block.vectors, kUnroll)));
          return piece.sum.values();
        }));
    storeState(row, {state.max, state.sum + added});

    Pointer acc = panel(scratch.acc, row);
    auto accumulate = [&](Expr first, int64_t columns) {
      Factor v{base + scratch.v.offset + first, scratch.v.stride, 1};
      Tile terms =
          dot(base + scratch.scores.offset, v, columns, keys.begin, keys.end);
      Pointer sums = acc + first * block.rows();
      storeTile(sums,
                map([](Expr a, Expr b, Expr c) { return fma(a, b, c); },
                    loadTile(sums, block.vectors, columns), correction, terms));
    };
    // Fewer than four columns cannot hide an FMA's latency, so a short last
    // block shares with the one before.
    int64_t rest = config.valueSize % kColumns;
    if (rest > 0 && rest < 4 && config.valueSize > kColumns)
      rest += kColumns;
    int64_t whole = config.valueSize - rest;
    inPieces(whole, kColumns, accumulate);
    if (rest > 0)
      inPieces(rest, rest > kColumns ? (rest + 1) / 2 : rest,
               [&](Expr first, int64_t columns) {
                 accumulate(first + whole, columns);
               });
  }

  Emitter &emit;
  const ForwardConfig &config;
  const ForwardHead &head;
  RegisterBlock block;
  Scratch scratch;
  Type f32;
  Pointer base;
  /// The task's queries.
  Expr firstRow, rowCount;
};

} // namespace

Resources forwardResources(const ForwardConfig &config, const Target &target) {
  Scratch scratch(config, RegisterBlock(target));
  return {1, static_cast<unsigned>(scratch.floats * sizeof(float))};
}

int64_t forwardBlockCount(const ForwardConfig &, const Target &,
                          IntegerLookup integer) {
  return integer("batch") * integer("heads") *
         llvm::divideCeilSigned(integer("queries"), kTaskRows);
}

OwningOpRef<ModuleOp> generateForward(MLIRContext *context,
                                      const Kernel &kernel,
                                      const ForwardConfig &config,
                                      const Target &target) {
  return buildKernel(context, kernel, [&](Emitter &emit, const Entry &entry) {
    // A head's tasks are consecutive, to find its keys in the cache, and its
    // last queries come first, as under a causal mask they take longest.
    Expr blocks = ceilDiv(entry.arguments["queries"], kTaskRows);
    Expr heads = entry.arguments["heads"];
    Expr slice = entry.task / blocks;
    VectorLayout layout;
    ForwardHead head(config, entry.arguments, layout, slice / heads,
                     slice % heads);
    Expr firstRow = (blocks - 1 - entry.task % blocks) * kTaskRows;
    ForwardTask(emit, entry, config, target, head, firstRow).run();
  });
}

} // namespace meshattn::kernels::cpu
