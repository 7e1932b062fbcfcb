#include "Target/Ampere/Products.h"

#include "Target/Gpu/Entry.h"
#include "Target/Gpu/InlinePtx.h"
#include "Target/Gpu/Warp.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/NVGPU/IR/NVGPUDialect.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace meshattn::kernels::gpu {
namespace {

/// The length of the sums in a product.
int64_t depthOf(Factor left) {
  return left.isTransposed ? left.tile.rows() : left.tile.width();
}

//===----------------------------------------------------------------------===//
// On tensor cores
//===----------------------------------------------------------------------===//

/// A tile of sums as the 16 x 8 fragments that mma.sync updates.
class Fragments {
public:
  explicit Fragments(const Fragment &tile)
      : emit(tile.at(0).emitter()), rows(tile.rows()), columns(tile.columns()) {
    auto type = VectorType::get({2, 2}, emit.getF32Type());
    for (unsigned row = 0; row < rows; row += 2)
      for (unsigned column = 0; column < columns; column += 2)
        sums.push_back(vector::FromElementsOp::create(
            emit, type,
            ValueRange{tile.at(row, column), tile.at(row, column + 1),
                       tile.at(row + 1, column),
                       tile.at(row + 1, column + 1)}));
  }

  /// Adds `left * right` to the columns from `first` on. `left` has one 16 x 16
  /// operand for each 16 rows, and `right` is one or two of 16 x 8.
  void add(ArrayRef<Value> left, Value right, int64_t first) {
    int64_t halves = cast<VectorType>(right.getType()).getDimSize(0) / 2;
    for (int64_t half = 0; half < halves; ++half) {
      Value operand = emit.createOrFold<vector::ExtractStridedSliceOp>(
          right, ArrayRef<int64_t>{2 * half}, ArrayRef<int64_t>{2},
          ArrayRef<int64_t>{1});
      for (auto [index, rowOperand] : llvm::enumerate(left)) {
        Value &sum = sums[index * (columns / 2) + first / kSquare + half];
        sum =
            nvgpu::MmaSyncOp::create(emit, rowOperand, operand, sum,
                                     ArrayRef<int64_t>{kStep, kSquare, kStep});
      }
    }
  }

  Fragment tile() const {
    return {rows, columns, [&](unsigned row, unsigned column) {
              return emit.make<vector::ExtractOp>(
                  sums[row / 2 * (columns / 2) + column / 2],
                  ArrayRef<int64_t>{row % 2, column % 2});
            }};
  }

private:
  Emitter &emit;
  unsigned rows, columns;
  SmallVector<Value> sums;
};

/// The operand whose squares are these pairs.
Value operandOf(ArrayRef<Expr> pairs) {
  Emitter &emit = pairs[0].emitter();
  Value operand = ub::PoisonOp::create(
      emit, VectorType::get({std::ssize(pairs), 2}, pairs[0].elementType()));
  for (auto [square, pair] : llvm::enumerate(pairs))
    operand = vector::InsertOp::create(emit, pair.value(), operand,
                                       static_cast<int64_t>(square));
  return operand;
}

/// Loads a factor's operands, of four squares each, or two for a narrow strip.
/// Eight lanes point to the rows of each square. A left operand's squares go
/// along the strip and then deeper, and a right one's the other way round.
class Operands {
public:
  static Operands left(const Patch &patch, Factor factor) {
    return {factor, patch.rowStrip, patch.lane, factor.isTransposed};
  }
  static Operands right(const Patch &patch, Factor factor) {
    Expr lane = patch.lane;
    if (patch.columnStrip.count == kSquare)
      lane = lane & 15;
    return {factor, patch.columnStrip, lane, !factor.isTransposed};
  }

  /// The operand that starts at the strip's `index`th row or column.
  Value load(int64_t index, int64_t depth) const {
    Emitter &emit = own.offset.emitter();
    int64_t offset = strip.offset(index);
    Pointer row = rowsAreDepth ? tile.at(own, depth, offset)
                               : tile.at(own, offset, depth);
    int64_t squares = strip.count == kSquare ? 2 : 4;
    Value words = NVVM::LdMatrixOp::create(
        emit,
        LLVM::LLVMStructType::getLiteral(
            emit.getContext(), SmallVector<Type>(squares, emit.getI32Type())),
        row.address, squares,
        rowsAreDepth ? NVVM::MMALayout::col : NVVM::MMALayout::row,
        emit.getAttr<NVVM::LdStMatrixShapeAttr>(kSquare, kSquare),
        NVVM::LdStMatrixEltType::B16);
    Exprs pairs;
    for (int64_t square : llvm::seq(squares))
      pairs.push_back(emit.wrap(LLVM::BitcastOp::create(
          emit, withLanes(row.element, 2),
          LLVM::ExtractValueOp::create(emit, words, square))));
    return operandOf(pairs);
  }

private:
  Operands(Factor factor, const Strip &strip, Expr lane, bool rowsAreDepth)
      : tile(factor.tile), strip(strip), rowsAreDepth(rowsAreDepth) {
    // In memory, then, only a transposed factor's go across and then down.
    Expr later = (lane >> 4) * kSquare;
    Expr row = factor.isTransposed ? later + (lane & 7) : lane & 15;
    Expr column = factor.isTransposed ? lane & kSquare : later;
    own = rowsAreDepth ? tile.place(row, strip.first + column)
                       : tile.place(strip.first + row, column);
  }

  const SharedTile &tile;
  Strip strip;
  bool rowsAreDepth;
  SharedTile::Place own;
};

/// The even or the odd bytes of a word, as two numbers of `type`. Under the
/// exponent whose last place is 1, a byte's low bits and its sign each make a
/// number, and their difference is its value.
Expr widenBytes(Expr word, bool odd, Type type) {
  constexpr int32_t kBothHalves = 0x10001;
  int32_t exponent = (type.isBF16() ? 0x4300 : 0x6400) * kBothHalves;
  Expr bytes = odd ? word >> 8 : word;
  auto number = [&](int32_t bits) {
    // LLVM would make two instructions of (bytes & bits) | exponent.
    Emitter &emit = word.emitter();
    return inlinePtx(
               emit, "lop3.b32 $0, $1, $2, $3, 0xea;", word.type(),
               {bytes, emit.i32(bits * kBothHalves), emit.i32(exponent)})[0]
        .bitcast(withLanes(type, 2));
  };
  return number(0x7f) - number(0x80);
}

/// The right operands of a tile of i8, of which one ldmatrix brings two.
class WidenedOperands {
public:
  WidenedOperands(const Patch &patch, Factor factor)
      : emit(patch.lane.emitter()), factor(factor),
        pairs(factor.tile.as(factor.type)),
        operands(Operands::right(patch, factor.isTransposed ? transposed(pairs)
                                                            : Factor(pairs))) {}

  Value load(int64_t index, int64_t depth) {
    int64_t &along = factor.isTransposed ? depth : index;
    int64_t half = along / kStep % 2;
    along = along / (2 * kStep) * kStep;
    Value &both = loaded[{index, depth}];
    if (!both)
      both = operands.load(index, depth);
    auto widen = [&](int64_t square, bool odd) {
      Expr word =
          emit.make<vector::ExtractOp>(both, square).bitcast(emit.getI32Type());
      return widenBytes(word, odd, factor.type);
    };
    if (factor.isTransposed)
      return operandOf({widen(half, false), widen(half, true),
                        widen(half + 2, false), widen(half + 2, true)});
    return operandOf({widen(2 * half, false), widen(2 * half + 1, false),
                      widen(2 * half, true), widen(2 * half + 1, true)});
  }

private:
  Emitter &emit;
  Factor factor;
  SharedTile pairs;
  Operands operands;
  llvm::DenseMap<std::pair<int64_t, int64_t>, Value> loaded;
};

/// Takes columns 0 1 2 3 to 0 2 1 3, the even and then the odd ones, and back.
Fragment swapMiddleColumns(const Fragment &tile) {
  return {tile.rows(), tile.columns(), [&](unsigned row, unsigned column) {
            return tile.at(row,
                           column / 4 * 4 + column % 2 * 2 + column / 2 % 2);
          }};
}

/// `left` gives the operand for a row of the patch and a depth.
Fragment addOnTensorCores(const Patch &patch, const Fragment &sum,
                          function_ref<Value(int64_t, int64_t)> left,
                          Factor right, int64_t fullDepth) {
  auto add = [&](const Fragment &earlier, auto &&columns) {
    Fragments sums(earlier);
    for (int64_t depth = 0; depth < fullDepth; depth += kStep) {
      SmallVector<Value> rows;
      for (int64_t row = 0; row < patch.rowStrip.count; row += kStep)
        rows.push_back(left(row, depth));
      for (int64_t first = 0; first < patch.columnStrip.count; first += kStep)
        sums.add(rows, columns.load(first, depth), first);
    }
    return sums.tile();
  };
  if (right.type == right.tile.element())
    return add(sum, Operands::right(patch, right));
  WidenedOperands columns(patch, right);
  return right.isTransposed
             ? add(sum, columns)
             : swapMiddleColumns(add(swapMiddleColumns(sum), columns));
}

/// Rounds the 16 x 16 values of `tile` from (`row`, `depth`) on to `type`.
Value operandOf(const Fragment &tile, Type type, int64_t row, int64_t depth) {
  Exprs pairs;
  for (unsigned square = 0; square < 4; ++square)
    pairs.push_back(pairAt(tile, row / kSquare + square % 2,
                           heldColumns(depth) + square / 2 * 2)
                        .to(type));
  return operandOf(pairs);
}

//===----------------------------------------------------------------------===//
// With FMAs
//===----------------------------------------------------------------------===//

/// A step of the sums takes one 16-byte chunk of a row.
constexpr unsigned kChunk = 4;

/// Neighbours that are aligned as one.
Expr loadAligned(Pointer first, int64_t lanes) {
  return first.load(0, lanes, lanes * bytesOf(first.element));
}

Expr loadChunk(Pointer chunk) {
  return loadAligned(chunk, kChunk).to(chunk.address.emitter().getF32Type());
}

/// A factor's values in this thread's rows, for a chunk of depth.
Fragment loadLeft(const Patch &patch, Factor factor, Expr depth) {
  const SharedTile &tile = factor.tile;
  Expr chunk;
  return {patch.zeros().rows(), kChunk, [&](unsigned row, unsigned step) {
            int64_t offset = patch.rowOffset(row);
            if (factor.isTransposed)
              return tile.at(tile.place(depth + step, patch.row()), 0, offset)
                  .load();
            if (step == 0)
              chunk =
                  loadChunk(tile.at(tile.place(patch.row(), depth), offset));
            return chunk.lane(step);
          }};
}

/// Some of the columns that a thread holds, by their index in its tile.
struct Part {
  unsigned first, count;
};

/// The values of one row of `tile`, which is `rows` past `own`.
Fragment loadRow(const Patch &patch, Part part, const SharedTile &tile,
                 SharedTile::Place own, int64_t rows = 0) {
  Expr pair;
  return {1, part.count, [&](unsigned, unsigned index) {
            if (index % 2 == 0)
              pair = loadAligned(
                  tile.at(own, rows, patch.columnOffset(part.first + index)),
                  2);
            return pair.lane(index % 2).to(pair.emitter().getF32Type());
          }};
}

/// A factor's values in this thread's columns, for a chunk of depth.
Fragment loadRight(const Patch &patch, Part part, Factor factor, Expr depth) {
  const SharedTile &tile = factor.tile;
  Fragment loaded;
  if (!factor.isTransposed)
    return {kChunk, part.count, [&](unsigned step, unsigned index) {
              if (index == 0)
                loaded = loadRow(patch, part, tile,
                                 tile.place(depth + step, patch.column()));
              return loaded.at(0, index);
            }};
  std::array own = {tile.place(patch.column(), depth),
                    tile.place(patch.column() + 1, depth)};
  loaded = Fragment(1, part.count, [&](unsigned, unsigned index) {
    return loadChunk(tile.at(own[index % 2],
                             patch.columnOffset(part.first + index / 2 * 2)));
  });
  return {kChunk, part.count, [&](unsigned step, unsigned index) {
            return loaded.at(0, index).lane(step);
          }};
}

Fragment multiplyWithFmas(const Patch &patch, Part part, Factor left,
                          Factor right) {
  Emitter &emit = patch.lane.emitter();
  Fragment zero =
      Fragment::filled(patch.zeros().rows(), part.count, emit.f32(0));
  auto addChunk = [&](Expr depth, const Exprs &carried) {
    Fragment sums = zero.with(carried);
    Fragment rows = loadLeft(patch, left, depth);
    Fragment columns = loadRight(patch, part, right, depth);
    auto add = [&](unsigned row, unsigned column) {
      Expr sum = sums.at(row, column);
      for (unsigned step = 0; step < kChunk; ++step)
        sum = fma(rows.at(row, step), columns.at(step, column), sum);
      return sum;
    };
    return Fragment(sums.rows(), sums.columns(), add).values();
  };
  return zero.with(
      emit.loop(emit.i32(0), depthOf(left), kChunk, zero.values(), addChunk));
}

/// The four threads of a row take turns to hand their values to the others.
Fragment multiplyWithFmas(const Patch &patch, Part part, const Fragment &left,
                          const SharedTile &right) {
  Emitter &emit = patch.lane.emitter();
  Fragment zero = Fragment::filled(left.rows(), part.count, emit.f32(0));
  auto addTurn = [&](Expr turn, const Exprs &carried) {
    Fragment sums = zero.with(carried);
    std::array own = {right.place(turn * 2, patch.column()),
                      right.place(turn * 2 + 1, patch.column())};
    Expr holder = (patch.lane & ~3) | turn;
    for (unsigned index = 0; index < left.columns(); ++index) {
      Fragment rows(left.rows(), 1, [&](unsigned row, unsigned) {
        return valueOfLane(left.at(row, index), holder);
      });
      Fragment columns =
          loadRow(patch, part, right, own[index % 2], index / 2 * kSquare);
      sums = map([](Expr a, Expr b, Expr c) { return fma(a, b, c); }, rows,
                 columns, sums);
    }
    return sums.values();
  };
  return zero.with(emit.loop(emit.i32(0), 4, 1, zero.values(), addTurn));
}

/// Summing a product apart from the rest keeps the rounding error of long sums
/// small. Registers allow that for 64 columns at a time.
Fragment addInParts(const Fragment &sum, function_ref<Fragment(Part)> product) {
  constexpr unsigned kHeld = heldColumns(64);
  SmallVector<Fragment> parts;
  for (unsigned first = 0; first < sum.columns(); first += kHeld)
    parts.push_back(product({first, std::min(kHeld, sum.columns() - first)}));
  return {sum.rows(), sum.columns(), [&](unsigned row, unsigned index) {
            return sum.at(row, index) +
                   parts[index / kHeld].at(row, index % kHeld);
          }};
}

} // namespace

Factor transposed(Factor factor) {
  factor.isTransposed = true;
  return factor;
}

KeptFactor::KeptFactor(const Patch &patch, const SharedTile &tile,
                       Type rightElement)
    : tile(tile) {
  if (tile.element().isF32())
    return;
  Operands plain = Operands::left(patch, tile);
  SharedTile::Place own = tile.place(patch.row(), (patch.lane & 3) * 4);
  auto inFours = [&](int64_t first, int64_t depth) {
    Expr four;
    Fragment values(2, 4, [&](unsigned row, unsigned column) {
      if (column == 0)
        four = loadAligned(
            tile.at(own, patch.rowOffset(first / kSquare + row), depth), 4);
      return four.lane(column);
    });
    return operandOf(swapMiddleColumns(values), tile.element(), 0, 0);
  };
  for (int64_t row = 0; row < patch.rowStrip.count; row += kStep) {
    SmallVector<Value> &strip = operands.emplace_back();
    for (int64_t depth = 0; depth < tile.width(); depth += kStep)
      strip.push_back(rightElement == tile.element() ? plain.load(row, depth)
                                                     : inFours(row, depth));
  }
}

Patch patchFor(const Patch &patch, Type element, Type type) {
  return element == type || type.isF32() ? patch : patch.inFours();
}

Fragment multiply(const Patch &patch, const KeptFactor &left, Factor right) {
  if (left.operands.empty())
    return multiply(patch, left.tile, right);
  auto kept = [&](int64_t row, int64_t depth) {
    return left.operands[row / kStep][depth / kStep];
  };
  return addOnTensorCores(patch, patch.zeros(), kept, right, left.tile.width());
}

Fragment multiply(const Patch &patch, Factor left, Factor right) {
  Fragment zero = patch.zeros();
  return left.tile.element().isF32()
             ? multiplyWithFmas(patch, {0, zero.columns()}, left, right)
             : accumulate(patch, zero, left, right);
}

Fragment accumulate(const Patch &patch, const Fragment &sum, Factor left,
                    Factor right) {
  if (left.tile.element().isF32())
    return addInParts(sum, [&](Part part) {
      return multiplyWithFmas(patch, part, left, right);
    });
  Operands rows = Operands::left(patch, left);
  auto load = [&](int64_t row, int64_t depth) { return rows.load(row, depth); };
  return addOnTensorCores(patch, sum, load, right, depthOf(left));
}

Fragment accumulate(const Patch &patch, const Fragment &sum,
                    const Fragment &left, Factor right) {
  if (right.type.isF32())
    return addInParts(sum, [&](Part part) {
      return multiplyWithFmas(patch, part, left, right.tile);
    });
  auto round = [&](int64_t row, int64_t depth) {
    return operandOf(left, right.type, row, depth);
  };
  return addOnTensorCores(patch, sum, round, right, right.tile.rows());
}

} // namespace meshattn::kernels::gpu
