#include "Target/Hopper/Wgmma.h"

#include "Target/Gpu/InlinePtx.h"
#include "Target/Gpu/Patch.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {
namespace {

/// A factor as wgmma sees it: a depth to sum over, and its other side.
class SharedOperand {
public:
  SharedOperand(const SwizzledTile &tile, bool sumsOverRows)
      : tile(tile), sumsOverRows(sumsOverRows) {}

  int64_t depth() const { return sumsOverRows ? tile.rows() : tile.width(); }
  int64_t side() const {
    return sumsOverRows ? paddedWidth(tile.element(), tile.width())
                        : tile.rows();
  }
  /// The instruction's flag for an operand whose depth is not contiguous.
  StringRef transposition() const { return sumsOverRows ? ", 1" : ", 0"; }

  /// The descriptor of 16 of the depth, for the side from `first` on.
  Expr describe(int64_t depth, int64_t first = 0) const;

private:
  const SwizzledTile &tile;
  bool sumsOverRows;
};

} // namespace

// A descriptor counts bytes in sixteens.
//
//   bits  0-13   the address
//        16-29   from panel to panel, which matters only along the side
//        32-45   from eight rows to the next eight
//        62-63   1 for the 128-byte swizzle
Expr SharedOperand::describe(int64_t depth, int64_t first) const {
  Expr start = tile.panel(0).address;
  Emitter &emit = start.emitter();
  int64_t row = sumsOverRows ? depth : first;
  int64_t column = sumsOverRows ? first : depth;
  int64_t width = panelWidth(tile.element());
  int64_t offset = column / width * tile.panelStride() + row * kPanelPitch +
                   column % width * (kPanelPitch / width);
  int64_t leading = sumsOverRows ? tile.panelStride() >> 4 : 1;
  Expr address = emit.make<LLVM::PtrToIntOp>(emit.getI32Type(), start.value());
  Expr low = ((address >> 4) & 0x3fff) + ((offset >> 4) + (leading << 16));
  return low.zeroExtend(emit.getI64Type()) |
         ((kTileAlignment >> 4 << 32) | (int64_t{1} << 62));
}

Factor transposed(const SwizzledTile &tile) {
  Factor factor(tile);
  factor.isTransposed = true;
  return factor;
}

/// The order in which wgmma lists the sums of `row` and the row after it.
static unsigned sumIndex(unsigned row, unsigned column, unsigned columns) {
  return row / 2 * 2 * columns + column / 2 * 4 + row % 2 * 2 + column % 2;
}

/// Emits the fence, every wgmma and the commit as one statement, so that no
/// move of LLVM's can come between them. `left` gives the operands of the left
/// factor's block of 64 rows at a depth.
static Fragment start(int64_t rows, function_ref<Exprs(int64_t, int64_t)> left,
                      StringRef leftTransposition, const Factor &factor,
                      const std::optional<Fragment> &sum) {
  Emitter &emit = factor.tile.panel(0).address.emitter();
  SharedOperand right(factor.tile, !factor.isTransposed);
  unsigned columns = heldColumns(right.side());
  unsigned blocks = rows / kGroupRows, count = blocks * 2 * columns;
  StringRef type = factor.tile.element().isBF16() ? ".bf16" : ".f16";

  Exprs operands;
  auto name = [&](const Exprs &values) {
    size_t first = count + operands.size();
    operands.append(values);
    return values.size() == 1 ? "$" + std::to_string(first)
                              : registerList(first, values.size());
  };
  std::string text = "wgmma.fence.sync.aligned;";
  llvm::raw_string_ostream stream(text);
  for (int64_t depth = 0; depth < right.depth(); depth += kStep) {
    std::string descriptor = name({right.describe(depth)});
    for (unsigned block = 0; block < blocks; ++block)
      stream << "\n\twgmma.mma_async.sync.aligned.m64n" << right.side()
             << "k16.f32" << type << type << " "
             << registerList(sumIndex(2 * block, 0, columns), count / blocks)
             << ", " << name(left(block, depth)) << ", " << descriptor
             << (sum || depth > 0 ? ", 1" : ", 0") << ", 1, 1"
             << leftTransposition << right.transposition() << ";";
  }
  stream << "\n\twgmma.commit_group.sync.aligned;";

  Exprs initial(sum ? count : 0);
  for (unsigned index = 0; index < initial.size(); ++index)
    initial[sumIndex(index / columns, index % columns, columns)] =
        sum->values()[index];
  Exprs sums =
      inlinePtx(emit, text, SmallVector<Type>(count, emit.getF32Type()),
                operands, initial);
  return {2 * blocks, columns, [&](unsigned row, unsigned column) {
            return sums[sumIndex(row, column, columns)];
          }};
}

Product::Product(const Factor &left, const Factor &right,
                 const std::optional<Fragment> &sum) {
  SharedOperand operand(left.tile, left.isTransposed);
  auto describe = [&](int64_t block, int64_t depth) {
    return Exprs{operand.describe(depth, block * kGroupRows)};
  };
  sums = start(operand.side(), describe, operand.transposition(), right, sum);
}

Product::Product(const PackedTile &left, const Factor &right,
                 const std::optional<Fragment> &sum)
    : borrowed(left.pairs.values()) {
  auto squares = [&](int64_t block, int64_t depth) {
    Exprs registers;
    for (unsigned square = 0; square < 4; ++square)
      registers.push_back(
          left.pairs.at(2 * block + square % 2, depth / kSquare + square / 2));
    return registers;
  };
  sums = start(left.pairs.rows() / 2 * kGroupRows, squares, "", right, sum);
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

} // namespace meshattn::kernels::gpu::hopper
