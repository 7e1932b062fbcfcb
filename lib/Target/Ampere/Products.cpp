#include "Target/Ampere/Products.h"

#include "Target/Gpu/InlinePtx.h"
#include "Target/Gpu/Threads.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/NVGPU/IR/NVGPUDialect.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace meshattn::kernels::gpu {
namespace {

/// Neighbours that are aligned as one.
Expr loadAligned(Pointer first, int64_t lanes) {
  return first.load(0, lanes, lanes * bytesOf(first.element));
}

/// The strip of a warp that has all `total`.
Strip whole(Emitter &emit, int64_t total) {
  return {emit.i32(0), total, total, 1, 0};
}

//===----------------------------------------------------------------------===//
// On tensor cores
//===----------------------------------------------------------------------===//

/// Gives the squares of a factor from a warp's `index`th row or column and from
/// a depth on, each as an i32. A left factor's four go along the strip and then
/// deeper. A right one's go the other way round, and a narrow strip has two.
using Squares = std::function<Exprs(int64_t index, int64_t depth)>;

/// Eight lanes point to the rows of each square. If the tile's elements are
/// `pairs` of the strips' own, a square is a whole step across.
Squares loadSquares(const Patch &patch, const Factor &factor, bool isLeft,
                    const Strip &deep, bool pairs = false) {
  const Strip &strip = isLeft ? patch.rowStrip : patch.columnStrip;
  bool rowsAreDepth = isLeft == factor.isTransposed;
  int64_t count = strip.count == kSquare ? 2 : 4;
  Expr lane = count == 2 ? patch.lane & 15 : patch.lane;
  // In memory, only a transposed factor's squares go across and then down.
  Expr later = (lane >> 4) * kSquare;
  Expr row = factor.isTransposed ? later + (lane & 7) : lane & 15;
  Expr column = factor.isTransposed ? lane & kSquare : later;
  Strip down = rowsAreDepth ? deep : strip, along = rowsAreDepth ? strip : deep;
  auto own = factor.tile.place(down.first + row,
                               pairs ? (along.first >> 1) + column * along.ways
                                     : along.first + column);
  return [=, tile = factor.tile](int64_t index, int64_t depth) -> Exprs {
    Pointer first = tile.at(own, down.offset(rowsAreDepth ? depth : index),
                            along.offset(rowsAreDepth ? index : depth));
    return loadMatrices(first, count, rowsAreDepth);
  };
}

constexpr int32_t kBothHalves = 0x10001;

/// The even or the odd i8 of a word, as two numbers of `type`. Under the
/// exponent whose last place is 1, a byte's low bits and its sign each make a
/// number, and their difference is its value.
Expr widenIntegers(Expr word, bool odd, Type type) {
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
  return (number(0x7f) - number(0x80)).bitcast(word.type());
}

/// Likewise for fp8. With its point moved to the place of `type`'s, a number is
/// too small by the difference of the two biases, subnormal or not. NaN would
/// come out as 480, so that alone is made to overflow, and is then multiplied
/// by zero.
Expr widenFloats(Expr word, bool odd, Type type) {
  int shift = type.isBF16() ? 4 : 1;
  double bias = type.isBF16() ? 0x1p120 : 0x1p8;
  Expr high = odd ? word : word << 8;
  Expr signs = high & static_cast<int32_t>(0x8000U * kBothHalves);
  Expr magnitudes = (high >> shift) & ((0x7f00 >> shift) * kBothHalves);
  Expr values = (signs | magnitudes).bitcast(withLanes(type, 2)) * bias;
  return fma(values * (bias * 35 / 64), 0, values).bitcast(word.type());
}

Expr widenBytes(Expr word, bool odd, Type from, Type to) {
  return (from.isInteger() ? widenIntegers : widenFloats)(word, odd, to);
}

/// For a right factor of bytes, of which one ldmatrix brings twice as many.
Squares widenSquares(const Patch &patch, const Factor &factor,
                     const Strip &deep) {

  Squares load = loadSquares(
      patch, transposed(factor.tile.as(factor.type), factor.isTransposed),
      /*isLeft=*/false, deep, /*pairs=*/true);
  std::map<std::pair<int64_t, int64_t>, Exprs> loaded;
  return [=](int64_t index, int64_t depth) mutable -> Exprs {
    int64_t &along = factor.isTransposed ? depth : index;
    int64_t half = along / kStep % 2;
    along = along / (2 * kStep) * kStep;
    Exprs &both = loaded[{index, depth}];
    if (both.empty())
      both = load(index, depth);
    auto widen = [&](int64_t square, bool odd) {
      return widenBytes(both[square], odd, factor.tile.element, factor.type);
    };
    if (factor.isTransposed)
      return {widen(half, false), widen(half, true), widen(half + 2, false),
              widen(half + 2, true)};
    return {widen(2 * half, false), widen(2 * half + 1, false),
            widen(2 * half, true), widen(2 * half + 1, true)};
  };
}

/// Takes columns 0 1 2 3 to 0 2 1 3, the even and then the odd ones, and back.
Fragment swapMiddleColumns(const Fragment &tile) {
  return {tile.rows(), tile.columns(), [&](unsigned row, unsigned column) {
            return tile.at(row,
                           column / 4 * 4 + column % 2 * 2 + column / 2 % 2);
          }};
}

Value operandOf(ArrayRef<Expr> squares, Type type) {
  Emitter &emit = squares[0].emitter();
  Value operand = ub::PoisonOp::create(
      emit, VectorType::get({std::ssize(squares), 2}, type));
  for (int64_t index : llvm::seq(std::ssize(squares)))
    operand = vector::InsertOp::create(
        emit, squares[index].bitcast(withLanes(type, 2)).value(), operand,
        index);
  return operand;
}

/// One mma.sync adds to 16 x 8 of the sums, of which a thread holds 2 x 2.
Fragment addOnTensorCores(const Fragment &sum, const Squares &left,
                          const Squares &right, Type type, int64_t fullDepth) {
  Emitter &emit = sum.at(0).emitter();
  int64_t down = sum.rows() / 2, across = sum.columns() / 2;
  SmallVector<Value> blocks;
  for (unsigned row = 0; row < sum.rows(); row += 2)
    for (unsigned column = 0; column < sum.columns(); column += 2)
      blocks.push_back(vector::FromElementsOp::create(
          emit, VectorType::get({2, 2}, emit.getF32Type()),
          ValueRange{sum.at(row, column), sum.at(row, column + 1),
                     sum.at(row + 1, column), sum.at(row + 1, column + 1)}));
  for (int64_t depth = 0; depth < fullDepth; depth += kStep) {
    auto rows = llvm::map_to_vector(llvm::seq(down), [&](int64_t row) {
      return operandOf(left(row * kStep, depth), type);
    });
    Exprs squares;
    for (int64_t column = 0; column < across; ++column) {
      if (column % 2 == 0)
        squares = right(column * kSquare, depth);
      Value operand =
          operandOf(ArrayRef(squares).slice(column % 2 * 2, 2), type);
      for (int64_t row = 0; row < down; ++row) {
        Value &block = blocks[row * across + column];
        block =
            nvgpu::MmaSyncOp::create(emit, rows[row], operand, block,
                                     ArrayRef<int64_t>{kStep, kSquare, kStep});
      }
    }
  }
  return {sum.rows(), sum.columns(), [&](unsigned row, unsigned column) {
            return emit.make<vector::ExtractOp>(
                blocks[row / 2 * across + column / 2],
                ArrayRef<int64_t>{row % 2, column % 2});
          }};
}

//===----------------------------------------------------------------------===//
// With FMAs
//===----------------------------------------------------------------------===//

/// A step of the sums takes one 16-byte chunk of a row.
constexpr unsigned kChunk = 4;

Expr loadChunk(Pointer chunk) {
  return loadAligned(chunk, kChunk).to(chunk.address.emitter().getF32Type());
}

/// A factor's values in this thread's rows, for a chunk of depth.
Fragment loadLeft(const Patch &patch, const Factor &factor, Expr depth) {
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
Fragment loadRight(const Patch &patch, Part part, const Factor &factor,
                   Expr depth) {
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

Fragment multiplyWithFmas(const Patch &patch, Part part, const Factor &left,
                          const Factor &right, const Strip &deep) {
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
  auto sumOver = [&](Expr begin, Operand end) {
    return zero.with(emit.loop(begin, end, kChunk, zero.values(), addChunk));
  };
  int64_t size = deep.total,
          chain = deep.ways > 1 ? kStep : longestChain(right.type, size);
  if (chain == size)
    return sumOver(emit.i32(0), size);
  return fold(deep.first, size, chain * deep.ways, zero,
              [&](Expr first, const Fragment &sums) {
                return sums +
                       sumOver(first, min(first + chain, emit.i32(size)));
              });
}

/// What lane `holder` has in one column of `left`.
Fragment columnOfLane(const Fragment &left, unsigned index, Expr holder) {
  return {left.rows(), 1, [&](unsigned row, unsigned) {
            return valueOfLane(left.at(row, index), holder);
          }};
}

/// The four threads of a row take turns to hand their values to the others.
/// `right` is to be transposed.
Fragment multiplyByRows(const Patch &patch, const Fragment &left,
                        const SharedTile &right, const Strip &deep) {
  Emitter &emit = patch.lane.emitter();
  Fragment zero = patch.zeros();
  auto addTurn = [&](Expr turn, Fragment sums) {
    Expr depth = deep.first + turn * 2, holder = (patch.lane & ~3) | turn;
    std::array own = {right.place(patch.column(), depth),
                      right.place(patch.column() + 1, depth)};
    Fragment chain = zero;
    for (unsigned index = 0; index < left.columns(); index += 2) {
      Fragment pairs(1, zero.columns(), [&](unsigned, unsigned column) {
        return loadAligned(right.at(own[column % 2],
                                    patch.columnOffset(column / 2 * 2),
                                    deep.offset(index / 2 * kSquare)),
                           2)
            .to(emit.getF32Type());
      });
      for (unsigned step : {0, 1})
        chain = multiplyAdd(
            columnOfLane(left, index + step, holder),
            map([&](Expr pair) { return pair.lane(step); }, pairs), chain);
      if ((index + 2) % kStep == 0 || index + 2 == left.columns())
        sums = sums + std::exchange(chain, zero);
    }
    return sums;
  };
  Fragment sums = fold(emit.i32(0), 4, 1, zero, addTurn);
  keepLastLoopRolled(emit);
  return sums;
}

/// Likewise for either kind of right factor.
Fragment multiplyWithFmas(const Patch &patch, Part part, const Fragment &left,
                          const Factor &factor, const Strip &deep) {
  if (factor.isTransposed)
    return multiplyByRows(patch, left, factor.tile, deep);
  const SharedTile &right = factor.tile;
  Emitter &emit = patch.lane.emitter();
  Fragment zero = Fragment::filled(left.rows(), part.count, emit.f32(0));
  auto addTurn = [&](Expr turn, const Exprs &carried) {
    Fragment sums = zero.with(carried);
    std::array own = {right.place(turn * 2, patch.column()),
                      right.place(turn * 2 + 1, patch.column())};
    Expr holder = (patch.lane & ~3) | turn;
    for (unsigned index = 0; index < left.columns(); ++index) {
      Fragment rows = columnOfLane(left, index, holder);
      Fragment columns =
          loadRow(patch, part, right, own[index % 2], index / 2 * kSquare);
      sums = multiplyAdd(rows, columns, sums);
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

Fragment multiplyOver(const Patch &patch, const LeftFactor &left,
                      const Factor &right, const Strip &deep,
                      const std::optional<Fragment> &sum) {
  Fragment earlier = sum ? *sum : patch.zeros();
  if (right.type.isF32()) {
    auto product = [&](Part part) {
      return std::visit(
          [&](const auto &own) {
            return multiplyWithFmas(patch, part, own, right, deep);
          },
          left);
    };
    return sum ? addInParts(earlier, product) : product({0, earlier.columns()});
  }
  Squares rows = [&](int64_t row, int64_t depth) {
    return squaresOf(std::get<Fragment>(left), right.type, row, depth);
  };
  if (const auto *shared = std::get_if<Factor>(&left))
    rows = loadSquares(patch, *shared, /*isLeft=*/true, deep);
  bool widens = right.type != right.tile.element;
  auto reorder = [&](const Fragment &tile) {
    return patch.columnStrip.span == kStep ? swapMiddleColumns(tile) : tile;
  };
  return reorder(addOnTensorCores(
      reorder(earlier), rows,
      widens ? widenSquares(patch, right, deep)
             : loadSquares(patch, right, /*isLeft=*/false, deep),
      right.type, deep.count));
}

} // namespace

Fragment multiply(const Patch &patch, const LeftFactor &left,
                  const Factor &right, const std::optional<Fragment> &sum) {
  return multiplyOver(patch, left, right,
                      whole(patch.lane.emitter(), right.rows()), sum);
}

Fragment multiplyShare(const Patch &patch, const LeftFactor &left,
                       const Factor &right, const Strip &depth) {
  return multiplyOver(patch, left, right, depth, {});
}

void Shares::put(Team team, const Fragment &share) const {
  Pointer own = start.as(share.at(0).type()) + team.thread * kChunk;
  ArrayRef<Expr> values = share.values();
  for (size_t first = 0; first < values.size(); first += kChunk)
    own.store(first * team.size, join(values.slice(first, kChunk)),
              kChunkBytes);
}

Fragment Shares::total(Team team, const Patch &patch) const {
  Fragment like = patch.zeros();
  int64_t threads = team.size / ways;
  Pointer own = start.as(like.at(0).type()) + team.thread % threads * kChunk;
  Exprs sums(like.values().size());
  for (size_t first = 0; first < sums.size(); first += kChunk)
    for (int64_t way = 0; way < ways; ++way) {
      Expr chunk =
          loadChunk(own + (first * team.size + way * threads * kChunk));
      for (unsigned lane = 0; lane < kChunk; ++lane) {
        Expr &sum = sums[first + lane];
        sum = way == 0 ? chunk.lane(lane) : sum + chunk.lane(lane);
      }
    }
  return like.with(sums);
}

LeftFactor keep(const Patch &patch, const SharedTile &tile, Type rightElement) {
  const Strip &deep = patch.columnStrip;
  if (tile.element.isF32() && deep.ways == 1)
    return tile;
  if (tile.element.isF32()) {
    auto own = tile.place(patch.row(), patch.column());
    Fragment like = patch.zeros(), loaded;
    return Fragment(like.rows(), like.columns(),
                    [&](unsigned row, unsigned column) {
                      if (column == 0)
                        loaded = loadRow(patch, {0, like.columns()}, tile, own,
                                         patch.rowOffset(row));
                      return loaded.at(0, column);
                    });
  }
  Squares load = loadSquares(patch, tile, /*isLeft=*/true, deep);
  auto own = tile.place(patch.row(), patch.inFours().column());
  if (rightElement != tile.element)
    load = [&](int64_t first, int64_t depth) {
      Expr four;
      Fragment values(2, 4, [&](unsigned row, unsigned column) {
        if (column == 0)
          four =
              loadAligned(tile.at(own, patch.rowOffset(first / kSquare + row),
                                  deep.offset(depth)),
                          4);
        return four.lane(column);
      });
      return squaresOf(swapMiddleColumns(values), tile.element, 0, 0);
    };
  SmallVector<Exprs> blocks;
  for (int64_t row = 0; row < patch.rowStrip.count; row += kStep)
    for (int64_t depth = 0; depth < deep.count; depth += kStep)
      blocks.push_back(load(row, depth));
  unsigned across = deep.count / kStep;
  return Fragment(
      patch.rowStrip.count / kSquare, 2 * across,
      [&](unsigned row, unsigned pair) {
        return blocks[row / 2 * across + pair / 2][pair % 2 * 2 + row % 2];
      });
}

void widen(Team team, const SharedTile &source, const SharedTile &target) {
  SharedTile::Chunks own = source.chunksOf(team);
  Type i32 = own.row.type();
  for (int64_t down = 0; down < source.rows; down += own.rowStep) {
    // A place moves down only by eights.
    int64_t rest = down % kSquare;
    auto from = source.place(own.row + rest, own.column);
    auto to = target.place(own.row + rest, own.column);
    for (int64_t across = 0; across < source.width; across += own.columnStep) {
      Expr words = loadAligned(source.at(from, down - rest, across).as(i32), 4);
      for (bool odd : {false, true}) {
        Exprs pairs = llvm::map_to_vector(llvm::seq(4), [&](int index) {
          return widenBytes(words.lane(index), odd, source.element,
                            target.element);
        });
        target.at(to, down - rest, across + (odd ? kSquare : 0))
            .store(0, join(pairs), kChunkBytes);
      }
    }
  }
}

Patch patchFor(const Patch &patch, Type element, Type type) {
  return element == type || type.isF32() ? patch : patch.inFours();
}

} // namespace meshattn::kernels::gpu
