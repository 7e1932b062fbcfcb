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

#include "Target/Ampere/Ampere.h"
#include "Target/Ampere/Products.h"
#include "Target/Gpu/Threads.h"
#include "Target/Product.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace meshattn::kernels::gpu::ampere {
namespace {

constexpr int64_t kMostStages = 4;
/// Blocks that run together then share both their rows and their columns in L2.
constexpr int64_t kBandTiles = 8;

/// The narrowest float that holds both operands exactly.
Type productType(Type a, Type b) {
  Builder types(a.getContext());
  if (a.isInteger())
    return b.isInteger() ? types.getBF16Type() : b;
  return b.isInteger() || a == b ? a : types.getF32Type();
}

/// What an operand's ring takes for each element of a slab.
int64_t ringBytes(Type stored, Type multiplied, int64_t stages) {
  return stages * bytesOf(stored) +
         (stored == multiplied ? 0 : 2 * bytesOf(multiplied));
}

/// Whether each row of `matrix` is contiguous and starts a chunk.
Expr isAligned(const Matrix &matrix) {
  Emitter &emit = matrix.rowStride.emitter();
  Expr address = emit.make<LLVM::PtrToIntOp>(emit.getI64Type(),
                                             matrix.first.address.value());
  Expr bits = address | (matrix.rowStride * bytesOf(matrix.first.element));
  return (matrix.columnStride == 1) & ((bits & (kChunkBytes - 1)) == 0);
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
  /// `source` has `count` rows by `depth` columns. The loaded `slab` has them
  /// that way round too, unless `isAcross`. It is multiplied as `type`.
  Stages(Team team, Value slab, bool isAcross, Type type, Pointer start,
         const Matrix &source, Expr count, Expr depth)
      : stages(cast<tile::SharedAttr>(tile::layoutOf(slab)).getStages()),
        emit(count.emitter()), team(team), isAcross(isAcross),
        ring(start, slab), widened(ring[stages].start, type, ring.rows,
                                   ring.width, tile::Form::Narrow),
        source(source), count(count.to(emit.getI32Type())), depth(depth),
        aligned(isAligned(isAcross ? source.transposed() : source)) {}

  /// The first byte after the ring.
  Pointer end() const {
    return widened[ring.element == widened.element ? 0 : 2].start;
  }
  /// Starts to copy a slab in, with zeros past the edges.
  void fetch(Expr slab) const;
  /// The slab in the products' type, once this thread's copies have arrived. It
  /// is whole after a barrier.
  SharedTile ready(Expr slab) const;

  int64_t stages;

private:
  Emitter &emit;
  Team team;
  bool isAcross;
  SharedTile ring, widened;
  Matrix source;
  Expr count, depth, aligned;
};

void Stages::fetch(Expr slab) const {
  SharedTile stage = ring[slab % stages];
  int64_t slabDepth = isAcross ? stage.rows : stage.width;
  Expr first = slab.to(depth.type()) * slabDepth;
  Expr steps = min(depth - first, slabDepth).to(count.type());
  Expr rows = isAcross ? steps : count, columns = isAcross ? count : steps;
  Matrix from = source.from(0, first);
  from = isAcross ? from.transposed() : from;
  SharedTile::Chunks own = stage.chunksOf(team);
  Rows lines{from.first, from.rowStride};
  auto gather = [&](Expr step) {
    auto rowAt = [&](Expr row) -> SharedTile::Source {
      return {lines[min(row, rows - 1)], row < rows, columns};
    };
    stage.gather(own, rowAt, step, /*isRare=*/true);
  };
  emit.when(
      aligned & (rows == stage.rows) & (columns == stage.width),
      [&] { stage.fetch(own, lines, emit.i32(0)); },
      [&] {
        emit.when(
            aligned, [&] { gather({}); }, [&] { gather(from.columnStride); });
      });
}

// A thread widens the chunks that it copied itself, so that takes no barrier.
// Other warps may still be reading the last slab, so two tiles take turns.
SharedTile Stages::ready(Expr slab) const {
  SharedTile stage = ring[slab % stages];
  if (stage.element == widened.element)
    return stage;
  SharedTile wide = widened[slab & 1];
  SharedTile::Chunks own = stage.chunksOf(team);
  int64_t width = kChunkBytes / bytesOf(wide.element);
  for (int64_t down = 0; down < stage.rows; down += own.rowStep)
    for (int64_t across = 0; across < stage.width; across += own.columnStep) {
      Exprs elements =
          loadWidened(stage.at(stage.place(own.row, own.column), down, across));
      for (int64_t first = 0; first < own.width; first += width)
        wide.at(wide.place(own.row, own.column), down, across + first)
            .store(
                0,
                join(ArrayRef(elements).slice(first, width)).to(wide.element),
                kChunkBytes);
    }
  return wide;
}

Fragment multiplySlabs(MatmulProgram program, const MatmulTile &tile,
                       Pointer scratch, Team team, const Patch &patch) {
  Emitter &emit = team.thread.emitter();
  bool turnsA = program.dot.getLeftTransposed();
  bool turnsB = program.dot.getRightTransposed();
  Type type = productType(tile.a.first.element, tile.b.first.element);
  Stages a(team, program.a, turnsA, type, scratch, tile.a, tile.rows,
           tile.depth);
  Stages b(team, program.b, !turnsB, type, a.end(), tile.b.transposed(),
           tile.columns, tile.depth);
  Expr slabs = ceilDiv(tile.depth, tile::sidesOf(program.dot).second[0])
                   .to(emit.getI32Type());
  auto fetch = [&](Expr slab) {
    emit.when(slab < slabs, [&] {
      a.fetch(slab);
      b.fetch(slab);
    });
    commitCopies(emit);
  };
  int64_t ahead = a.stages - 1;
  emit.loop(emit.i32(0), ahead, 1, fetch);
  keepLastLoopRolled(emit);

  Fragment zeros = patch.zeros();
  auto turn = [&](Expr slab, const Exprs &sums) {
    awaitOwnCopies(emit, /*pending=*/ahead - 1);
    SharedTile left = a.ready(slab), right = b.ready(slab);
    barrier(emit);
    fetch(slab + ahead);
    return multiply(patch, transposed(left, turnsA), transposed(right, turnsB),
                    zeros.with(sums))
        .values();
  };
  return zeros.with(emit.loop(0, slabs, 1, zeros.values(), turn));
}

void writeOut(Team team, const SharedTile &staged, const MatmulTile &tile) {
  Emitter &emit = team.thread.emitter();
  Type i32 = emit.getI32Type();
  Expr columns = tile.columns.to(i32);
  auto write = [&](Expr step) {
    staged.write(team, {tile.out.first, tile.out.rowStride}, emit.i32(0),
                 tile.rows.to(i32), columns, step);
    keepLastLoopRolled(emit);
  };
  emit.when(
      isAligned(tile.out) & (columns % staged.chunksOf(team).width == 0),
      [&] { write({}); }, [&] { write(tile.out.columnStride); });
}

class Matmul final : public MatmulSchedule {
public:
  explicit Matmul(MatmulWorkAttr work)
      : MatmulSchedule(work, std::make_unique<ThreadLayout>(), kBandTiles),
        type(productType(work.getA(), work.getB())) {
    int64_t columnWarps = 2;
    rows = columns = 128;
    depth = 32;
    if (work.getFewRows()) {
      // Narrow, for many blocks, and deep, for many bytes in flight.
      rows = kStep;
      columns = warps * kSquare;
      depth = 4 * kLineBytes / bytesOf(type);
      columnWarps = warps;
    } else if (type.isF32()) {
      warps = 8;
      columnWarps = 4;
    }
    while (bytes() > kMaxSharedBytes)
      --stages;
    MLIRContext *context = work.getContext();
    aLayout = bLayout =
        tile::SharedAttr::get(context, tile::Form::Narrow, stages);
    sumLayout =
        tile::MmaAttr::get(context, warps / columnWarps, columnWarps, false);
  }

  Resources resources() const override {
    return {static_cast<unsigned>(warps * kWarpSize),
            static_cast<unsigned>(bytes())};
  }

  void lower(tile::KernelOp kernel, const Entry &entry) const override {
    MatmulProgram program(kernel);
    allowAllRegisters(entry.emit);
    Team team{entry.thread, warps * kWarpSize};
    Patch patch(team, program.dot);
    withTile(program, entry, [&](const MatmulTile &tile) {
      Fragment sums = multiplySlabs(program, tile, entry.scratch, team, patch);
      auto [height, width] = tile::shapeOf(program.dot);
      SharedTile staged(entry.scratch, program.store.getElement(), height,
                        width, tile::Form::Narrow);
      awaitCopies(entry.emit);
      patch.stage(sums, staged);
      barrier(entry.emit);
      writeOut(team, staged, tile);
    });
  }

private:
  /// At the end the result takes the operands' place.
  int64_t bytes() const {
    return std::max(depth * (rows * ringBytes(work.getA(), type, stages) +
                             columns * ringBytes(work.getB(), type, stages)),
                    rows * columns * bytesOf(work.getOut()));
  }

  Type type;
  int64_t warps = 4, stages = kMostStages;
};

} // namespace

MaybeSchedule scheduleMatmul(MatmulWorkAttr work) {
  return std::make_unique<Matmul>(work);
}

} // namespace meshattn::kernels::gpu::ampere
