#include "Target/Gpu/Patch.h"

#include "Target/Gpu/Threads.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

/// The columns `index` and `index + 1`, which are neighbours, as one vector.
static Expr pairAt(const Fragment &tile, unsigned row, unsigned index) {
  return join({tile.at(row, index), tile.at(row, index + 1)});
}

static Expr wordAt(const Fragment &tile, Type type, unsigned row,
                   unsigned pair) {
  if (tile.at(0).type().isInteger())
    return tile.at(row, pair);
  return pairAt(tile, row, 2 * pair)
      .to(type)
      .bitcast(IntegerType::get(type.getContext(), 32));
}

Fragment pack(const Fragment &tile, Type element) {
  return {tile.rows(), tile.columns() / 2, [&](unsigned row, unsigned pair) {
            return wordAt(tile, element, row, pair);
          }};
}

Exprs squaresOf(const Fragment &factor, Type type, int64_t row, int64_t depth) {
  return llvm::map_to_vector(llvm::seq(4), [&](int square) {
    return wordAt(factor, type, row / kSquare + square % 2,
                  depth / kSquare + square / 2);
  });
}

Exprs loadMatrices(Pointer row, int64_t count, bool transposes) {
  Emitter &emit = row.address.emitter();
  Value words = NVVM::LdMatrixOp::create(
      emit,
      LLVM::LLVMStructType::getLiteral(
          emit.getContext(), SmallVector<Type>(count, emit.getI32Type())),
      row.address, count,
      transposes ? NVVM::MMALayout::col : NVVM::MMALayout::row,
      emit.getAttr<NVVM::LdStMatrixShapeAttr>(kSquare, kSquare),
      NVVM::LdStMatrixEltType::B16);
  return llvm::map_to_vector(llvm::seq(count), [&](int64_t square) {
    return emit.wrap(LLVM::ExtractValueOp::create(emit, words, square));
  });
}

Factor Factor::slice(tile::Side side, Operand first, int64_t count) const {
  bool ofRows = (side == tile::Side::Rows) != isTransposed;
  return {
      tile.slice(ofRows ? tile::Side::Rows : tile::Side::Columns, first, count),
      type, isTransposed};
}

/// Part `index` of `total` dealt `ways` ways, a power of two. All parts are as
/// large as the first, so some may reach past `total`.
static Strip deal(int64_t total, Expr index, int64_t ways) {
  if (ways == 1)
    index = index.emitter().i32(0);
  return {index * kStep, llvm::divideCeilSigned(total, kStep * ways) * kStep,
          total, ways, (ways - 1) * kStep};
}

Patch::Patch(Team team, int64_t rows, int64_t columns, int64_t columnWarps)
    : lane(team.thread % kWarpSize) {
  int64_t rowWarps = team.size / kWarpSize / columnWarps;
  Expr warp = team.thread / kWarpSize;
  rowStrip = deal(rows, warp % rowWarps, rowWarps);
  columnStrip = deal(columns, warp / rowWarps, columnWarps);
  // A product may be one square wide, which leaves no warp idle.
  if (columnWarps > 1 && columns == kSquare * columnWarps)
    columnStrip = {warp / rowWarps * kSquare, kSquare, columns, columnWarps,
                   (columnWarps - 1) * kSquare};
}

Patch::Patch(Team team, Value tile)
    : Patch(team, tile::shapeOf(tile)[0], tile::shapeOf(tile)[1],
            cast<tile::MmaAttr>(tile::layoutOf(tile)).getColumnWarps()) {}

Patch Patch::inFours() const {
  Patch patch = *this;
  patch.columnStrip.span = kStep;
  return patch;
}

Patch Patch::trimmed() const {
  Patch patch = *this;
  if (columnStrip.total == kSquare)
    patch.columnStrip.count = kSquare;
  return patch;
}

Coordinates Patch::rows(Expr first) const {
  Expr own = first + row();
  return {Fragment(rowStrip.count / kSquare, 1, [&](unsigned index, unsigned) {
    return own + rowOffset(index);
  })};
}

Coordinates Patch::columns(Expr first) const {
  Expr own = first + column();
  return {Fragment(
      1, heldColumns(columnStrip.count),
      [&](unsigned, unsigned index) { return own + columnOffset(index); })};
}

Fragment Patch::zeros() const {
  return Fragment::filled(rowStrip.count / kSquare,
                          heldColumns(columnStrip.count),
                          lane.emitter().f32(0));
}

static void storeAligned(Pointer target, Expr value) {
  target.store(0, value.to(target.element),
               value.lanes() * bytesOf(target.element));
}

void Patch::stage(const Fragment &tile, const SharedTile &target) const {
  auto own = target.place(row(), column());
  for (unsigned row = 0; row < tile.rows(); ++row)
    for (unsigned index = 0; index < tile.columns(); index += 2)
      storeAligned(target.at(own, rowOffset(row), columnOffset(index)),
                   pairAt(tile, row, index));
}

/// Whether every thread's value at `offset` from its first lies in the tile.
static bool isInside(const Strip &strip, int64_t offset) {
  return (offset / strip.span + 1) * strip.span + strip.lastFirst <=
         strip.total;
}

// The four threads of a row cover a 32-byte sector, so f32 needs no staging.
// They move pairs, unless an odd width leaves those misaligned.
static int64_t accessLanes(int64_t width) { return width % 2 == 0 ? 2 : 1; }

Fragment Patch::load(const Rows &source, Expr first, Expr end) const {
  int64_t width = columnStrip.total, lanes = accessLanes(width);
  Fragment tokens = rows(first).indices;
  Pointer from;
  Expr loaded;
  auto element = [&](unsigned row, unsigned index) {
    // What does not exist is never stored, so any element can stand for it.
    if (index == 0)
      from = source[min(tokens.at(row), end - 1)];
    if (index % lanes == 0) {
      int64_t offset = columnOffset(index);
      Pointer place = isInside(columnStrip, offset)
                          ? from + column() + offset
                          : from + min(column() + offset, width - lanes);
      loaded = place.load(0, lanes, lanes * sizeof(float));
    }
    return lanes == 1 ? loaded : loaded.lane(index % 2);
  };
  return {tokens.rows(), heldColumns(columnStrip.count), element};
}

void Patch::store(const Fragment &tile, const Rows &target, Expr first,
                  Expr end, Put put, bool transposed) const {
  Emitter &emit = lane.emitter();
  Fragment values = transposed ? tile.transposed() : tile;
  Exprs tokens = (transposed ? columns(first) : rows(first)).indices.values();
  const Strip &strip = transposed ? rowStrip : columnStrip;
  Expr own = transposed ? row() : column();
  int64_t lanes = transposed || put == Put::Add ? 1 : accessLanes(strip.total);
  Rows fromOwn{target.first + own, target.stride};
  auto putToken = [&](unsigned line, Expr token) {
    // Columns are many, so their loop shares the first of the two sums.
    Pointer to = transposed ? fromOwn[token] : target[token] + own;
    for (unsigned index = 0; index < values.columns(); index += lanes) {
      int64_t offset = transposed ? rowOffset(index) : columnOffset(index);
      auto move = [&] {
        (put == Put::Store ? storeAligned : reduceInto)(
            to + offset,
            lanes == 1 ? values.at(line, index) : pairAt(values, line, index));
      };
      if (isInside(strip, offset))
        move();
      else if (offset < strip.total)
        emit.when(own < strip.total - offset, move);
    }
  };
  // ptxas branches round a predicated red, and then overlaps it with nothing.
  // So the zeros of tokens that do not exist go to the last one that does.
  for (unsigned line = 0; line < values.rows(); ++line)
    if (transposed && put != Put::Store)
      putToken(line, min(tokens[line], end - 1));
    else
      emit.when(tokens[line] < end, [&] { putToken(line, tokens[line]); });
}

} // namespace meshattn::kernels::gpu
