#include "Kernels/Gpu/Warp.h"

#include "Kernels/Gpu/Backend.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/NVGPU/IR/NVGPUDialect.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

/// The side of a square, and of the 2 x 2 squares that ldmatrix loads at once.
constexpr int64_t kSquare = 8;
constexpr int64_t kStep = 16;

/// How far a thread's `index`th column is from its first.
static int64_t columnOffset(int64_t index) {
  return index / 2 * kSquare + index % 2;
}

/// How many of `width` columns a thread holds.
static unsigned heldColumns(int64_t width) { return width / 4; }

/// The columns `index` and `index + 1`, which are neighbours, as one vector.
static Expr pairAt(const Tile &tile, unsigned row, unsigned index) {
  Expr first = tile.at(row, index);
  return first.emitter().make<vector::FromElementsOp>(
      withLanes(first.type(), 2), ValueRange{first, tile.at(row, index + 1)});
}

static Expr shuffle(Expr value, Expr lane, mlir::gpu::ShuffleMode mode) {
  Emitter &emit = value.emitter();
  return emit.wrap(
      mlir::gpu::ShuffleOp::create(emit, value.value(), lane.value(),
                                   emit.i32(kWarpSize).value(), mode)
          .getShuffleResult());
}

Warp::Warp(Expr thread, int64_t rows, Type type)
    : emit(thread.emitter()), lane(thread % kWarpSize),
      firstRow(thread / kWarpSize * rows), rowCount(rows), type(type) {}

Coordinates Warp::rows(Expr first) const {
  Expr own = first + row();
  return {Tile(rowCount / kSquare, 1, [&](unsigned index, unsigned) {
    return own + index * kSquare;
  })};
}

Coordinates Warp::columns(int64_t width) const {
  Expr own = column();
  return {Tile(1, heldColumns(width), [&](unsigned, unsigned index) {
    return own + columnOffset(index);
  })};
}

Tile Warp::zeros(int64_t width) const {
  return Tile::filled(rowCount / kSquare,
                      heldColumns(llvm::divideCeilSigned(width, kStep) * kStep),
                      emit.f32(0));
}

Expr Warp::reduceAcrossThreads(Expr value, Combiner combine) const {
  for (int64_t distance : {1, 2})
    value = combine(
        value, shuffle(value, emit.i32(distance), mlir::gpu::ShuffleMode::XOR));
  return value;
}

Expr ThreadLayout::exp2(Expr x, double factor) const {
  return x.emitter().make<math::Exp2Op>((x * factor).value());
}

Expr ThreadLayout::log(Expr x) const {
  return x.emitter().make<math::LogOp>(x.value());
}

Expr ThreadLayout::reciprocal(Expr x) const {
  return x.emitter().make<NVVM::RcpApproxFtzF32Op>(x.type(), x.value());
}

//===----------------------------------------------------------------------===//
// Products on tensor cores
//===----------------------------------------------------------------------===//

namespace {

/// A tile of sums as the 16 x 8 fragments that mma.sync updates.
class Fragments {
public:
  explicit Fragments(const Tile &tile)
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

  /// Adds `left * right` to the 16 columns from `first` on. `left` has one
  /// 16 x 16 operand for each 16 rows, and `right` is two of 16 x 8.
  void add(ArrayRef<Value> left, Value right, int64_t first) {
    for (int64_t half = 0; half < 2; ++half) {
      Value operand = vector::ExtractStridedSliceOp::create(
          emit, right, ArrayRef<int64_t>{2 * half}, ArrayRef<int64_t>{2},
          ArrayRef<int64_t>{1});
      for (auto [index, rowOperand] : llvm::enumerate(left)) {
        Value &sum = sums[index * (columns / 2) + first / kSquare + half];
        sum =
            nvgpu::MmaSyncOp::create(emit, rowOperand, operand, sum,
                                     ArrayRef<int64_t>{kStep, kSquare, kStep});
      }
    }
  }

  Tile tile() const {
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

} // namespace

/// Loads four squares. Each lane points to one of their rows, in order.
static Value loadSquares(Pointer row, bool transpose) {
  Emitter &emit = row.address.emitter();
  return nvgpu::LdMatrixOp::create(
      emit, VectorType::get({4, 2}, row.element), asMemRef(row),
      ValueRange(emit.constant(emit.getIndexType(), 0).value()), transpose,
      /*numTiles=*/4);
}

Tile Warp::dotOnTensorCores(const SharedTile &queries,
                            const SharedTile &keys) const {
  // A left operand's squares go down and then across, and those of the keys
  // across and then down.
  auto ownQuery = queries.place(firstRow + (lane & 15), (lane >> 4) * kSquare);
  auto ownKey = keys.place((lane >> 4) * kSquare + (lane & 7), lane & kSquare);
  Fragments products(zeros(keys.rows()));
  for (int64_t depth = 0; depth < keys.width(); depth += kStep) {
    SmallVector<Value> left;
    for (int64_t row = 0; row < rowCount; row += kStep)
      left.push_back(loadSquares(queries.at(ownQuery, row, depth), false));
    for (int64_t key = 0; key < keys.rows(); key += kStep)
      products.add(left, loadSquares(keys.at(ownKey, key, depth), false), key);
  }
  return products.tile();
}

Tile Warp::addOnTensorCores(const Tile &accumulator, const Tile &weights,
                            const SharedTile &values) const {
  auto own = values.place(lane & 15, (lane >> 4) * kSquare);
  Fragments sums(accumulator);
  for (int64_t key = 0; key < values.rows(); key += kStep) {
    SmallVector<Value> left;
    for (unsigned row = 0; row < weights.rows(); row += 2) {
      Value operand = ub::PoisonOp::create(emit, VectorType::get({4, 2}, type));
      for (unsigned square = 0; square < 4; ++square) {
        Expr pair = pairAt(weights, row + square % 2,
                           heldColumns(key) + square / 2 * 2);
        operand = vector::InsertOp::create(emit, pair.to(type).value(), operand,
                                           int64_t{square});
      }
      left.push_back(operand);
    }
    for (int64_t column = 0; column < values.width(); column += kStep)
      sums.add(left, loadSquares(values.at(own, key, column), true), column);
  }
  return sums.tile();
}

//===----------------------------------------------------------------------===//
// Products in f32
//===----------------------------------------------------------------------===//

Tile Warp::dotWithFmas(const SharedTile &queries,
                       const SharedTile &keys) const {
  constexpr int64_t kDepth = 4;
  auto loadChunk = [](Pointer chunk) {
    return chunk.load(0, kDepth, kDepth * sizeof(float));
  };
  Tile zero = zeros(keys.rows());
  auto addChunk = [&](Expr depth, const Exprs &carried) {
    auto ownQuery = queries.place(row(), depth);
    std::array ownKeys = {keys.place(column(), depth),
                          keys.place(column() + 1, depth)};
    Tile left(zero.rows(), 1, [&](unsigned row, unsigned) {
      return loadChunk(queries.at(ownQuery, row * kSquare));
    });
    Tile right(1, zero.columns(), [&](unsigned, unsigned index) {
      return loadChunk(keys.at(ownKeys[index % 2], index / 2 * kSquare));
    });
    auto add = [](Expr sum, Expr query, Expr key) {
      for (int64_t i = 0; i < kDepth; ++i)
        sum = fma(query.lane(i), key.lane(i), sum);
      return sum;
    };
    return map(add, zero.with(carried), left, right).values();
  };
  return zero.with(
      emit.loop(emit.i32(0), keys.width(), kDepth, zero.values(), addChunk));
}

/// `weights * values`, for `width` columns. The four threads of a row take
/// turns to hand their weights to the others.
Tile Warp::weighWithFmas(const Tile &weights, const SharedTile &values,
                         int64_t firstColumn, int64_t width) const {
  Tile zero = zeros(width);
  auto addTurn = [&](Expr turn, const Exprs &carried) {
    Tile sums = zero.with(carried);
    std::array own = {values.place(turn * 2, column()),
                      values.place(turn * 2 + 1, column())};
    Expr holder = (lane & ~3) | turn;
    for (unsigned key = 0; key < weights.columns(); ++key) {
      Tile left(weights.rows(), 1, [&](unsigned row, unsigned) {
        return shuffle(weights.at(row, key), holder,
                       mlir::gpu::ShuffleMode::IDX);
      });
      Expr pair;
      Tile right(1, zero.columns(), [&](unsigned, unsigned index) {
        if (index % 2 == 0)
          pair = values
                     .at(own[key % 2], key / 2 * kSquare,
                         firstColumn + columnOffset(index))
                     .load(0, 2, 2 * sizeof(float));
        return pair.lane(index % 2);
      });
      sums = map([](Expr a, Expr b, Expr c) { return fma(a, b, c); }, left,
                 right, sums);
    }
    return sums.values();
  };
  return zero.with(emit.loop(emit.i32(0), 4, 1, zero.values(), addTurn));
}

Tile Warp::dot(const SharedTile &queries, const SharedTile &keys) const {
  return usesTensorCores() ? dotOnTensorCores(queries, keys)
                           : dotWithFmas(queries, keys);
}

Tile Warp::rescale(const Tile &accumulator, const Tile &correction) const {
  Expr changes = emit.boolean(false);
  for (Expr factor : correction.values())
    changes = changes | (factor != 1);
  return accumulator.with(emit.choose(
      emit.make<NVVM::VoteSyncOp>(emit.getI1Type(), emit.i32(-1), changes,
                                  NVVM::VoteSyncKind::any),
      [&] { return (accumulator * correction).values(); },
      [&] { return accumulator.values(); }));
}

Tile Warp::accumulate(const Tile &accumulator, const Tile &weights,
                      const SharedTile &values) const {
  if (usesTensorCores())
    return addOnTensorCores(accumulator, weights, values);
  // Summing a tile of keys apart from the rest keeps the rounding error of long
  // rows small. Registers allow that for so many columns at a time.
  constexpr int64_t kWidth = 64;
  SmallVector<Tile> parts;
  for (int64_t first = 0; first < values.width(); first += kWidth)
    parts.push_back(weighWithFmas(weights, values, first,
                                  std::min(kWidth, values.width() - first)));
  return {accumulator.rows(), accumulator.columns(),
          [&](unsigned row, unsigned index) {
            unsigned held = heldColumns(kWidth);
            return accumulator.at(row, index) +
                   parts[index / held].at(row, index % held);
          }};
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

void Warp::stage(const Tile &tile, const SharedTile &target) const {
  auto own = target.place(row(), column());
  unsigned pairBytes = target.element().getIntOrFloatBitWidth() / 4;
  for (unsigned row = 0; row < tile.rows(); ++row)
    for (unsigned index = 0; index < tile.columns(); index += 2)
      target.at(own, row * kSquare, columnOffset(index))
          .store(0, pairAt(tile, row, index).to(target.element()), pairBytes);
}

// The four threads of a row cover a 32-byte sector, so f32 needs no staging.
// They move pairs, unless an odd width leaves those misaligned.
static int64_t accessLanes(int64_t width) { return width % 2 == 0 ? 2 : 1; }

Tile Warp::load(const Rows &source, int64_t width, Expr first, Expr end) const {
  int64_t lanes = accessLanes(width);
  Tile tokens = rows(first).indices;
  Pointer from;
  Expr loaded;
  auto element = [&](unsigned row, unsigned index) {
    // What does not exist is never stored, so any element can stand for it.
    if (index == 0)
      from = source[min(tokens.at(row), end - 1)];
    if (index % lanes == 0) {
      int64_t offset = columnOffset(index);
      Pointer place = offset + kSquare <= width
                          ? from + column() + offset
                          : from + min(column() + offset, width - lanes);
      loaded = place.load(0, lanes, lanes * sizeof(float));
    }
    return lanes == 1 ? loaded : loaded.lane(index % 2);
  };
  return {tokens.rows(), zeros(width).columns(), element};
}

void Warp::store(const Tile &tile, const Rows &target, int64_t width,
                 Expr first, Expr end) const {
  int64_t lanes = accessLanes(width);
  Tile tokens = rows(first).indices;
  for (unsigned row = 0; row < tile.rows(); ++row) {
    emit.when(tokens.at(row) < end, [&] {
      Pointer to = target[tokens.at(row)] + column();
      for (unsigned index = 0; columnOffset(index) < width; index += lanes) {
        int64_t offset = columnOffset(index);
        auto put = [&] {
          to.store(offset,
                   lanes == 1 ? tile.at(row, index) : pairAt(tile, row, index),
                   lanes * sizeof(float));
        };
        if (offset + kSquare <= width)
          put();
        else
          emit.when(column() < width - offset, put);
      }
    });
  }
}

} // namespace meshattn::kernels::gpu
