//===- RowFormat.h - How a band's products take a cache's rows ------------===//
//
// Where the processor multiplies pairs of 16 bits, a word holds two steps of a
// product, and nothing is widened to f32. bf16 is taken as it is. An int8 V
// becomes i16, and then so must a row of a tile's weights, which is scaled to
// fill 15 bits. An int8 K is widened, as no scale would suit a row of Q that
// has an outlier.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_ROWFORMAT_H
#define MESHATTN_LIB_TARGET_CPU_ROWFORMAT_H

#include "Dialect/Tile/Transforms/Elementary.h"
#include "Target/Cpu/AttentionTask.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace meshattn::kernels::cpu {

struct RowFormat {
  /// That of many rows, which knows the instructions for pairs.
  RegisterBlock block;
  mlir::Type element;
  int64_t size;
  bool isStrided;
  /// Whether the left operand is weights that need be no finer than bf16.
  bool mayRound = false;
  int64_t lanes = block.lanes, width = llvm::alignToPowerOf2(size, lanes);
  /// Only vectors of consecutive elements can be read in place.
  bool isStaged = isStrided || (width != size && !block.hasMasks());
  /// Whether a row is whole vectors of 16 bits.
  bool isEven = !isStaged && size % (2 * lanes) == 0;
  bool isInteger = isEven && element.isInteger(8) && mayRound && block.hasVnni;
  bool isPaired = isInteger || (isEven && element.isBF16() && block.isPaired());
  /// Two vectors of bf16 widen in half the steps if one takes the even elements
  /// and the other the odd.
  bool isDealt = isEven && element.isBF16() && !isPaired;
  int64_t wordSteps = isPaired ? 2 : 1;

  /// Makes an f32 row of Q the left operand of a product `along` the rows.
  void arrange(Pointer row) const {
    Emitter &emit = row.address.emitter();
    narrow(row, emit.i64(0), emit.i64(size), size);
    if (isDealt)
      emit.loop(0, size, 2 * lanes, [&](Expr at) {
        Expr low = row.load(at, lanes), high = row.load(at + lanes, lanes);
        for (int64_t odd : {0, 1})
          row.store(at + odd * lanes,
                    shuffle(low, high, [&](int64_t i) { return 2 * i + odd; }));
      });
  }

  /// If paired, turns steps `[begin, end)` of a left operand's f32 row into
  /// words, in place. The last of the row's `room` takes any scale. What
  /// an integer loses to rounding goes to a later one, or else all
  /// the small weights beside a dominant key would vanish.
  void narrow(Pointer row, Expr begin, Expr end, int64_t room) const {
    using elementary::bitsOf, elementary::floatOf;
    if (!isPaired)
      return;
    Emitter &emit = row.address.emitter();
    Pointer words = row.as(emit.getI16Type());
    if (!isInteger)
      return emit.loop(begin, end, lanes, [&](Expr at) {
        words.store(at, block.toOperand(row.load(at, lanes)));
      });
    // As bits a NaN is the greatest, and so reaches the sums through the scale.
    auto greater = [](Expr a, Expr b) { return max(a, b); };
    Expr peaks =
        fold(begin, end, lanes, bitsOf(emit.f32(0x1p-110)).broadcast(lanes),
             [&](Expr at, Expr known) {
               return max(known, bitsOf(row.load(at, lanes)) & INT32_MAX);
             });
    // What is passed on may add 1.
    int64_t most =
        std::min<int64_t>(INT16_MAX, INT32_MAX / (room * -INT8_MIN)) - 1;
    Expr peak = floatOf(reduceLanes(peaks, greater)), factor = most / peak;
    // Adding this rounds to an integer, and leaves it in the low bits.
    constexpr double kRound = 3 << (elementary::kMantissaBits - 1);
    // Each lane rounds its running total. They start apart, to round apart.
    llvm::SmallVector<float> starts;
    for (int64_t lane = 0; lane < lanes; ++lane)
      starts.push_back(static_cast<float>(2 * lane + 1 - lanes) /
                       static_cast<float>(2 * lanes));
    Expr start =
        emit.make<mlir::arith::ConstantOp>(emit.getF32VectorAttr(starts));
    fold(begin, end, lanes, start, [&](Expr at, Expr before) {
      Expr total = fma(row.load(at, lanes), factor, before);
      Expr step = bitsOf(total + kRound) - bitsOf(before + kRound);
      words.store(at, step.to(words.element));
      return total;
    });
    row.store(room - 1, peak * (1.0 / static_cast<double>(most)));
  }

  /// The vector of words that starts at element `first` of a row, which has no
  /// more than `end`.
  Expr along(Pointer row, int64_t first, int64_t end) const {
    Emitter &emit = row.address.emitter();
    if (first + lanes > end && !isStaged) {
      Pointer bits = row.as(emit.getIntegerType(8 * row.bytes()));
      Coordinates last{Fragment::of(emit.i64(first)), lanes};
      return last.load(bits, emit.i64(end), 0)
          .at(0)
          .bitcast(element)
          .to(emit.getF32Type());
    }
    if (isPaired)
      return block.packAlong(halves(row, first));
    if (!isDealt)
      return row.load(first, lanes).to(emit.getF32Type());
    int64_t odd = first % (2 * lanes);
    Expr pairs = (row + (first - odd)).as(emit.getI32Type()).load(0, lanes, 2);
    return elementary::floatOf(odd ? pairs & -0x10000 : pairs << 16);
  }

  /// Vector number `vector` of the words that go across `wordSteps` rows. Its
  /// columns are in whichever order is cheapest.
  Expr across(llvm::ArrayRef<Pointer> rows, int64_t vector, int64_t end) const {
    if (!isPaired)
      return along(rows.front(), vector * lanes, end);
    int64_t first = (vector & ~1) * lanes;
    auto source = [&](int64_t i) {
      return i % 2 * 2 * lanes + columnOf(vector & 1, i / 2);
    };
    return block.packAlong(
        shuffle(halves(rows[0], first), halves(rows[1], first), source));
  }

  Fragment inNaturalOrder(const Fragment &sums) const {
    if (!isPaired && !isDealt)
      return sums;
    llvm::SmallVector<int64_t> places(2 * lanes);
    for (int64_t place = 0; place < 2 * lanes; ++place)
      places[columnOf(place / lanes, place % lanes)] = place;
    auto merge = [&](unsigned row, unsigned at) {
      return shuffle(sums.at(row, at & ~1U), sums.at(row, at | 1),
                     [&](int64_t i) { return places[at % 2 * lanes + i]; });
    };
    return {sums.rows(), sums.columns(), merge};
  }

  Expr noSums(Emitter &emit) const {
    return (isInteger ? emit.i32(0) : emit.f32(0)).broadcast(lanes);
  }
  Expr multiplyAdd(Expr left, Expr right, Expr sums) const {
    return isPaired ? block.multiplyPairs(left, right, sums)
                    : fma(left, right, sums);
  }
  /// The f32 values of `sums` of a left operand's `row`.
  Expr valuesOf(Expr sums, Pointer row, int64_t room) const {
    return isInteger ? sums.to(row.element) * row.load(room - 1) : sums;
  }

  Expr halves(Pointer row, int64_t first) const {
    mlir::Type i16 = row.address.emitter().getI16Type();
    return (isInteger ? row : row.as(i16)).load(first, 2 * lanes).to(i16);
  }
  /// Of two vectors `across`. x86 interleaves within each 128 bits.
  int64_t columnOf(int64_t vector, int64_t lane) const {
    return isDealt ? 2 * lane + vector : lane / 4 * 8 + vector * 4 + lane % 4;
  }
};

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_ROWFORMAT_H
