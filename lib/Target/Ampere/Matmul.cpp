//===- Matmul.cpp - The matrix product on mma.sync or FMAs ----------------===//
//
// A block holds its tile's sums in registers, and slabs of A and B pass through
// a ring of stages in shared memory. With four stages:
//
//   products    slab i       slab i+1
//   cp.async    slab i+3     slab i+4
//
// One barrier stands between columns. It both publishes the stage that has
// filled and frees the one that was read. Slabs keep the orientation that they
// have in memory, since ldmatrix transposes for free.
//
//===----------------------------------------------------------------------===//

#include "Target/Ampere/Matmul.h"

#include "Target/Ampere/Products.h"
#include "Target/Gpu/Entry.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace meshattn::kernels::gpu {
namespace {

constexpr int64_t kMostStages = 4;
/// Blocks that run together then share both their rows and their columns in L2.
constexpr int64_t kBandTiles = 8;

/// The narrowest float that holds both operands exactly.
Type productType(const MatmulConfig &config) {
  Builder types(config.a.getContext());
  if (config.a.isInteger())
    return config.b.isInteger() ? types.getBF16Type() : config.b;
  return config.b.isInteger() || config.a == config.b ? config.a
                                                      : types.getF32Type();
}

struct Tiling {
  explicit Tiling(const MatmulConfig &config) : type(productType(config)) {
    if (config.fewRows) {
      // Narrow, for many blocks, and deep, for many bytes in flight.
      rows = kStep;
      columns = warps * kSquare;
      depth = 4 * kLineBytes / bytesOf(type);
      columnWarps = warps;
    } else if (type.isF32()) {
      warps = 8;
      columnWarps = 4;
    }
    while (bytes(config) > kMaxSharedBytes)
      --stages;
  }

  /// What an operand takes, whose slabs have `count` rows or columns.
  int64_t bytesFor(Type stored, int64_t count) const {
    return count * depth *
           (stages * bytesOf(stored) +
            (stored == type ? 0 : 2 * bytesOf(type)));
  }
  /// At the end the result takes the operands' place.
  int64_t bytes(const MatmulConfig &config) const {
    return std::max(bytesFor(config.a, rows) + bytesFor(config.b, columns),
                    rows * columns * bytesOf(config.out));
  }

  Type type;
  int64_t rows = 128, columns = 128, depth = 32;
  int64_t warps = 4, columnWarps = 2, stages = kMostStages;
};

/// The 16-byte chunks of a tile that one thread moves. Neighbouring threads
/// have neighbouring chunks, up to a line of them.
class Chunks {
public:
  Chunks(Team team, const SharedTile &tile)
      : width(kChunkBytes / bytesOf(tile.element())), tile(tile),
        inLine(std::min(tile.width() / width, kLineBytes / kChunkBytes)),
        rowStep(team.size / inLine), columnStep(inLine * width),
        row(team.thread / inLine), column(team.thread % inLine * width) {}

  /// Unrolled. `body` takes the distance from the thread's first chunk.
  void forEach(function_ref<void(int64_t rows, int64_t columns)> body) const {
    for (int64_t rows = 0; rows < tile.rows(); rows += rowStep)
      for (int64_t columns = 0; columns < tile.width(); columns += columnStep)
        body(rows, columns);
  }

  /// Rolled, for the rare paths. `body` takes a chunk in the tile, where it
  /// starts in `matrix`, and how many of its elements are within `rows` by
  /// `columns`. With none, it starts at the matrix's first.
  void forEachWithin(const Matrix &matrix, Expr rows, Expr columns,
                     function_ref<void(Pointer, Pointer, Expr)> body) const {
    Emitter &emit = row.emitter();
    Type i64 = emit.getI64Type();
    int64_t across = tile.width() / columnStep;
    emit.loop(emit.i32(0),
              llvm::divideCeilSigned(tile.rows(), rowStep) * across, 1,
              [&](Expr index) {
                Expr ownRow = row + index / across * rowStep;
                Expr ownColumn = column + index % across * columnStep;
                Expr count = select(ownRow < rows,
                                    min(max(columns - ownColumn, 0), width), 0);
                body(tile.at(tile.place(ownRow, ownColumn)),
                     matrix.at(select(count > 0, ownRow, 0).to(i64),
                               select(count > 0, ownColumn, 0).to(i64)),
                     count);
              });
    keepLastLoopRolled(emit);
  }

  /// In elements.
  int64_t width;
  const SharedTile &tile;
  int64_t inLine, rowStep, columnStep;
  /// The thread's first chunk.
  Expr row, column;
};

/// Whether each row of `matrix` is contiguous and starts a chunk.
Expr isAligned(const Matrix &matrix) {
  Emitter &emit = matrix.rowStride.emitter();
  Expr address = emit.make<LLVM::PtrToIntOp>(emit.getI64Type(),
                                             matrix.first.address.value());
  Expr bits = address | (matrix.rowStride * bytesOf(matrix.first.element));
  return (matrix.columnStride == 1) & ((bits & (kChunkBytes - 1)) == 0);
}

Expr vectorOf(ArrayRef<Expr> elements) {
  return elements[0].emitter().make<vector::FromElementsOp>(
      withLanes(elements[0].type(), std::ssize(elements)), unwrap(elements));
}

/// The elements of a chunk, as f32. Converting an integer is a slow
/// instruction, so a byte is set into the mantissa of 2^23 instead.
Exprs loadWidened(Pointer chunk) {
  Emitter &emit = chunk.address.emitter();
  Type f32 = emit.getF32Type();
  bool isInteger = chunk.element.isInteger();
  if (isInteger)
    chunk = chunk.as(emit.getI32Type());
  Expr loaded =
      chunk.load(0, kChunkBytes / bytesOf(chunk.element), kChunkBytes);
  Exprs elements;
  for (int64_t lane = 0; lane < loaded.lanes(); ++lane) {
    if (!isInteger) {
      elements.push_back(loaded.lane(lane).to(f32));
      continue;
    }
    Expr biased = loaded.lane(lane) ^ 0x80808080;
    for (int64_t shift = 0; shift < 32; shift += 8)
      elements.push_back(
          (((biased >> shift) & 0xff) | 0x4b000000).bitcast(f32) -
          (0x1p23 + 0x80));
  }
  return elements;
}

/// One operand's slabs on their way to the products.
class Stages {
public:
  /// `source` has `count` rows, of a tile's `capacity`, by `depth` columns. It
  /// is fastest if its depth is contiguous, or else with `isAcross` its rows.
  Stages(Team team, const Tiling &tiling, Pointer start, const Matrix &source,
         Expr count, int64_t capacity, Expr depth, bool isAcross)
      : emit(count.emitter()), team(team), tiling(tiling), start(start),
        source(source), count(count.to(emit.getI32Type())), depth(depth),
        capacity(capacity), isAcross(isAcross),
        aligned(isAligned(asStored(source))) {}

  /// Starts to copy a slab in, with zeros past the edges.
  void fetch(Expr slab) const;
  /// The slab in the products' type, once this thread's copies have arrived. It
  /// is whole after a barrier.
  SharedTile ready(Expr slab) const;

private:
  Matrix asStored(const Matrix &matrix) const {
    return isAcross ? matrix.transposed() : matrix;
  }
  int64_t slabBytes(Type type) const {
    return capacity * tiling.depth * bytesOf(type);
  }
  SharedTile tileAt(Pointer first, Type type, Expr index) const {
    return SharedTile::narrow(first + index * slabBytes(type), type,
                              isAcross ? tiling.depth : capacity,
                              isAcross ? capacity : tiling.depth);
  }
  SharedTile stageOf(Expr slab) const {
    return tileAt(start, source.first.element, slab % tiling.stages);
  }

  Emitter &emit;
  Team team;
  const Tiling &tiling;
  Pointer start;
  Matrix source;
  Expr count, depth;
  int64_t capacity;
  bool isAcross;
  Expr aligned;
};

void Stages::fetch(Expr slab) const {
  Type i64 = emit.getI64Type();
  Expr first = slab.to(i64) * tiling.depth;
  Expr steps = min(depth - first, tiling.depth).to(count.type());
  Expr rows = isAcross ? steps : count, columns = isAcross ? count : steps;
  Matrix from = asStored(source.from(0, first));
  SharedTile stage = stageOf(slab);
  Chunks chunks(team, stage);

  auto whole = [&] {
    SharedTile::Place own = stage.place(chunks.row, chunks.column);
    Pointer corner = from.at(chunks.row.to(i64), 0) + chunks.column;
    chunks.forEach([&](int64_t down, int64_t across) {
      startCopy(stage.at(own, down, across),
                corner + from.rowStride * down + across, std::nullopt);
    });
  };
  auto gather = [&](Pointer chunk, Pointer first, Expr present) {
    Exprs elements;
    for (int64_t i = 0; i < chunks.width; ++i)
      elements.push_back(
          select(i < present,
                 first.load(select(i < present, from.columnStride * i, 0)), 0));
    chunk.store(0, vectorOf(elements), kChunkBytes);
  };
  emit.when(aligned & (count == capacity) & (steps == tiling.depth), whole,
            [&] {
              emit.when(
                  aligned,
                  [&] { chunks.forEachWithin(from, rows, columns, startCopy); },
                  [&] { chunks.forEachWithin(from, rows, columns, gather); });
            });
}

// A thread widens the chunks that it copied itself, so that takes no barrier.
// Other warps may still be reading the last slab, so two tiles take turns.
SharedTile Stages::ready(Expr slab) const {
  SharedTile stage = stageOf(slab);
  if (stage.element() == tiling.type)
    return stage;
  SharedTile wide = tileAt(start + tiling.stages * slabBytes(stage.element()),
                           tiling.type, slab & 1);
  Chunks chunks(team, stage);
  int64_t width = kChunkBytes / bytesOf(tiling.type);
  chunks.forEach([&](int64_t down, int64_t across) {
    Exprs elements = loadWidened(
        stage.at(stage.place(chunks.row, chunks.column), down, across));
    for (int64_t first = 0; first < chunks.width; first += width)
      wide.at(wide.place(chunks.row, chunks.column), down, across + first)
          .store(
              0,
              vectorOf(ArrayRef(elements).slice(first, width)).to(tiling.type),
              kChunkBytes);
  });
  return wide;
}

Fragment multiplySlabs(const Entry &entry, const MatmulConfig &config,
                       const Tiling &tiling, Team team, const Patch &patch,
                       const MatmulTile &tile) {
  Emitter &emit = team.thread.emitter();
  Stages a(team, tiling, entry.scratch, tile.a, tile.rows, tiling.rows,
           tile.depth, config.aTransposed);
  Stages b(team, tiling, entry.scratch + tiling.bytesFor(config.a, tiling.rows),
           tile.b.transposed(), tile.columns, tiling.columns, tile.depth,
           !config.bTransposed);
  Expr slabs = ceilDiv(tile.depth, tiling.depth).to(emit.getI32Type());
  auto fetch = [&](Expr slab) {
    emit.when(slab < slabs, [&] {
      a.fetch(slab);
      b.fetch(slab);
    });
    commitCopies(emit);
  };
  int64_t ahead = tiling.stages - 1;
  emit.loop(emit.i32(0), ahead, 1, fetch);
  keepLastLoopRolled(emit);

  Fragment zeros = patch.zeros();
  auto turn = [&](Expr slab, const Exprs &sums) {
    awaitOwnCopies(emit, /*pending=*/ahead - 1);
    SharedTile left = a.ready(slab), right = b.ready(slab);
    barrier(emit);
    fetch(slab + ahead);
    return accumulate(patch, zeros.with(sums),
                      config.aTransposed ? transposed(left) : Factor(left),
                      config.bTransposed ? transposed(right) : Factor(right))
        .values();
  };
  return zeros.with(emit.loop(0, slabs, 1, zeros.values(), turn));
}

void writeOut(Team team, const SharedTile &staged, const MatmulTile &tile) {
  Emitter &emit = team.thread.emitter();
  Type i32 = emit.getI32Type();
  Chunks chunks(team, staged);
  Expr aligned = isAligned(tile.out);
  auto write = [&](Pointer chunk, Pointer to, Expr present) {
    emit.when(
        aligned & (present == chunks.width),
        [&] {
          to.store(0, chunk.load(0, chunks.width, kChunkBytes), kChunkBytes);
        },
        [&] {
          emit.loop(0, present.to(emit.getI64Type()), 1, [&](Expr i) {
            to.store(i * tile.out.columnStride, chunk.load(i));
          });
        });
  };
  chunks.forEachWithin(tile.out, tile.rows.to(i32), tile.columns.to(i32),
                       write);
}

} // namespace

Resources matmulResources(const MatmulConfig &config) {
  Tiling tiling(config);
  return {static_cast<unsigned>(tiling.warps * kWarpSize),
          static_cast<unsigned>(tiling.bytes(config))};
}

int64_t matmulBlockCount(const MatmulConfig &config, IntegerLookup integer) {
  Tiling tiling(config);
  return config.blockCount(integer, tiling.rows, tiling.columns);
}

OwningOpRef<ModuleOp> generateMatmul(MLIRContext *context, const Kernel &kernel,
                                     const MatmulConfig &config) {
  Tiling tiling(config);
  auto body = [&](Emitter &emit, const Entry &entry) {
    allowAllRegisters(emit);
    Team team{entry.thread, tiling.warps * kWarpSize};
    Patch patch(team, tiling.rows, tiling.columns, tiling.columnWarps);
    withMatmulTile(
        config, entry.arguments,
        {emit.i64(tiling.rows), emit.i64(tiling.columns), kBandTiles},
        entry.block, [&](const MatmulTile &tile) {
          Fragment sums =
              multiplySlabs(entry, config, tiling, team, patch, tile);
          SharedTile staged = SharedTile::narrow(entry.scratch, config.out,
                                                 tiling.rows, tiling.columns);
          awaitCopies(emit);
          patch.stage(sums, staged);
          barrier(emit);
          writeOut(team, staged, tile);
        });
  };
  return buildKernel(context, kernel, matmulResources(config), body);
}

} // namespace meshattn::kernels::gpu
