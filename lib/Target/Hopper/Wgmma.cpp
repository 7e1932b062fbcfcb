#include "Target/Hopper/Wgmma.h"

#include "Target/Gpu/InlinePtx.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {

using tile::Side;

/// A tile's address in sixteens of bytes, less its constant terms, which are
/// added to `bytes`. Tiles that differ only in those then share the rest.
static Expr varyingPart(Expr address, int64_t &bytes) {
  Emitter &emit = address.emitter();
  Type i32 = emit.getI32Type();
  auto step = address.value().getDefiningOp<LLVM::GEPOp>();
  if (!step)
    return (emit.make<LLVM::PtrToIntOp>(i32, address.value()) >> 4) & 0x3fff;
  assert(step.getElemType().isInteger(8) && "a tile's start counts bytes");
  Expr before = varyingPart(emit.wrap(step.getBase()), bytes);
  auto index = step.getIndices()[0];
  if (auto known = dyn_cast<IntegerAttr>(index))
    bytes += known.getInt();
  else if (auto constant = getConstantIntValue(cast<Value>(index)))
    bytes += *constant;
  else
    return before + (emit.wrap(cast<Value>(index)).to(i32) >> 4);
  return before;
}

/// The descriptor of 16 of a factor's depth, for its other side from `first`
/// on. It counts bytes in sixteens.
///
///   bits  0-13   the address
///        16-29   from panel to panel, which matters only along the side
///        32-45   from eight rows to the next eight
///        62-63   1 for the 128-byte swizzle
static Expr describe(const SharedTile &tile, bool sumsOverRows, int64_t depth,
                     int64_t first) {
  Emitter &emit = tile.start.address.emitter();
  int64_t row = sumsOverRows ? depth : first;
  int64_t column = sumsOverRows ? first : depth,
          width = panelWidth(tile.element);
  int64_t offset = column / width * tile.lineStride + row * kLineBytes +
                   column % width * bytesOf(tile.element);
  int64_t leading = sumsOverRows ? tile.lineStride >> 4 : 1;
  Expr low = varyingPart(tile.start.address, offset);
  int64_t fixed = (offset >> 4) + (leading << 16);
  Expr high = emit.i32((kTileAlignment >> 4) | (1 << 30));
  Type i64 = emit.getI64Type();
  // ptxas adds to both words in one instruction, unless LLVM sees that the high
  // one stays as it is. But the widest tiles leave no registers for that.
  constexpr int64_t kWidest = 192;
  if (tile.width > kWidest)
    return (low + fixed).zeroExtend(i64) | high.to(i64) << 32;
  return join({low, high}).bitcast(i64) + fixed;
}

/// The length of a factor's side that is not its depth.
static int64_t sideOf(const SharedTile &tile, bool sumsOverRows) {
  return sumsOverRows ? paddedWidth(tile.element, tile.width) : tile.rows;
}

/// The operands `$first` and on, as one vector.
static std::string registerList(size_t first, size_t count) {
  auto names =
      llvm::map_to_vector(llvm::seq(first, first + count), [](size_t index) {
        return "$" + std::to_string(index);
      });
  return "{" + llvm::join(names, ", ") + "}";
}

/// The order in which wgmma lists the sums of `row` and the row after it.
static unsigned sumIndex(unsigned row, unsigned column, unsigned columns) {
  return row / 2 * 2 * columns + column / 2 * 4 + row % 2 * 2 + column % 2;
}

// The fence, every wgmma and the commit are one statement, so that no move of
// LLVM's can come between them.
Product::Product(const LeftFactor &left, const Factor &right,
                 const std::optional<Fragment> &sum) {
  Emitter &emit = right.tile.start.address.emitter();
  const auto *held = std::get_if<Fragment>(&left);
  const auto *shared = std::get_if<Factor>(&left);
  int64_t side = sideOf(right.tile, !right.isTransposed);
  unsigned blocks =
      held ? held->rows() / 2
           : sideOf(shared->tile, shared->isTransposed) / kGroupRows;
  unsigned columns = heldColumns(side), count = blocks * 2 * columns;
  StringRef type = right.type.isBF16() ? ".bf16" : ".f16";
  if (held)
    borrowed = held->values();
  auto flag = [](bool holds) { return holds ? ", 1" : ", 0"; };

  Exprs operands;
  auto name = [&](const Exprs &values) {
    size_t first = count + operands.size();
    operands.append(values);
    return values.size() == 1 ? "$" + std::to_string(first)
                              : registerList(first, values.size());
  };
  std::string text = "wgmma.fence.sync.aligned;";
  llvm::raw_string_ostream stream(text);
  for (int64_t depth = 0; depth < right.rows(); depth += kStep) {
    std::string ofRight =
        name({describe(right.tile, !right.isTransposed, depth, 0)});
    for (unsigned block = 0; block < blocks; ++block) {
      std::string ofLeft =
          held ? name(squaresOf(*held, right.type, block * kStep, depth))
               : name({describe(shared->tile, shared->isTransposed, depth,
                                block * kGroupRows)});
      // The last flags are for factors whose depth is not contiguous.
      stream << "\n\twgmma.mma_async.sync.aligned.m64n" << side << "k16.f32"
             << type << type << " "
             << registerList(sumIndex(2 * block, 0, columns), count / blocks)
             << ", " << ofLeft << ", " << ofRight << flag(sum || depth > 0)
             << ", 1, 1" << (held ? "" : flag(shared->isTransposed))
             << flag(!right.isTransposed) << ";";
    }
  }
  stream << "\n\twgmma.commit_group.sync.aligned;";

  Exprs initial(sum ? count : 0);
  for (unsigned index = 0; index < initial.size(); ++index)
    initial[sumIndex(index / columns, index % columns, columns)] =
        sum->values()[index];
  Exprs results =
      inlinePtx(emit, text, SmallVector<Type>(count, emit.getF32Type()),
                operands, initial);
  sums = {2 * blocks, columns, [&](unsigned row, unsigned column) {
            return results[sumIndex(row, column, columns)];
          }};
}

// The wait takes the registers and gives them back, so LLVM can neither use the
// sums before it nor give the borrowed ones new values.
Fragment Product::await(int64_t younger) && {
  Emitter &emit = sums.at(0).emitter();
  return sums.with(
      inlinePtx(emit, "wgmma.wait_group.sync.aligned " + Twine(younger) + ";",
                SmallVector<Type>(sums.values().size(), emit.getF32Type()),
                borrowed, sums.values()));
}

GroupPart::GroupPart(const Consumer &consumer, int64_t rows, int64_t columns)
    : team(consumer.own), firstRow(consumer.group.emitter().i32(0)),
      firstColumn(firstRow), rows(rows), columns(columns), allRows(rows),
      allColumns(columns) {
  int64_t groups = consumer.all.size / kGroupThreads;
  bool byRows = rows % (groups * kGroupRows) == 0;
  int64_t &count = byRows ? this->rows : this->columns;
  count /= groups;
  (byRows ? firstRow : firstColumn) = consumer.group * count;
}

std::vector<GroupPart> GroupPart::cut(Side side) const {
  bool byRows = side == Side::Rows;
  std::vector<GroupPart> pieces((byRows ? rows : columns) / kGroupRows, *this);
  for (auto [index, piece] : llvm::enumerate(pieces)) {
    Expr &first = byRows ? piece.firstRow : piece.firstColumn;
    first = first + index * kGroupRows;
    (byRows ? piece.rows : piece.columns) = kGroupRows;
  }
  return pieces;
}

Product GroupPart::multiply(const Factor &left, const Factor &right,
                            const std::optional<Fragment> &sum) const {
  return {left.slice(Side::Rows, firstRow, rows),
          right.slice(Side::Columns, firstColumn, columns), sum};
}

void GroupPart::store(const Fragment &pairs, const Factor &whole) const {
  storeSquares(team, pairs,
               whole.slice(Side::Rows, firstRow, rows)
                   .slice(Side::Columns, firstColumn, columns));
}

Patch GroupPart::patch(int64_t realRows, int64_t realColumns) const {
  Patch patch(team, rows, columns);
  auto move = [](Strip &strip, Expr first, int64_t mostFirst, int64_t real) {
    strip.first = strip.first + first;
    strip.lastFirst += mostFirst;
    strip.total = real;
  };
  move(patch.rowStrip, firstRow, allRows - rows, realRows);
  move(patch.columnStrip, firstColumn, allColumns - columns, realColumns);
  // A warpgroup may have an odd number of squares.
  patch.columnStrip.count = columns;
  return patch;
}

// One stmatrix stores 2 x 2 squares, down and then across. Each lane points to
// one of their rows in shared memory, in order.
SharedTile::Place placeOfSquares(Team team, const Factor &target) {
  Expr lane = team.thread % kWarpSize;
  Expr down = team.thread / kWarpSize * kStep + (lane & kSquare);
  Expr across = (lane >> 4) * kSquare, line = lane & 7;
  return target.isTransposed ? target.tile.place(across + line, down)
                             : target.tile.place(down + line, across);
}

void storeSquares(Team team, const Fragment &pairs, const Factor &target,
                  SharedTile::Place own) {
  Emitter &emit = team.thread.emitter();
  const SharedTile &tile = target.tile;
  bool turns = target.isTransposed;
  if (!own.offset.value())
    own = placeOfSquares(team, target);
  for (unsigned row = 0; row < pairs.rows(); row += 2)
    for (unsigned pair = 0; pair < pairs.columns(); pair += 2) {
      int64_t rows = row * kSquare * (team.size / kWarpSize);
      int64_t columns = pair * kSquare;
      Pointer to =
          turns ? tile.at(own, columns, rows) : tile.at(own, rows, columns);
      SmallVector<Value> squares;
      for (unsigned index :
           llvm::seq(pair, std::min(pair + 2, pairs.columns())))
        squares.append({pairs.at(row, index), pairs.at(row + 1, index)});
      NVVM::StMatrixOp::create(
          emit, to.address, squares,
          turns ? NVVM::MMALayout::col : NVVM::MMALayout::row,
          emit.getAttr<NVVM::LdStMatrixShapeAttr>(kSquare, kSquare),
          NVVM::LdStMatrixEltType::B16);
    }
}

} // namespace meshattn::kernels::gpu::hopper
