#include "Target/Gpu/Patch.h"

#include "Target/Gpu/Entry.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

Expr pairAt(const Fragment &tile, unsigned row, unsigned index) {
  Expr first = tile.at(row, index);
  return first.emitter().make<vector::FromElementsOp>(
      withLanes(first.type(), 2), ValueRange{first, tile.at(row, index + 1)});
}

Strip Strip::deal(int64_t total, Expr index, int64_t ways) {
  if (ways == 1)
    index = index.emitter().i32(0);
  return {index * kStep, llvm::divideCeilSigned(total, kStep * ways) * kStep,
          total, ways, (ways - 1) * kStep};
}

Patch::Patch(Team team, int64_t rows, int64_t columns, int64_t columnWarps)
    : lane(team.thread % kWarpSize) {
  int64_t rowWarps = team.size / kWarpSize / columnWarps;
  Expr warp = team.thread / kWarpSize;
  rowStrip = Strip::deal(rows, warp % rowWarps, rowWarps);
  columnStrip = Strip::deal(columns, warp / rowWarps, columnWarps);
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

void Patch::stage(const Fragment &tile, const SharedTile &target) const {
  auto own = target.place(row(), column());
  unsigned pairBytes = target.element().getIntOrFloatBitWidth() / 4;
  for (unsigned row = 0; row < tile.rows(); ++row)
    for (unsigned index = 0; index < tile.columns(); index += 2)
      target.at(own, rowOffset(row), columnOffset(index))
          .store(0, pairAt(tile, row, index).to(target.element()), pairBytes);
}

/// Whether every thread's value at `offset` from its first lies in the tile.
static bool isInside(const Strip &strip, int64_t offset) {
  return (offset / strip.span + 1) * strip.span + strip.lastFirst <=
         strip.total;
}

/// Runs `body` if this thread's does. Its first is at `own`.
static void whenInside(const Strip &strip, Expr own, int64_t offset,
                       function_ref<void()> body) {
  if (isInside(strip, offset))
    body();
  else if (offset < strip.total)
    own.emitter().when(own < strip.total - offset, body);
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

void Patch::scatterRow(const Fragment &tile, unsigned row, Pointer target,
                       int64_t lanes,
                       function_ref<void(Pointer, Expr)> put) const {
  Pointer to = target + column();
  for (unsigned index = 0; index < tile.columns(); index += lanes)
    whenInside(columnStrip, column(), columnOffset(index), [&] {
      put(to + columnOffset(index),
          lanes == 1 ? tile.at(row, index) : pairAt(tile, row, index));
    });
}

void Patch::scatter(const Fragment &tile, const Rows &target, Expr first,
                    Expr end, int64_t lanes,
                    function_ref<void(Pointer, Expr)> put) const {
  Fragment tokens = rows(first).indices;
  for (unsigned row = 0; row < tile.rows(); ++row) {
    lane.emitter().when(tokens.at(row) < end, [&] {
      scatterRow(tile, row, target[tokens.at(row)], lanes, put);
    });
  }
}

static void storeAligned(Pointer target, Expr value) {
  target.store(0, value.to(target.element),
               value.lanes() * target.element.getIntOrFloatBitWidth() / 8);
}

void Patch::store(const Fragment &tile, const Rows &target, Expr first,
                  Expr end) const {
  scatter(tile, target, first, end, accessLanes(columnStrip.total),
          storeAligned);
}

void Patch::storeRow(const Fragment &tile, Pointer target) const {
  scatterRow(tile, 0, target, accessLanes(columnStrip.total), storeAligned);
}

void Patch::addAtomically(const Fragment &tile, const Rows &target, Expr first,
                          Expr end, int64_t lanes) const {
  scatter(tile, target, first, end, lanes, reduceInto);
}

// ptxas branches round a predicated red, and then overlaps it with nothing. So
// the zeros of tokens that do not exist go to the last one that does.
void Patch::addTransposed(const Fragment &tile, const Rows &target, Expr first,
                          Expr end) const {
  Fragment tokens = columns(first).indices;
  Rows own{target.first + row(), target.stride};
  for (unsigned index = 0; index < tile.columns(); ++index) {
    Pointer to = own[min(tokens.at(0, index), end - 1)];
    for (unsigned held = 0; held < tile.rows(); ++held)
      whenInside(rowStrip, row(), rowOffset(held), [&] {
        reduceInto(to + rowOffset(held), tile.at(held, index));
      });
  }
}

void Patch::storeTransposed(const Fragment &tile, const Rows &target,
                            Expr first, Expr end) const {
  Fragment tokens = columns(first).indices;
  Rows own{target.first + row(), target.stride};
  for (unsigned index = 0; index < tile.columns(); ++index)
    lane.emitter().when(tokens.at(0, index) < end, [&] {
      Pointer to = own[tokens.at(0, index)];
      for (unsigned held = 0; held < tile.rows(); ++held)
        whenInside(rowStrip, row(), rowOffset(held), [&] {
          storeAligned(to + rowOffset(held), tile.at(held, index));
        });
    });
}

} // namespace meshattn::kernels::gpu
