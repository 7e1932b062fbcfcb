// Columns of `out` lie across the vector lanes, and elements of A broadcast:
//
//   for each slab of depth             B packed into panels, in the L2 cache
//     for each band of rows            A packed into strips
//       for each strip                 one register block tall, in the L1 cache
//         for each panel
//           sums[strip][panel] += strip * panel
//
// Packing also widens or pairs, transposes and pads, so there is one inner
// loop. With few rows it would cost more than the products, so B is then read
// in place.

#include "Target/Cpu/Cpu.h"
#include "Target/Cpu/Panels.h"
#include "Target/Product.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace meshattn::kernels::cpu {
namespace {

constexpr int64_t kStripRows = RegisterBlock::kColumns;
constexpr int64_t kBandStrips = 8, kBandRows = kBandStrips * kStripRows;
constexpr int64_t kTaskColumns = 256, kSlabWords = 256;

/// Long pieces of a dimension run faster, and short ones keep more cores busy.
struct Pieces {
  int64_t least, most, unit, enoughTasks;
};
/// Rows pay for packing B.
constexpr Pieces kRowCut{192, 1056, kStripRows, 16};
/// With few rows, columns are the runs in which B leaves memory.
constexpr Pieces kColumnCut{256, 2048, 64, 4};

constexpr int64_t kFewRowsDepth = 2048;
/// As many rows as the registers have sums for.
constexpr int64_t kPassRows = 4;

Expr roundUp(Expr size, int64_t unit) { return ceilDiv(size, unit) * unit; }

struct Scratch : ScratchPlan {
  Scratch(MatmulWorkAttr work, const RegisterBlock &block)
      : ScratchPlan(block) {
    if (work.getFewRows()) {
      a = takeRows(kFewRows, kFewRowsDepth);
      sums = takeRows(kFewRows, kColumnCut.most);
      return;
    }
    a = work.getATransposed() ? takeRows(kBandStrips, kStripRows * kSlabWords)
                              : takeRows(kBandRows, kSlabWords);
    b = takeRows(kTaskColumns / block.rows(), block.rows() * kSlabWords);
    sums = take(kRowCut.most, kTaskColumns);
  }

  Region a{}, b{}, sums{};
};

struct Extent {
  Expr rows, columns;
};

/// Calls `body` for what lies in `all` and outside its corner `done`.
void forEachLeft(Extent all, Extent done, function_ref<void(Expr, Expr)> body) {
  Emitter &emit = all.rows.emitter();
  emit.loop(select(done.columns < all.columns, 0, done.rows), all.rows, 1,
            [&](Expr row) {
              emit.loop(select(row < done.rows, done.columns, 0), all.columns,
                        1, [&](Expr column) { body(row, column); });
            });
}

/// Calls `body` for each whole piece of `matrix` that vectors can move: none,
/// unless its rows are contiguous. Returns what they cover.
Extent forEachPiece(const Matrix &matrix, Extent size, int64_t rows,
                    int64_t columns,
                    function_ref<void(Expr, Expr, Pointer)> body) {
  Emitter &emit = size.rows.emitter();
  Extent done{select(matrix.columnStride == 1, size.rows / rows * rows, 0),
              size.columns / columns * columns};
  emit.loop(0, done.rows, rows, [&](Expr row) {
    Pointer first = matrix.at(row, 0);
    emit.loop(0, done.columns, columns,
              [&](Expr column) { body(row, column, first + column); });
  });
  return done;
}

Extent transposed(Extent extent) { return {extent.columns, extent.rows}; }

class Task {
public:
  Task(MatmulProgram program, const MatmulTile &tile,
       const RegisterBlock &block, const Scratch &scratch, Pointer base)
      : emit(tile.rows.emitter()), tile(tile), block(block),
        aTransposed(program.dot.getLeftTransposed()),
        bTransposed(program.dot.getRightTransposed()),
        slabDepth(tile::sidesOf(program.dot).second[0]), scratch(scratch),
        f32(emit.getF32Type()), base(base), panels(block, base, 0) {}

  void runPacked() const;
  void runInPlace() const;

private:
  /// Where an element goes in scratch.
  using Place = function_ref<Pointer(Expr row, Expr column)>;

  Expr loadPiece(const Matrix &from, Pointer piece, int64_t width) const {
    constexpr int64_t kRowsAhead = 8;
    panels.prefetchRow(piece + from.rowStride * kRowsAhead, width);
    return piece.load(0, width);
  }

  /// Copies a matrix whose columns are the steps of the product.
  Extent copyRows(const Matrix &from, Extent size, Place place) const {
    int64_t width = 2 * block.lanes;
    return forEachPiece(
        from, size, 1, width, [&](Expr row, Expr column, Pointer piece) {
          Expr values = block.toOperand(loadPiece(from, piece, width));
          place(row, column).store(0, values);
        });
  }

  /// Copies one whose rows are the steps, `width` columns at a time.
  Extent copySteps(const Matrix &from, Extent size, int64_t width,
                   Place place) const {
    return forEachPiece(from, size, block.wordSteps, width,
                        [&](Expr row, Expr column, Pointer piece) {
                          Exprs steps;
                          for (int64_t step = 0; step < block.wordSteps; ++step)
                            steps.push_back(loadPiece(
                                from, piece + from.rowStride * step, width));
                          place(row, column).store(0, block.packAcross(steps));
                        });
  }

  /// Like `copyRows`, to where the words of a column are consecutive.
  Extent copyColumns(const Matrix &from, Extent size, Place place) const {
    int64_t side = block.lanes, width = side * block.wordSteps;
    return forEachPiece(
        from, size, side, width, [&](Expr row, Expr column, Pointer piece) {
          Exprs square;
          for (int64_t lane = 0; lane < side; ++lane) {
            panels.prefetchRow(piece + from.rowStride * (lane + side), width);
            square.push_back(
                block.packAlong(piece.load(from.rowStride * lane, width)));
          }
          for (auto [lane, values] : llvm::enumerate(transpose(square)))
            place(row, column + lane * block.wordSteps).store(0, values);
        });
  }

  /// Copies what vectors did not, and pads it with zeros.
  void copyRest(const Matrix &from, Extent size, Extent done, Extent padded,
                Place place) const {
    forEachLeft(padded, done, [&](Expr row, Expr column) {
      emit.when((row < size.rows) & (column < size.columns),
                [&] {
                  place(row, column)
                      .store(0, block.toOperand(from.at(row, column).load()));
                },
                [&] {
                  Pointer to = place(row, column);
                  to.store(0, emit.constant(to.element, 0));
                });
    });
  }

  void writeOut(const Matrix &out, Extent size, Pointer sums,
                int64_t stride) const {
    auto rounded = [&](Expr row, Expr column, int64_t lanes) {
      return sums.load(row * stride + column, lanes).to(out.first.element);
    };
    Extent done = forEachPiece(
        out, size, 1, block.lanes, [&](Expr row, Expr column, Pointer piece) {
          piece.store(0, rounded(row, column, block.lanes));
        });
    forEachLeft(size, done, [&](Expr row, Expr column) {
      out.at(row, column).store(0, rounded(row, column, 1));
    });
  }

  Pointer inPanel(Region region, int64_t width, Expr step, Expr item) const;
  void packB(Expr firstStep, Expr steps, Expr paddedSteps) const;
  void packA(const Matrix &from, Extent size, Expr paddedSteps) const;
  void prefetchBand(const Matrix &band, Expr strip, Expr column) const;
  Fragment multiplyBlock(const Factor &a, Expr row, Expr column, Expr firstStep,
                         Expr steps) const;
  void addBlock(Fragment sums, Expr row, Expr column, Expr firstStep) const;

  void forEachPass(function_ref<void(Expr row, unsigned rows)> body) const;
  Extent addAlongRows(const Matrix &b, Extent size) const;
  Extent addAlongDepth(const Matrix &b, Extent size) const;

  Emitter &emit;
  const MatmulTile &tile;
  RegisterBlock block;
  bool aTransposed, bTransposed;
  int64_t slabDepth;
  Scratch scratch;
  Type f32;
  Pointer base;
  Panels panels;
};

//===----------------------------------------------------------------------===//
// Packed
//===----------------------------------------------------------------------===//

/// Where `item` is at `step`, in a region whose rows are `[word][width]`.
Pointer Task::inPanel(Region region, int64_t width, Expr step,
                      Expr item) const {
  // Unlike `/`, `ceilDiv` is unsigned, and so at most a multiplication.
  Expr panel = ceilDiv(item + 1, width) - 1;
  Pointer word =
      region.at(base, panel) + ((block.wordOf(step) - panel) * width + item);
  return panels.operand(word) + (step & (block.wordSteps - 1));
}

void Task::packB(Expr firstStep, Expr steps, Expr paddedSteps) const {
  Matrix from = tile.b.from(firstStep, 0);
  Extent size{steps, tile.columns};
  auto place = [&](Expr step, Expr column) {
    return inPanel(scratch.b, block.rows(), step, column);
  };
  auto across = [&](Expr column, Expr step) { return place(step, column); };
  Extent done =
      bTransposed
          ? transposed(copyColumns(from.transposed(), transposed(size), across))
          : copySteps(from, size, block.rows(), place);
  copyRest(from, size, done, {paddedSteps, roundUp(tile.columns, block.rows())},
           place);
}

/// A's elements are broadcast, so they stay in the order that they come in.
void Task::packA(const Matrix &from, Extent size, Expr paddedSteps) const {
  auto place = [&](Expr row, Expr step) {
    return aTransposed ? inPanel(scratch.a, kStripRows, step, row)
                       : panels.operand(scratch.a.at(base, row)) + step;
  };
  auto across = [&](Expr step, Expr row) { return place(row, step); };
  Extent done = aTransposed
                    ? transposed(copySteps(from.transposed(), transposed(size),
                                           kStripRows, across))
                    : copyRows(from, size, place);
  copyRest(from, size, done, {roundUp(size.rows, kStripRows), paddedSteps},
           place);
}

/// Each register block asks for its share of the next band, which so arrives a
/// few lines at a time.
void Task::prefetchBand(const Matrix &band, Expr strip, Expr column) const {
  int64_t steps =
      llvm::divideCeilSigned(block.rows() * slabDepth, kTaskColumns);
  Matrix share = band.from(0, column * slabDepth / kTaskColumns);
  if (!aTransposed) {
    for (int64_t row = 0; row < kStripRows; ++row)
      panels.prefetchRow(share.at(strip * kStripRows + row, 0), steps);
    return;
  }
  steps = llvm::divideCeilSigned(steps, kBandStrips);
  for (int64_t step = 0; step < steps; ++step)
    panels.prefetchRow(share.at(0, strip * steps + step), kBandRows + 1);
}

/// A slab's last register blocks bring in the next slab of B, about as fast as
/// memory gives it. With few rows, packing would otherwise wait for as long as
/// the products take.
Fragment Task::multiplyBlock(const Factor &a, Expr row, Expr column,
                             Expr firstStep, Expr steps) const {
  // The slab as it lies in memory.
  int64_t height = slabDepth, width = kTaskColumns;
  if (bTransposed)
    std::swap(height, width);
  // A turn of the product asks for a line for each 32 columns of the block.
  // This is then the elements that a word asks for.
  constexpr int64_t kLineColumns = 32;
  int64_t share = std::max<int64_t>(block.rows() / kLineColumns, 1) *
                  kLineBits / tile.b.first.element.getIntOrFloatBitWidth() /
                  Panels::kUnroll;
  Expr later = (ceilDiv(tile.rows - row, kStripRows) *
                    ceilDiv(tile.columns, block.rows()) -
                ceilDiv(column, block.rows()) - 1) *
               (share * kSlabWords / width);
  Pointer b = scratch.b.at(base, column / block.rows());
  Matrix next = tile.b.from(firstStep + slabDepth, 0);
  if (bTransposed)
    next = next.transposed();
  Fragment sums = panels.filled(block.vectors, kStripRows, 0);
  auto multiply = [&](function_ref<void(Expr)> meanwhile) {
    return panels.dot(b, a, kStripRows, emit.i64(0), steps, meanwhile).values();
  };
  auto prefetch = [&](Expr word) {
    Expr element = word * share;
    panels.prefetchRow(next.at(later + (element >> llvm::Log2_64(width)), 0) +
                           (element & (width - 1)),
                       share * Panels::kUnroll);
  };
  return sums.with(emit.choose(
      (later < height) & (firstStep + slabDepth < tile.depth),
      [&] { return multiply(prefetch); }, [&] { return multiply(nullptr); }));
}

/// The sums wait in scratch, in the order of their use, until the last slab.
void Task::addBlock(Fragment sums, Expr row, Expr column,
                    Expr firstStep) const {
  Pointer held = scratch.sums.at(base, row) + column * kStripRows;
  sums = sums.with(emit.choose(
      firstStep > 0,
      [&] {
        return (sums + panels.load(held, block.vectors, kStripRows)).values();
      },
      [&] { return sums.values(); }));
  Matrix out = tile.out.from(row, column);
  Extent size{min(tile.rows - row, kStripRows),
              min(tile.columns - column, block.rows())};
  Expr isLast = firstStep + slabDepth >= tile.depth;
  emit.when(
      isLast & (size.rows == kStripRows) & (size.columns == block.rows()) &
          (out.columnStride == 1),
      [&] {
        for (unsigned line = 0; line < kStripRows; ++line)
          for (unsigned vector = 0; vector < block.vectors; ++vector)
            out.at(line, 0).store(vector * block.lanes,
                                  sums.at(vector, line).to(out.first.element));
      },
      [&] {
        panels.store(held, sums);
        emit.when(isLast, [&] { writeOut(out, size, held, block.rows()); });
      });
}

void Task::runPacked() const {
  emit.loop(0, max(tile.depth, 1), slabDepth, [&](Expr firstStep) {
    Expr steps = min(tile.depth - firstStep, slabDepth);
    Expr paddedSteps = roundUp(steps, Panels::kUnroll * block.wordSteps);
    packB(firstStep, steps, paddedSteps);
    emit.loop(0, tile.rows, kBandRows, [&](Expr firstRow) {
      Matrix band = tile.a.from(firstRow, firstStep);
      Expr rows = min(tile.rows - firstRow, kBandRows);
      packA(band, {rows, steps}, paddedSteps);
      emit.loop(0, ceilDiv(rows, kStripRows), 1, [&](Expr strip) {
        Factor a = aTransposed
                       ? Factor{scratch.a.at(base, strip), kStripRows, 1}
                       : Factor{scratch.a.at(base, strip * kStripRows), 1,
                                scratch.a.stride};
        emit.loop(0, tile.columns, block.rows(), [&](Expr column) {
          Expr row = firstRow + strip * kStripRows;
          prefetchBand(band.from(kBandRows, 0), strip, column);
          addBlock(multiplyBlock(a, row, column, firstStep, paddedSteps), row,
                   column, firstStep);
        });
      });
    });
  });
}

//===----------------------------------------------------------------------===//
// In place
//===----------------------------------------------------------------------===//

/// Passes after the first find their piece of B in the cache.
void Task::forEachPass(function_ref<void(Expr, unsigned)> body) const {
  emit.loop(0, tile.rows, kPassRows, [&](Expr row) {
    for (unsigned rows = 1; rows <= kPassRows; ++rows)
      emit.when(min(tile.rows - row, kPassRows) == rows,
                [&] { body(row, rows); });
  });
}

/// Enough sums to hide an FMA's latency, and few enough for the registers.
constexpr unsigned sumsAcross(unsigned rows) { return rows > 2 ? 2 : 4; }

Expr multiplyAdd(Expr a, Expr b, Expr c) { return fma(a, b, c); }

/// Reads a few rows of B side by side, with its columns across the lanes.
Extent Task::addAlongRows(const Matrix &b, Extent size) const {
  // Where each load is a whole line, a Xeon's own prefetcher is faster than
  // ours. With ours, more rows could overflow a set of the cache.
  bool prefetches =
      block.lanes * tile.b.first.element.getIntOrFloatBitWidth() < kLineBits;
  int64_t steps = prefetches ? 4 : 8;
  int64_t lanes = block.lanes, unit = sumsAcross(1) * lanes;
  Extent done{select(b.columnStride == 1, size.rows / steps * steps, 0),
              size.columns / unit * unit};
  emit.loop(0, done.rows, steps, [&](Expr first) {
    forEachPass([&](Expr row, unsigned rows) {
      Pointer a = scratch.a.at(base, row) + first;
      unsigned vectors = sumsAcross(rows);
      int64_t width = vectors * lanes;
      emit.loop(0, done.columns, width, [&](Expr column) {
        Fragment sums = panels.filled(rows, vectors, 0);
        Pointer from = b.at(first, 0) + column;
        for (int64_t step = 0; step < steps; ++step) {
          if (prefetches)
            panels.prefetchRow(from + b.rowStride * steps, width);
          Fragment left(rows, 1, [&](unsigned line, unsigned) {
            return a.load(line * scratch.a.stride + step);
          });
          Fragment right(1, vectors, [&](unsigned, unsigned vector) {
            return from.load(vector * lanes, lanes).to(f32);
          });
          sums = map(multiplyAdd, left, right, sums);
          from = from + b.rowStride;
        }
        for (unsigned line = 0; line < rows; ++line)
          for (unsigned vector = 0; vector < vectors; ++vector)
            panels.add(scratch.sums.at(base, row + line) + column +
                           vector * lanes,
                       Fragment::of(sums.at(line, vector)));
      });
    });
  });
  return done;
}

/// Reads a few columns of B side by side, with its depth across the lanes.
Extent Task::addAlongDepth(const Matrix &b, Extent size) const {
  constexpr unsigned kColumns = sumsAcross(1);
  int64_t lanes = block.lanes;
  Extent done{size.rows / lanes * lanes,
              select(b.rowStride == 1, size.columns / kColumns * kColumns, 0)};
  auto addDots = [&](Expr row, unsigned rows, Expr column, unsigned columns) {
    Fragment sums = panels.filled(rows, columns, 0);
    auto turn = [&](Expr step, const Exprs &known) {
      Fragment left(rows, 1, [&](unsigned line, unsigned) {
        return scratch.a.at(base, row + line).load(step, lanes);
      });
      Fragment right(1, columns, [&](unsigned, unsigned index) {
        Pointer from = b.at(0, column + index) + step;
        panels.prefetchRow(from + b.columnStride * kColumns, lanes);
        return from.load(0, lanes).to(f32);
      });
      return map(multiplyAdd, left, right, sums.with(known)).values();
    };
    sums = sums.with(emit.loop(0, done.rows, lanes, sums.values(), turn));
    for (unsigned line = 0; line < rows; ++line) {
      Pointer held = scratch.sums.at(base, row + line) + column;
      for (unsigned index = 0; index < columns; ++index)
        held.store(index,
                   emit.make<vector::ReductionOp>(
                       vector::CombiningKind::ADD, sums.at(line, index).value(),
                       held.load(index).value(),
                       arith::FastMathFlags::reassoc));
    }
  };
  emit.loop(0, done.columns, kColumns, [&](Expr column) {
    forEachPass([&](Expr row, unsigned rows) {
      unsigned columns = sumsAcross(rows);
      emit.loop(column, column + kColumns, columns,
                [&](Expr first) { addDots(row, rows, first, columns); });
    });
  });
  return done;
}

void Task::runInPlace() const {
  emit.loop(0, tile.rows, 1, [&](Expr row) {
    emit.loop(0, tile.columns, block.lanes, [&](Expr column) {
      panels.store(scratch.sums.at(base, row) + column, panels.filled(1, 1, 0));
    });
  });
  emit.loop(0, tile.depth, slabDepth, [&](Expr firstStep) {
    Expr steps = min(tile.depth - firstStep, slabDepth);
    Matrix a = tile.a.from(0, firstStep), b = tile.b.from(firstStep, 0);
    Extent ofA{tile.rows, steps}, ofB{steps, tile.columns};
    auto place = [&](Expr row, Expr step) {
      return scratch.a.at(base, row) + step;
    };
    copyRest(a, ofA, copyRows(a, ofA, place), ofA, place);
    Extent done = bTransposed ? addAlongDepth(b, ofB) : addAlongRows(b, ofB);
    forEachLeft(ofB, done, [&](Expr step, Expr column) {
      Expr right = b.at(step, column).load().to(f32);
      emit.loop(0, tile.rows, 1, [&](Expr row) {
        Pointer sum = scratch.sums.at(base, row) + column;
        sum.store(0, fma(place(row, step).load(), right, sum.load()));
      });
    });
  });
  writeOut(tile.out, {tile.rows, tile.columns}, scratch.sums.at(base),
           scratch.sums.stride);
}

class Matmul final : public MatmulSchedule {
public:
  Matmul(MatmulWorkAttr work, const RegisterBlock &block)
      : MatmulSchedule(work, std::make_unique<VectorLayout>(), /*band=*/1),
        block(block), scratch(work, block) {
    MLIRContext *context = work.getContext();
    bool few = work.getFewRows();
    rows = few ? kFewRows : kRowCut.most;
    columns = few && !work.getBTransposed() ? kColumnCut.most : kTaskColumns;
    depth = few ? kFewRowsDepth : kSlabWords * block.wordSteps;
    sumLayout = scratch.sumsAlong(context, tile::Side::Columns);
    Attribute panels = scratch.operandsIn(context, tile::Form::Panels);
    aLayout = !few && work.getATransposed()
                  ? panels
                  : scratch.operandsIn(context, tile::Form::Rows);
    bLayout = few ? sumLayout : panels;
  }

  Resources resources() const override { return scratch.resources(); }

  void lower(tile::KernelOp kernel, const Entry &entry) const override {
    MatmulProgram program(kernel);
    withTile(program, entry, [&](const MatmulTile &tile) {
      Task task(program, tile, block, scratch, entry.scratch);
      isa<tile::ScratchAttr>(tile::layoutOf(program.b)) ? task.runPacked()
                                                        : task.runInPlace();
    });
  }

private:
  std::array<Expr, 2> tileSize(const Arguments &sizes,
                               Expr matrices) const override {
    Expr m = sizes["m"], n = sizes["n"];
    auto cut = [&](Expr whole, Expr others, const Pieces &limits) {
      Expr wanted = (limits.enoughTasks - 1) / max(others * matrices, 1) + 1;
      Expr pieces =
          max(min(wanted, whole / limits.least), ceilDiv(whole, limits.most));
      return roundUp(max(ceilDiv(whole, max(pieces, 1)), 1), limits.unit);
    };
    auto [height, width] = MatmulSchedule::tileSize(sizes, matrices);
    if (!work.getFewRows())
      return {cut(m, ceilDiv(n, width), kRowCut), width};
    Expr down = ceilDiv(m, height);
    // Rows tend to be in different groups, and each group has tiles of its own.
    if (work.getGrouped() == Grouped::M)
      down = max(down, min(m, sizes["groups"]));
    return {height, work.getBTransposed() ? width : cut(n, down, kColumnCut)};
  }

  RegisterBlock block;
  Scratch scratch;
};

} // namespace

MaybeSchedule scheduleMatmul(MatmulWorkAttr work, const Target &target) {
  return std::make_unique<Matmul>(
      work, work.getFewRows()
                ? RegisterBlock(target)
                : RegisterBlock(target, work.getA(), work.getB()));
}

} // namespace meshattn::kernels::cpu
