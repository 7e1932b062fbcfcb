#include "Target/Gpu/SharedTile.h"

#include "Target/Gpu/Entry.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

constexpr int64_t kLineChunks = kLineBytes / kChunkBytes;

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

SharedTile SharedTile::as(Type element) const {
  SharedTile tile(
      start, element, rowCount,
      llvm::divideCeilSigned(rowWidth * elementBytes, bytesOf(element)));
  tile.pitch = pitch;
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
/// every `rowStep`th row. Fewer move a narrow row.
struct SharedTile::Share {
  Expr row, column;
  int64_t rowStep, columnStep, chunkWidth;
};

SharedTile::Share SharedTile::shareOf(Team team) const {
  int64_t chunkWidth = kChunkBytes / elementBytes;
  int64_t chunks = std::min(pitch / kChunkBytes, kLineChunks);
  return {team.thread / chunks, team.thread % chunks * chunkWidth,
          team.size / chunks, chunks * chunkWidth, chunkWidth};
}

/// Fills a chunk from `row[column]` on, or with zeros unless `present`.
void SharedTile::fetchChunk(Pointer target, Pointer row, Expr column,
                            Expr present, std::optional<Expr> stride) const {
  Emitter &emit = column.emitter();
  int64_t count = kChunkBytes / elementBytes;
  if (isWide && !stride) {
    std::optional<Expr> read;
    if (!matchPattern(present.value(), m_One()))
      read = select(present, count, emit.constant(emit.getIndexType(), 0));
    startCopy(target, row + column, read);
    return;
  }
  SmallVector<Value> elements;
  for (int64_t i = 0; i < count; ++i) {
    Expr index = min(column + i, rowWidth - 1);
    Expr element =
        row.load(stride ? index.to(stride->type()) * *stride : index);
    elements.push_back(select(present & (column + i < rowWidth), element, 0));
  }
  target.store(0,
               emit.make<vector::FromElementsOp>(withLanes(elementType, count),
                                                 elements),
               kChunkBytes);
}

void SharedTile::fetchRow(const Share &share, Expr row, const Source &source,
                          std::optional<Expr> stride) const {
  Emitter &emit = row.emitter();
  emit.loop(emit.i32(0), rowWidth, share.columnStep, [&](Expr line) {
    Expr column = share.column + line;
    Expr inside = column < rowWidth;
    fetchChunk(at(place(row, column)), source.first,
               isWide ? select(inside, column, 0) : column,
               source.isReal & inside, stride);
  });
}

void SharedTile::gather(Team team, function_ref<Source(Expr)> source,
                        std::optional<Expr> stride) const {
  Emitter &emit = team.thread.emitter();
  Share share = shareOf(team);
  auto copy = [&](Expr step) {
    fetchRow(share, share.row + step, source(share.row + step), stride);
  };
  if (!isWide || stride) {
    emit.loop(emit.i32(0), rowCount, share.rowStep, copy);
    return;
  }
  for (int64_t step = 0; step < rowCount; step += share.rowStep)
    copy(emit.i32(step));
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
      fetchRow(share, row, {source[min(first + row, last)], isReal},
               std::nullopt);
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

static void startCopy(Pointer target, Pointer source, int64_t bytes,
                      std::optional<Expr> count) {
  Emitter &emit = target.address.emitter();
  Value present;
  if (count)
    present = count->to(emit.getI32Type()) * bytesOf(target.element);
  // Only a whole chunk can bypass the L1 cache.
  NVVM::CpAsyncOp::create(emit, target.address, source.address, bytes,
                          bytes == kChunkBytes
                              ? NVVM::LoadCacheModifierKind::CG
                              : NVVM::LoadCacheModifierKind::CA,
                          present);
}

void startCopy(Pointer target, Pointer source, std::optional<Expr> count) {
  startCopy(target, source, kChunkBytes, count);
}

void startWordCopy(Pointer target, Pointer source, Expr present) {
  startCopy(target, source, kWordBytes,
            present.to(present.emitter().getI32Type()));
}

// nvgpu's ops want tokens, which the instructions have no use for. Its group of
// no tokens does not parse back.
void commitCopies(Emitter &emit) { NVVM::CpAsyncCommitGroupOp::create(emit); }

void awaitOwnCopies(Emitter &emit, int64_t pending) {
  NVVM::CpAsyncWaitGroupOp::create(emit, pending);
}

void awaitCopies(Emitter &emit) {
  commitCopies(emit);
  awaitOwnCopies(emit, 0);
  barrier(emit);
}

} // namespace meshattn::kernels::gpu
