#include "Target/Hopper/SwizzledTile.h"

#include "Target/Gpu/Entry.h"
#include "Target/Gpu/Patch.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {

int64_t panelWidth(Type element) {
  return kPanelPitch * 8 / element.getIntOrFloatBitWidth();
}

int64_t paddedWidth(Type element, int64_t width) {
  return llvm::divideCeilSigned(width, panelWidth(element)) *
         panelWidth(element);
}

PackedTile PackedTile::of(const Fragment &tile, Type element) {
  Type i32 = IntegerType::get(element.getContext(), 32);
  return {{tile.rows(), tile.columns() / 2, [&](unsigned row, unsigned pair) {
             return pairAt(tile, row, 2 * pair).to(element).bitcast(i32);
           }}};
}

SwizzledTile::SwizzledTile(Pointer start, Type element, int64_t rows,
                           int64_t width)
    : start(start), elementType(element), rowCount(rows), rowWidth(width),
      stride(rows * kPanelPitch) {}

int64_t SwizzledTile::bytesOf(Type element, int64_t rows, int64_t width) {
  return rows * paddedWidth(element, width) / panelWidth(element) * kPanelPitch;
}

int64_t SwizzledTile::panels() const {
  return llvm::divideCeilSigned(rowWidth, panelWidth(elementType));
}

Pointer SwizzledTile::at(Expr row, Expr column, int64_t rows,
                         int64_t columns) const {
  int64_t width = panelWidth(elementType), bytes = kPanelPitch / width;
  Expr own = (column >> llvm::Log2_64(width)) * stride + row * kPanelPitch +
             ((column & (width - 1)) * bytes ^ (row & 7) * kChunkBytes);
  return (start + (own ^ columns % width * bytes) +
          (columns / width * stride + rows * kPanelPitch))
      .as(elementType);
}

static Expr asI32(Operand number, Pointer model) {
  Emitter &emit = model.address.emitter();
  return number.as(emit, emit.getI32Type());
}

SwizzledTile SwizzledTile::operator[](Operand index) const {
  SwizzledTile other = *this;
  other.start = start + asI32(index, start) * (panels() * stride);
  return other;
}

SwizzledTile SwizzledTile::sliceRows(Operand first, int64_t count) const {
  SwizzledTile slice = *this;
  slice.start = start + asI32(first, start) * kPanelPitch;
  slice.rowCount = count;
  return slice;
}

SwizzledTile SwizzledTile::sliceColumns(Operand first, int64_t count) const {
  SwizzledTile slice = *this;
  slice.start = start + asI32(first, start) / panelWidth(elementType) * stride;
  slice.rowWidth = count;
  return slice;
}

void SwizzledTile::store(Team team, const PackedTile &tile) const {
  storeSquares(team, tile, /*transpose=*/false);
}

void SwizzledTile::storeTransposed(Team team, const PackedTile &tile) const {
  storeSquares(team, tile, /*transpose=*/true);
}

/// One stmatrix stores 2 x 2 squares, down and then across. Each lane points to
/// one of their rows in shared memory, in order.
void SwizzledTile::storeSquares(Team team, const PackedTile &tile,
                                bool transpose) const {
  Emitter &emit = team.thread.emitter();
  Expr lane = team.thread % kWarpSize;
  Expr down = team.thread / kWarpSize * kStep + (lane & kSquare);
  Expr across = (lane >> 4) * kSquare, line = lane & 7;
  const Fragment &pairs = tile.pairs;
  for (unsigned row = 0; row < pairs.rows(); row += 2) {
    int64_t rows = row * kSquare * (team.size / kWarpSize);
    for (unsigned pair = 0; pair < pairs.columns(); pair += 2) {
      int64_t columns = pair * kSquare;
      Pointer target = transpose ? at(across + line, down, columns, rows)
                                 : at(down + line, across, rows, columns);
      unsigned count = pair + 1 < pairs.columns() ? 4 : 2;
      SmallVector<Value> squares;
      for (unsigned square = 0; square < count; ++square)
        squares.push_back(pairs.at(row + square % 2, pair + square / 2));
      NVVM::StMatrixOp::create(
          emit, target.address, squares,
          transpose ? NVVM::MMALayout::col : NVVM::MMALayout::row,
          emit.getAttr<NVVM::LdStMatrixShapeAttr>(kSquare, kSquare),
          NVVM::LdStMatrixEltType::B16);
    }
  }
}

void SwizzledTile::zeroRow(Expr row) const {
  Emitter &emit = row.emitter();
  Expr zeros =
      emit.constant(withLanes(emit.getI32Type(), kChunkBytes / kWordBytes), 0);
  int64_t chunkWidth = panelWidth(elementType) * kChunkBytes / kPanelPitch;
  for (int64_t column = 0; column < paddedWidth(elementType, rowWidth);
       column += chunkWidth)
    at(row, emit.i32(0), 0, column).store(0, zeros, kChunkBytes);
}

void SwizzledTile::zeroPadding(Team team, const Tokens &tokens,
                               Expr first) const {
  Emitter &emit = first.emitter();
  Expr end = min(tokens.count().to(first.type()) - first, rowCount);
  emit.loop(team.thread, end, team.size, [&](Expr row) {
    emit.when(!tokens.isReal(first + row), [&] { zeroRow(row); });
  });
}

} // namespace meshattn::kernels::gpu::hopper
