// With few rows, packing B would cost more than the products, so it is read in
// place, along whichever of its sides is contiguous. The sums are in scratch.

#include "Target/Cpu/MatmulTask.h"

using namespace mlir;

namespace meshattn::kernels::cpu {
namespace {

/// As many rows as the registers have sums for.
constexpr int64_t kPassRows = 4;
constexpr unsigned kMostAcross = 4;

class FewRowsTask : MatmulTask {
public:
  explicit FewRowsTask(const MatmulTask &task) : MatmulTask(task) {}
  void run() const;

private:
  /// Enough sums to hide a product's latency, and few enough for the registers.
  unsigned sumsAcross(unsigned rows) const {
    return rows > 2 ? block.vectors : kMostAcross;
  }
  Fragment multiplyAdd(const Fragment &left, const Fragment &right,
                       const Fragment &sums) const {
    return map(std::bind_front(&RegisterBlock::multiplyAdd, block), left, right,
               sums);
  }

  void forEachPass(function_ref<void(Expr row, unsigned rows)> body) const;
  void addAlongRows(const Bounded &b) const;
  void addAlongDepth(const Bounded &b) const;
};

/// Passes after the first find their piece of B in the cache.
void FewRowsTask::forEachPass(function_ref<void(Expr, unsigned)> body) const {
  emit.loop(0, tile.rows, kPassRows, [&](Expr row) {
    for (unsigned rows = 1; rows <= kPassRows; ++rows)
      emit.when(min(tile.rows - row, kPassRows) == rows,
                [&] { body(row, rows); });
  });
}

/// Reads a few rows of B side by side, with its columns across the lanes.
void FewRowsTask::addAlongRows(const Bounded &b) const {
  // More rows, with those that are prefetched, could overflow a set of the
  // cache.
  int64_t lanes = block.lanes, unit = kMostAcross * lanes;
  bool loadsLines = lanes * b.first.bytes() * 8 >= kLineBits;
  int64_t steps = (loadsLines ? 8 : 4) * block.wordSteps;
  auto addWord = [&](Expr row, Expr step, const Fragment &sums,
                     function_ref<Expr(Expr step, int64_t column)> load) {
    Fragment left(sums.rows(), 1, [&](unsigned line, unsigned) {
      return scratch.a.at(base, row + line)
          .load(block.wordOf(step))
          .broadcast(lanes);
    });
    Fragment right(1, sums.columns(), [&](unsigned, unsigned vector) {
      return block.packAcross(
          llvm::map_to_vector(llvm::seq(block.wordSteps), [&](int64_t later) {
            return load(step + later, vector * lanes);
          }));
    });
    return multiplyAdd(left, right, sums);
  };
  auto keep = [&](Expr row, Expr column, const Fragment &sums) {
    for (unsigned line = 0; line < sums.rows(); ++line)
      panels.add(scratch.sums.at(base, row + line) + column,
                 sums.row(line).transposed());
  };
  auto addWhole = [&](Expr first, Expr column, Expr row, unsigned rows) {
    // With little to compute, a Xeon's own prefetcher is faster than ours.
    bool prefetches = !loadsLines || rows > 2;
    int64_t width = sumsAcross(rows) * lanes;
    for (int64_t left = 0; left < unit; left += width) {
      auto load = [&](Expr step, int64_t done) {
        Pointer from = b.at(step, 0) + column + left;
        if (prefetches && left + done == 0)
          panels.prefetchRow(from + b.rowStride * steps, unit);
        return from.load(done, lanes);
      };
      Fragment sums = panels.filled(rows, sumsAcross(rows), 0);
      for (int64_t step = 0; step < steps; step += block.wordSteps)
        sums = addWord(row, first + step, sums, load);
      keep(row, column + left, sums);
    }
  };
  emit.loop(0, b.rows, steps, [&](Expr first) {
    Expr whole = select((b.columnStride == 1) & (first + steps <= b.rows),
                        b.columns & -unit, 0);
    emit.loop(0, whole, unit, [&](Expr column) {
      forEachPass(std::bind_front(addWhole, first, column));
    });
    forEachPass([&](Expr row, unsigned rows) {
      emit.loop(whole, b.columns, lanes, [&](Expr column) {
        auto load = [&](Expr step, int64_t) {
          return loadEdge(b, step, column, lanes);
        };
        keep(row, column,
             fold(first, min(first + steps, b.rows), block.wordSteps,
                  panels.filled(rows, 1, 0),
                  [&](Expr step, const Fragment &sums) {
                    return addWord(row, step, sums, load);
                  }));
      });
    });
  });
}

/// Reads a few rows of B's transpose side by side, with the depth across the
/// lanes.
void FewRowsTask::addAlongDepth(const Bounded &b) const {
  int64_t lanes = block.lanes, width = lanes * block.wordSteps;
  Expr whole = select(b.columnStride == 1, b.columns & -width, 0);
  auto addDots = [&](Expr row, unsigned rows, Expr column, unsigned columns) {
    auto add = [&](bool isWhole, Expr step, const Fragment &sums) {
      Fragment left(rows, 1, [&](unsigned line, unsigned) {
        return scratch.a.at(base, row + line).load(block.wordOf(step), lanes);
      });
      Fragment right(1, columns, [&](unsigned, unsigned index) {
        // A column that does not exist repeats the last.
        Expr own = min(column + index, b.rows - 1);
        if (!isWhole)
          return block.packAlong(loadEdge(b, own, step, width));
        Pointer from = b.at(own, 0) + step;
        panels.prefetchRow(from + b.rowStride * kMostAcross, width);
        return block.packAlong(from.load(0, width));
      });
      return multiplyAdd(left, right, sums);
    };
    Fragment sums = fold(0, whole, width, panels.filled(rows, columns, 0),
                         std::bind_front(add, true));
    sums = fold(whole, b.columns, width, sums, std::bind_front(add, false));
    for (unsigned line = 0; line < rows; ++line) {
      Expr totals = sumLanes(sums.row(line).values());
      for (int64_t half = lanes / 2; half >= columns; half /= 2)
        totals = someLanes(totals, 0, half) + someLanes(totals, half, half);
      Pointer held = scratch.sums.at(base, row + line) + column;
      held.store(0, held.load(0, columns) + totals);
    }
  };
  emit.loop(0, b.rows, kMostAcross, [&](Expr column) {
    forEachPass([&](Expr row, unsigned rows) {
      unsigned columns = sumsAcross(rows);
      emit.loop(column, column + kMostAcross, columns,
                [&](Expr first) { addDots(row, rows, first, columns); });
    });
  });
}

void FewRowsTask::run() const {
  emit.loop(0, tile.rows, 1, [&](Expr row) {
    emit.loop(0, tile.columns, block.lanes, [&](Expr column) {
      panels.store(scratch.sums.at(base, row) + column, panels.filled(1, 1, 0));
    });
  });
  int64_t slab = kFewRowsWords * block.wordSteps;
  emit.loop(0, tile.depth, slab, [&](Expr first) {
    Expr steps = min(tile.depth - first, slab);
    copyRows({tile.a.from(0, first), tile.rows, steps});
    Bounded b{tile.b.from(first, 0), steps, tile.columns};
    work.getBTransposed() ? addAlongDepth(b.transposed()) : addAlongRows(b);
  });
  writeOut({tile.out, tile.rows, tile.columns}, scratch.sums.at(base),
           scratch.sums.stride);
}

} // namespace

void multiplyFewRows(const MatmulTask &task) { FewRowsTask(task).run(); }

} // namespace meshattn::kernels::cpu
