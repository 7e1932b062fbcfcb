// Columns of `out` lie across the vector lanes, and words of A broadcast:
//
//   for each slab of depth             B packed into panels, in the L2 cache
//     for each band of rows            A packed, unless it is words already
//       for each strip                 one register block tall
//         for each panel
//           sums[strip][panel] += strip * panel
//
// Packing also widens or pairs, transposes and pads. Meanwhile the products
// bring in what will be packed next, a few lines in each turn of their loop.

#include "Target/Cpu/MatmulTask.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace meshattn::kernels::cpu {
namespace {

/// With at most so many rows, B takes about as long to arrive as to multiply.
/// It then comes in small slabs, as nothing hides the wait for the first.
constexpr int64_t kSomeRows = 126, kShallowWords = 64;
/// The last rows of a slab, which bring in the next.
constexpr int64_t kFetchingRows = 6 * kStripRows;

/// A walk through a matrix as it lies in memory, in bytes. It lives in scratch.
struct Ahead {
  static constexpr int64_t kLineBytes = kLineBits / 8, kLines = 2;
  static constexpr int kRow = 0, kOffset = 1, kStride = 2, kLength = 3,
                       kLast = 4;

  void start(const Bounded &matrix) const {
    Emitter &emit = matrix.rows.emitter();
    Expr first = emit.make<LLVM::PtrToIntOp>(emit.getI64Type(),
                                             matrix.first.address.value());
    Expr stride = matrix.rowStride * matrix.first.bytes();
    Expr length = matrix.columns * matrix.first.bytes();
    Expr last = first + max(matrix.rows - 1, 0) * stride;
    // Rows that follow one another are one.
    Expr isRun = stride == length;
    slots.store(kRow, first);
    slots.store(kOffset, emit.i64(0));
    slots.store(kStride, stride);
    slots.store(kLength, select(isRun, length * matrix.rows, length) +
                             ((first | stride) & (kLineBytes - 1)));
    slots.store(kLast, select(isRun, first, last));
  }
  Exprs resume() const { return {slots.load(kRow), slots.load(kOffset)}; }
  void pause(ArrayRef<Expr> place) const {
    slots.store(kRow, place[kRow]);
    slots.store(kOffset, place[kOffset]);
  }
  /// At the end it goes over the last row again.
  Exprs fetch(const Panels &panels, ArrayRef<Expr> place) const {
    Emitter &emit = place[kRow].emitter();
    Expr address = emit.make<LLVM::IntToPtrOp>(
        slots.address.type(), (place[kRow] + place[kOffset]).value());
    panels.prefetchRow({address, emit.getI8Type()}, kLines * kLineBytes);
    Expr offset = place[kOffset] + kLines * kLineBytes;
    Expr isWithin = offset < slots.load(kLength);
    Expr next = min(place[kRow] + slots.load(kStride), slots.load(kLast));
    return {select(isWithin, place[kRow], next), select(isWithin, offset, 0)};
  }

  Pointer slots;
};

/// Some steps of the product, for some of a tile's columns.
struct Slab {
  Bounded a, b, out;
  Expr words, isFirst, isLast;
};

class PackedTask : MatmulTask {
public:
  explicit PackedTask(const MatmulTask &task) : MatmulTask(task) {}
  void run() const;

private:
  /// Where each row of a strip starts.
  using Strip = SmallVector<Pointer>;

  Slab slabAt(Expr column, Expr step, Expr columns, Expr steps) const;
  /// Of the panel that has `column`.
  Expr widthAt(const Slab &slab, Expr column) const {
    return min(roundUp(slab.b.columns, block.lanes) - (column & -block.rows()),
               block.rows());
  }
  Pointer inPanel(const Slab &slab, Expr word, Expr column) const;
  void packAcross(const Bounded &from, int64_t together,
                  function_ref<Pointer(Expr word, Expr column)> place) const;
  void packB(const Slab &slab) const;
  Fragment multiply(const Strip &strip, Pointer panel, Expr words,
                    unsigned vectors, unsigned rows) const;
  void addBlock(const Slab &slab, const Strip &strip, Expr row,
                Expr column) const;
  void addSlab(const Slab &slab, const Slab &next) const;

  Ahead ahead{scratch.ahead.at(base).as(emit.getI64Type())};
};

Slab PackedTask::slabAt(Expr column, Expr step, Expr columns,
                        Expr steps) const {
  columns = min(tile.columns - column, columns);
  steps = min(tile.depth - step, steps);
  return {{tile.a.from(0, step), tile.rows, steps},
          {tile.b.from(step, column), steps, columns},
          {tile.out.from(0, column), tile.rows, columns},
          ceilDiv(steps, block.wordSteps),
          step == 0,
          step + steps == tile.depth};
}

/// A panel is `[word][column]`, and the last has only the vectors that it
/// needs. Each has room for whole squares, and a word more, which keeps panels
/// in different sets of the cache.
Pointer PackedTask::inPanel(const Slab &slab, Expr word, Expr column) const {
  Expr first = column & -block.rows();
  Expr width = widthAt(slab, column);
  Expr height = roundUp(slab.words, block.lanes) + 1;
  return scratch.b.at(base) +
         (first * height + word * width + (column - first));
}

/// For a matrix whose rows are the steps.
void PackedTask::packAcross(const Bounded &from, int64_t together,
                            function_ref<Pointer(Expr, Expr)> place) const {
  forEachPiece(
      from, block.wordSteps, block.lanes, together,
      [&](Expr step, Expr column, Piece piece) {
        Exprs steps = llvm::map_to_vector<4>(llvm::seq(block.wordSteps), piece);
        place(block.wordOf(step), column).store(0, block.packAcross(steps));
      });
}

void PackedTask::packB(const Slab &slab) const {
  auto place = [&](Expr word, Expr column) {
    return inPanel(slab, word, column);
  };
  if (!work.getBTransposed())
    return packAcross(slab.b, block.vectors, place);
  int64_t side = block.lanes;
  forEachPiece(slab.b.transposed(), side, side * block.wordSteps, 1,
               [&](Expr column, Expr step, Piece piece) {
                 Exprs square;
                 for (int64_t lane = 0; lane < side; ++lane)
                   square.push_back(block.packAlong(piece(lane)));
                 Pointer to = place(block.wordOf(step), column);
                 for (Expr words : transpose(square)) {
                   to.store(0, words);
                   to = to + widthAt(slab, column);
                 }
               });
}

Fragment PackedTask::multiply(const Strip &strip, Pointer panel, Expr words,
                              unsigned vectors, unsigned rows) const {
  // A small block hides an instruction's latency with two sets of sums.
  unsigned size = vectors * rows;
  unsigned sets = 2 * size <= block.vectors * kStripRows && size < 12 ? 2 : 1;
  int64_t turn = size >= 16 ? 2 : 4;
  int64_t stepStride = work.getATransposed() ? kBandRows : 1;
  auto addWords = [&](Expr first, int64_t count, Exprs sums) {
    for (int64_t word = 0; word < count; ++word) {
      Fragment right(vectors, 1, [&](unsigned vector, unsigned) {
        return (panel + first * (vectors * block.lanes))
            .load((word * vectors + vector) * block.lanes, block.lanes,
                  block.lanes * sizeof(float));
      });
      // A row at a time, so that only one broadcast is live.
      for (unsigned row = 0; row < rows; ++row) {
        Expr left = (strip[row] + first * stepStride)
                        .load(word * stepStride, 1, /*alignment=*/2)
                        .broadcast(block.lanes);
        for (unsigned vector = 0; vector < vectors; ++vector) {
          Expr &sum = sums[word % sets * size + vector * rows + row];
          sum = block.multiplyAdd(right.at(vector), left, sum);
        }
      }
    }
    return sums;
  };
  Fragment zeros = panels.filled(vectors, rows, 0);
  Exprs state(sets * size, zeros.at(0));
  state.append(ahead.resume());
  Expr whole = words & -turn;
  state = emit.loop(0, whole, turn, state, [&](Expr first, Exprs known) {
    llvm::copy(ahead.fetch(panels, ArrayRef(known).take_back(2)),
               known.end() - 2);
    return addWords(first, turn, known);
  });
  ahead.pause(ArrayRef(state).take_back(2));
  Fragment sums = zeros.with(state);
  if (sets == 2)
    sums = sums + zeros.with(ArrayRef(state).drop_front(size));
  return fold(whole, words, 1, sums, [&](Expr word, const Fragment &known) {
    return known.with(addWords(word, 1, known.values()));
  });
}

/// The sums wait in scratch, in the order of their use, until the last slab.
void PackedTask::addBlock(const Slab &slab, const Strip &strip, Expr row,
                          Expr column) const {
  Bounded out{slab.out.from(row, column), min(tile.rows - row, kStripRows),
              min(slab.out.columns - column, block.rows())};
  Pointer held =
      scratch.sums.at(base) +
      select(slab.isFirst & slab.isLast, 0,
             row * roundUp(slab.b.columns, block.rows()) + column * kStripRows);
  Expr isDirect = slab.isLast & (out.rows == kStripRows) &
                  (out.columns == block.rows()) & (out.columnStride == 1);
  auto add = [&](unsigned vectors, unsigned rows) {
    Fragment sums = multiply(strip, inPanel(slab, emit.i64(0), column),
                             slab.words, vectors, rows);
    sums = sums.with(emit.choose(
        slab.isFirst, [&] { return sums.values(); },
        [&] { return (sums + panels.load(held, vectors, rows)).values(); }));
    auto hold = [&] { panels.store(held, sums); };
    if (vectors < block.vectors || rows < kStripRows)
      return hold();
    auto write = [&] {
      for (unsigned line = 0; line < rows; ++line)
        for (unsigned vector = 0; vector < vectors; ++vector)
          out.at(line, 0).store(vector * block.lanes,
                                rounded(sums.at(vector, line)));
    };
    emit.when(isDirect, write, hold);
  };
  // The least of these blocks that covers it.
  SmallVector<std::pair<unsigned, unsigned>> sizes;
  for (unsigned vectors = 1; vectors < block.vectors; ++vectors)
    sizes.emplace_back(vectors, kStripRows);
  for (unsigned rows = 2; rows <= kStripRows; rows += 2)
    sizes.emplace_back(block.vectors, rows);
  Expr vectors = ceilDiv(out.columns, block.lanes);
  Expr choice = vectors - 1 +
                select(vectors < block.vectors, 0, ceilDiv(out.rows, 2) - 1);
  for (auto [number, size] : llvm::enumerate(sizes))
    emit.when(choice == number, [&] { add(size.first, size.second); });
  emit.when(slab.isLast & !isDirect,
            [&] { writeOut(out, held, block.rows()); });
}

void PackedTask::addSlab(const Slab &slab, const Slab &next) const {
  auto bandAt = [&](Expr row) {
    Bounded band{slab.a.from(row, 0), min(tile.rows - row, kBandRows),
                 slab.a.columns};
    return work.getATransposed() ? band.transposed() : band;
  };
  Type type = work.getA();
  Expr isInPlace =
      emit.boolean(!work.getATransposed() &&
                   (block.isPaired() ? type.isBF16() : type.isF32())) &
      (slab.a.columnStride == 1) &
      (slab.words * block.wordSteps == slab.a.columns);
  packB(slab);
  emit.loop(0, tile.rows, kBandRows, [&](Expr top) {
    if (work.getATransposed())
      packAcross(
          bandAt(top), kBandRows / block.lanes,
          [&](Expr word, Expr row) { return scratch.a.at(base, word) + row; });
    else
      emit.when(!isInPlace, [&] { copyRows(bandAt(top)); });
    Expr fetching = max(roundUp(tile.rows, kStripRows) - kFetchingRows, 0);
    emit.when(top < fetching, [&] { ahead.start(bandAt(top + kBandRows)); });
    emit.loop(top, min(top + kBandRows, tile.rows), kStripRows, [&](Expr row) {
      emit.when(row == fetching, [&] {
        ahead.start(work.getBTransposed() ? next.b.transposed() : next.b);
      });
      Strip strip;
      for (int64_t line = 0; line < kStripRows; ++line) {
        // A row that does not exist repeats the last, or is left over.
        Expr own = min(row + line, tile.rows - 1);
        Pointer packed = work.getATransposed()
                             ? scratch.a.at(base) + (row - top) + line
                             : scratch.a.at(base, own - top);
        strip.push_back(
            {select(isInPlace, slab.a.at(own, 0).address, packed.address),
             packed.element});
      }
      emit.loop(0, slab.b.columns, block.rows(),
                [&](Expr column) { addBlock(slab, strip, row, column); });
    });
  });
}

void PackedTask::run() const {
  // A small slab keeps the long runs of B's memory.
  Expr isSmall = tile.rows <= kSomeRows;
  Expr columns = tile.columns, steps = emit.i64(kSlabWords * block.wordSteps);
  if (work.getBTransposed())
    columns = select(isSmall, kTileColumns / 4, columns);
  else
    steps = select(isSmall & (columns > kTileColumns / 4),
                   kShallowWords * block.wordSteps, steps);
  emit.loop(0, tile.columns, columns, [&](Expr column) {
    emit.loop(0, max(tile.depth, 1), steps, [&](Expr step) {
      Slab slab = slabAt(column, step, columns, steps);
      addSlab(slab,
              slabAt(select(slab.isLast, column + columns, column),
                     select(slab.isLast, 0, step + steps), columns, steps));
    });
  });
}

} // namespace

void multiplyPacked(const MatmulTask &task) { PackedTask(task).run(); }

} // namespace meshattn::kernels::cpu
