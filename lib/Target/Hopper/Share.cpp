#include "Target/Hopper/Share.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {

static Factor rowsOf(Factor factor, Expr first, int64_t count) {
  factor.tile = factor.isTransposed ? factor.tile.sliceColumns(first, count)
                                    : factor.tile.sliceRows(first, count);
  return factor;
}

static Factor columnsOf(Factor factor, Expr first, int64_t count) {
  factor.tile = factor.isTransposed ? factor.tile.sliceRows(first, count)
                                    : factor.tile.sliceColumns(first, count);
  return factor;
}

Share::Share(const Consumer &consumer, int64_t rows, int64_t columns)
    : team(consumer.own), firstRow(consumer.group.emitter().i32(0)),
      firstColumn(firstRow), rows(rows), columns(columns), allRows(rows),
      allColumns(columns) {
  int64_t groups = consumer.all.size / kGroupThreads;
  if (rows % (groups * kGroupRows) == 0) {
    this->rows /= groups;
    firstRow = consumer.group * this->rows;
  } else {
    this->columns /= groups;
    firstColumn = consumer.group * this->columns;
  }
}

std::vector<Share> Share::bands() const {
  std::vector<Share> pieces(rows / kGroupRows, *this);
  for (auto [index, piece] : llvm::enumerate(pieces)) {
    piece.firstRow = firstRow + index * kGroupRows;
    piece.rows = kGroupRows;
  }
  return pieces;
}

std::vector<Share> Share::panels() const {
  std::vector<Share> pieces(columns / kGroupRows, *this);
  for (auto [index, piece] : llvm::enumerate(pieces)) {
    piece.firstColumn = firstColumn + index * kGroupRows;
    piece.columns = kGroupRows;
  }
  return pieces;
}

Product Share::multiply(const Factor &left, const Factor &right,
                        const std::optional<Fragment> &sum) const {
  return {rowsOf(left, firstRow, rows), columnsOf(right, firstColumn, columns),
          sum};
}

Factor Share::of(const Factor &whole) const {
  return columnsOf(rowsOf(whole, firstRow, rows), firstColumn, columns);
}

Patch Share::patch(int64_t realRows, int64_t realColumns) const {
  Patch patch(team, rows, columns);
  patch.rowStrip = patch.rowStrip.within(realRows, firstRow, allRows - rows);
  patch.columnStrip =
      patch.columnStrip.within(realColumns, firstColumn, allColumns - columns);
  // A warpgroup may have an odd number of squares.
  patch.columnStrip.count = columns;
  return patch;
}

} // namespace meshattn::kernels::gpu::hopper
