#include "meshattn/Dialect/Tile/Transforms/Passes.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace meshattn::tile {

static void setType(Value tile, Shape shape, Attribute layout) {
  if (isTile(tile))
    tile.setType(
        RankedTensorType::get(shape, getElementTypeOrSelf(tile), layout));
}

/// Of a row or a column.
static int64_t lengthOf(Value indices) {
  Shape shape = shapeOf(indices);
  return shape[0] == 1 ? shape[1] : shape[0];
}

/// The value that a loop starts from, if `value` is one that it carries. Those
/// come last among its operands and among its region's arguments.
static Value initOf(Value value) {
  auto argument = dyn_cast<BlockArgument>(value);
  if (!argument || !isTile(value))
    return {};
  Operation *loop = argument.getOwner()->getParentOp();
  unsigned fromEnd =
      argument.getOwner()->getNumArguments() - argument.getArgNumber();
  if (!isa<ForOp, ForVisibleOp, scf::ForOp>(loop) ||
      fromEnd > loop->getNumResults())
    return {};
  return loop->getOperand(loop->getNumOperands() - fromEnd);
}

static Shape resultShape(Operation *op, Value result, const Layouts &layouts) {
  if (auto dot = dyn_cast<DotOp>(op))
    return sidesOf(dot).first;
  Shape shape = shapeOf(result);
  auto tiles = llvm::filter_to_vector(op->getOperands(), isTile);
  if (isa<SplatOp, LoadOp>(op)) {
    auto *source = tiles.begin();
    for (int64_t &side : shape)
      if (ShapedType::isDynamic(side))
        side = tiles.empty() ? layouts.size(op) : lengthOf(*source++);
    return shape;
  }
  Shape common = commonShape(tiles).value_or(shape);
  return {shape[0] == 1 ? 1 : common[0], shape[1] == 1 ? 1 : common[1]};
}

static void assign(Operation *op, const Layouts &layouts) {
  for (Region &region : op->getRegions())
    for (Block &block : region) {
      for (BlockArgument argument : block.getArguments()) {
        Shape shape = shapeOf(argument);
        if (Value init = initOf(argument)) {
          argument.setType(init.getType());
        } else if (isTile(argument)) {
          shape[shape[0] == 1] = layouts.size(op);
          setType(argument, shape, layouts.usual);
        }
      }
      for (Operation &inner : block)
        assign(&inner, layouts);
    }
  if (op->getNumRegions() > 0 && !isa<MapOp>(op)) {
    for (auto [result, yielded] : llvm::zip(
             op->getResults(), op->getRegion(0).front().back().getOperands()))
      result.setType(yielded.getType());
    return;
  }
  Attribute layout;
  if (isa<LoadOp, DotOp>(op))
    layout = layouts.of(op);
  else if (auto matrix = llvm::find_if(op->getOperands(), isMatrix);
           matrix != op->operand_end() && !isa<ReduceOp>(op))
    layout = layoutOf(*matrix);
  for (Value result : llvm::make_filter_range(op->getResults(), isTile))
    setType(result, resultShape(op, result, layouts),
            layout ? layout : layouts.usual);
  if (auto dot = dyn_cast<DotOp>(op))
    for (Value sum = dot.getSum(); sum; sum = initOf(sum))
      sum.setType(dot.getType());
}

void assignLayouts(KernelOp program, const Layouts &layouts) {
  program.walk([](ConvertOp earlier) {
    earlier.replaceAllUsesWith(earlier.getInput());
    earlier.erase();
  });
  assign(program, layouts);
}

void convertLayout(OpOperand &use, Attribute layout) {
  OpBuilder builder(use.getOwner());
  auto type = cast<RankedTensorType>(use.get().getType());
  use.set(builder.createOrFold<ConvertOp>(
      use.get().getLoc(), type.cloneWithEncoding(layout), use.get()));
}

} // namespace meshattn::tile
