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
#include "Target/Gpu/Entry.h"
#include "Target/Gpu/Warp.h"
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
        emit(count.emitter()), team(team), shape(tile::shapeOf(slab)),
        isAcross(isAcross), type(type), start(start), source(source),
        count(count.to(emit.getI32Type())), depth(depth),
        aligned(isAligned(asStored(source))) {}

  /// The first byte after the ring.
  Pointer end() const {
    return start +
           shape[0] * shape[1] * ringBytes(source.first.element, type, stages);
  }
  /// Starts to copy a slab in, with zeros past the edges.
  void fetch(Expr slab) const;
  /// The slab in the products' type, once this thread's copies have arrived. It
  /// is whole after a barrier.
  SharedTile ready(Expr slab) const;

  int64_t stages;

private:
  Matrix asStored(const Matrix &matrix) const {
    return isAcross ? matrix.transposed() : matrix;
  }
  int64_t slabBytes(Type element) const {
    return shape[0] * shape[1] * bytesOf(element);
  }
  SharedTile tileAt(Pointer first, Type element, Expr index) const {
    return SharedTile::narrow(first + index * slabBytes(element), element,
                              shape[0], shape[1]);
  }
  SharedTile stageOf(Expr slab) const {
    return tileAt(start, source.first.element, slab % stages);
  }

  Emitter &emit;
  Team team;
  tile::Shape shape;
  bool isAcross;
  Type type;
  Pointer start;
  Matrix source;
  Expr count, depth, aligned;
};

void Stages::fetch(Expr slab) const {
  Type i64 = emit.getI64Type();
  int64_t capacity = shape[isAcross], slabDepth = shape[!isAcross];
  Expr first = slab.to(i64) * slabDepth;
  Expr steps = min(depth - first, slabDepth).to(count.type());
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
    chunk.store(0, join(elements), kChunkBytes);
  };
  emit.when(aligned & (count == capacity) & (steps == slabDepth), whole, [&] {
    emit.when(
        aligned, [&] { chunks.forEachWithin(from, rows, columns, startCopy); },
        [&] { chunks.forEachWithin(from, rows, columns, gather); });
  });
}

// A thread widens the chunks that it copied itself, so that takes no barrier.
// Other warps may still be reading the last slab, so two tiles take turns.
SharedTile Stages::ready(Expr slab) const {
  SharedTile stage = stageOf(slab);
  if (stage.element() == type)
    return stage;
  SharedTile wide =
      tileAt(start + stages * slabBytes(stage.element()), type, slab & 1);
  Chunks chunks(team, stage);
  int64_t width = kChunkBytes / bytesOf(type);
  chunks.forEach([&](int64_t down, int64_t across) {
    Exprs elements = loadWidened(
        stage.at(stage.place(chunks.row, chunks.column), down, across));
    for (int64_t first = 0; first < chunks.width; first += width)
      wide.at(wide.place(chunks.row, chunks.column), down, across + first)
          .store(0, join(ArrayRef(elements).slice(first, width)).to(type),
                 kChunkBytes);
  });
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
    return accumulate(patch, zeros.with(sums),
                      turnsA ? transposed(left) : Factor(left),
                      turnsB ? transposed(right) : Factor(right))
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
        tile::SharedAttr::get(context, tile::Form::Rows, stages);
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
      SharedTile staged = SharedTile::narrow(
          entry.scratch, program.store.getElement(), height, width);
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
