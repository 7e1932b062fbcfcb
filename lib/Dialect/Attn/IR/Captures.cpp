#include "Dialect/Attn/IR/Verification.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace meshattn;
using namespace meshattn::attn;

static ValueRange capturesOf(Operation *op) {
  if (auto scoring = dyn_cast<Scoring>(op))
    return scoring.getCaptures();
  if (auto classes = dyn_cast<TileClassesOp>(op))
    return classes.getCaptures();
  return {};
}

SmallVector<int64_t> attn::capturesReadBy(Region &function) {
  SetVector<int64_t, SmallVector<int64_t>> numbers;
  for (CapturedOp read : function.getOps<CapturedOp>())
    numbers.insert(read.getNumberAttr().getInt());
  return numbers.takeVector();
}

Value CapturedOp::getCapture() {
  ValueRange captures = capturesOf((*this)->getParentOp());
  return getNumber() < captures.size() ? captures[getNumber()] : Value();
}

LogicalResult CapturedOp::verify() {
  Operation *parent = (*this)->getParentOp();
  if (isa<NeedsOp>(parent))
    return success();
  if (!isa<Scoring, TileClassesOp>(parent))
    return emitOpError() << "belongs in a score_mod or a mask_mod";
  if (!getCapture())
    return emitOpError() << "reads capture " << getNumber()
                         << ", but its attention has "
                         << capturesOf(parent).size();
  auto type = cast<RankedTensorType>(getCapture().getType());
  if (type.getRank() != std::ssize(getIndices()))
    return emitOpError() << "has " << getIndices().size()
                         << " indices, but capture " << getNumber() << " is a "
                         << type;
  Type read = type.getElementType();
  if (read.isFloat(16))
    read = Float32Type::get(getContext());
  else if (read.isInteger(8))
    read = IntegerType::get(getContext(), 32);
  if (getType() != read)
    return emitOpError() << "reads a " << type << ", so it gives " << read;
  if (llvm::any_of(shapeOf(type),
                   [](Size size) { return exceeds(size, kMaxTokens); }))
    return emitOpError() << "reads a " << type << ", but a dimension may have "
                         << kMaxTokens << " items at most";
  return success();
}
