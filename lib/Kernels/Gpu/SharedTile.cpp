#include "Kernels/Gpu/SharedTile.h"

#include "Kernels/Gpu/Backend.h"
#include "mlir/Dialect/NVGPU/IR/NVGPUDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

constexpr int64_t kChunkBytes = 16;
constexpr int64_t kLineChunks = kLineBytes / kChunkBytes;

static int64_t bytesOf(Type element) {
  return element.getIntOrFloatBitWidth() / 8;
}

SharedTile::SharedTile(Pointer start, Type element, int64_t rows, int64_t width)
    : start(start), elementType(element), rowCount(rows), rowWidth(width),
      elementBytes(bytesOf(element)), pitch(pitchOf(element, width)),
      isWide(width * elementBytes % kChunkBytes == 0) {}

SharedTile SharedTile::narrow(Pointer start, Type element, int64_t rows,
                              int64_t width) {
  SharedTile tile(start, element, rows, width);
  tile.pitch = width * tile.elementBytes;
  return tile;
}

int64_t SharedTile::pitchOf(Type element, int64_t width) {
  return llvm::divideCeilSigned(width * bytesOf(element), kLineBytes) *
         kLineBytes;
}

SharedTile::Place SharedTile::place(Expr row, Expr column) const {
  int64_t chunks = std::min(pitch / kChunkBytes, kLineChunks);
  Expr line = row >> llvm::Log2_64(kLineChunks / chunks);
  Expr swizzle = (line & (chunks - 1)) * kChunkBytes;
  return {row * pitch + ((column * elementBytes) ^ swizzle)};
}

Pointer SharedTile::at(Place place, int64_t rows, int64_t columns) const {
  int64_t bytes = columns * elementBytes;
  int64_t withinLine = bytes % kLineBytes;
  return (start + (place.offset ^ withinLine) +
          (rows * pitch + bytes - withinLine))
      .as(elementType);
}

/// Eight threads move a line, so a thread has the same chunk of each line, in
/// every `rowStep`th row.
struct SharedTile::Share {
  Expr row, column;
  int64_t rowStep, columnStep, chunkWidth;
};

SharedTile::Share SharedTile::shareOf(Team team) const {
  int64_t chunkWidth = kChunkBytes / elementBytes;
  return {team.thread / kLineChunks, team.thread % kLineChunks * chunkWidth,
          team.size / kLineChunks, kLineChunks * chunkWidth, chunkWidth};
}

/// Fills a chunk from `row[column]` on, or with zeros unless `present`.
void SharedTile::fetchChunk(Pointer target, Pointer row, Expr column,
                            Expr present) const {
  Emitter &emit = column.emitter();
  int64_t count = kChunkBytes / elementBytes;
  if (isWide) {
    Expr zero = emit.constant(emit.getIndexType(), 0);
    Value read;
    if (!matchPattern(present.value(), m_One()))
      read = select(present, count, zero);
    nvgpu::DeviceAsyncCopyOp::create(
        emit, asMemRef(target), ValueRange(zero.value()),
        asMemRef(row + column), ValueRange(zero.value()),
        emit.getIndexAttr(count), read, /*bypassL1=*/emit.getUnitAttr());
    return;
  }
  SmallVector<Value> elements;
  for (int64_t i = 0; i < count; ++i)
    elements.push_back(select(present & (column + i < rowWidth),
                              row.load(min(column + i, rowWidth - 1)), 0));
  target.store(0,
               emit.make<vector::FromElementsOp>(withLanes(elementType, count),
                                                 elements),
               kChunkBytes);
}

void SharedTile::fetch(Team team, const Rows &source, const Tokens &tokens,
                       Expr first, Expr padded) const {
  Emitter &emit = first.emitter();
  Share share = shareOf(team);
  auto checked = [&] {
    Expr last = tokens.count().to(first.type()) - 1;
    emit.loop(emit.i32(0), rowCount, share.rowStep, [&](Expr step) {
      Expr row = share.row + step;
      Expr isReal = tokens.isReal(first + row);
      Pointer from = source[min(first + row, last)];
      emit.loop(emit.i32(0), rowWidth, share.columnStep, [&](Expr line) {
        Expr column = share.column + line;
        Expr inside = column < rowWidth;
        fetchChunk(at(place(row, column)), from,
                   isWide ? select(inside, column, 0) : column,
                   isReal & inside);
      });
    });
    // This is the rare path. Unrolled, it would take the main loop's registers.
    keepLastLoopRolled(emit);
  };
  auto unrolled = [&] {
    Place own = place(share.row, share.column);
    Pointer from = source[first + share.row] + share.column;
    for (int64_t step = 0; step < rowCount; step += share.rowStep) {
      for (int64_t line = 0; line < rowWidth; line += share.columnStep)
        fetchChunk(at(own, step, line), from, emit.i32(line),
                   line + share.columnStep <= rowWidth
                       ? emit.boolean(true)
                       : share.column < rowWidth - line);
      from = from + source.stride * share.rowStep;
    }
  };
  auto copy = [&] {
    if (isWide)
      emit.when(padded, checked, unrolled);
    else
      checked();
  };
  if (share.rowStep > rowCount)
    emit.when(share.row < rowCount, copy);
  else
    copy();
}

void SharedTile::clear(Team team, function_ref<Expr(Expr)> holds) const {
  Emitter &emit = team.thread.emitter();
  Share share = shareOf(team);
  Expr zeros = emit.constant(withLanes(elementType, share.chunkWidth), 0);
  emit.loop(share.row, rowCount, share.rowStep, [&](Expr row) {
    emit.when(holds(row), [&] {
      for (int64_t line = 0; line < rowWidth; line += share.columnStep)
        at(place(row, share.column), 0, line).store(0, zeros, kChunkBytes);
    });
  });
  keepLastLoopRolled(emit);
}

void SharedTile::write(Team team, const Rows &target, Expr first,
                       Expr end) const {
  Emitter &emit = first.emitter();
  Share share = shareOf(team);
  emit.loop(share.row, min(end - first, rowCount), share.rowStep,
            [&](Expr row) {
              Pointer to = target[first + row];
              if (!isWide) {
                emit.loop(team.thread % kLineChunks, rowWidth, kLineChunks,
                          [&](Expr column) {
                            to.store(column, at(place(row, column)).load());
                          });
                return;
              }
              Place own = place(row, share.column);
              for (int64_t line = 0; line < rowWidth; line += share.columnStep)
                emit.when(share.column < rowWidth - line, [&] {
                  Expr chunk =
                      at(own, 0, line).load(0, share.chunkWidth, kChunkBytes);
                  (to + share.column).store(line, chunk, kChunkBytes);
                });
            });
}

void awaitCopies(Emitter &emit) {
  Value group = nvgpu::DeviceAsyncCreateGroupOp::create(
      emit, emit.getType<nvgpu::DeviceAsyncTokenType>(), ValueRange());
  nvgpu::DeviceAsyncWaitOp::create(emit, group, emit.getI32IntegerAttr(0));
  barrier(emit);
}

} // namespace meshattn::kernels::gpu
