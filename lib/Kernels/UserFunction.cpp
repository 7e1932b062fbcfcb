#include "Kernels/UserFunction.h"

#include "Dialect/Tile/Transforms/ScalarOps.h"
#include "meshattn/Autodiff/Scalar.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;

namespace meshattn::kernels {

std::string canonicalText(Operation *op) {
  OpPrintingFlags flags;
  flags.useLocalScope().assumeVerified().enableDebugInfo(false);
  flags.printGenericOpForm(false).printValueUsers(false);
  flags.printUniqueSSAIDs(false).printNameLocAsPrefix(false);
  flags.elideLargeElementsAttrs(std::numeric_limits<int64_t>::max());
  std::string text;
  llvm::raw_string_ostream out(text);
  op->print(out, flags);
  return text;
}

LogicalResult UserFunction::verify(Region &region, StringRef name,
                                   FunctionType type, bool needsDerivative) {
  auto refuse = [&] {
    return region.getParentOp()->emitOpError() << "has a " << name << " that ";
  };
  if (region.front().empty() || !isa<YieldOp>(region.front().back()))
    return refuse() << "does not end in 'kernel.yield'";
  UserFunction function(region);
  Builder builder(region.getContext());
  if (type && type != builder.getFunctionType(region.getArgumentTypes(),
                                              function.result().getType()))
    return refuse() << "is not of type " << type;
  for (Type argument : region.getArgumentTypes())
    if (!isReplayable(argument))
      return refuse() << "cannot use the type " << argument;
  auto check = [&](Block &body) -> LogicalResult {
    for (Operation &op : llvm::drop_end(body))
      if (llvm::Error error = checkReplayable(&op))
        return refuse() << llvm::toString(std::move(error));
    return success();
  };
  if (LogicalResult own = check(region.front());
      failed(own) || !needsDerivative)
    return own;
  OwningOpRef<func::FuncOp> both = function.withDerivative();
  return both ? check(both->front()) : failure();
}

OwningOpRef<func::FuncOp> UserFunction::copy() const {
  OpBuilder builder(result().getContext());
  auto function = func::FuncOp::create(
      result().getLoc(), "f",
      builder.getFunctionType(block->getArgumentTypes(), result().getType()));
  IRMapping mapping;
  block->getParent()->cloneInto(&function.getBody(), mapping);
  function.front().back().erase();
  builder.setInsertionPointToEnd(&function.front());
  func::ReturnOp::create(builder, result().getLoc(), mapping.lookup(result()));
  return function;
}

uint64_t UserFunction::hash() const {
  return llvm::xxh3_64bits(canonicalText(*copy()));
}

OwningOpRef<func::FuncOp> UserFunction::withDerivative() const {
  OwningOpRef<func::FuncOp> function = copy();
  Operation *exit = &function->front().back();
  OpBuilder builder(exit);
  Value value = exit->getOperand(0);
  Value one = arith::ConstantOp::create(builder, value.getLoc(),
                                        builder.getOneAttr(value.getType()));
  FailureOr<SmallVector<Value>> slopes =
      autodiff::pullBack(builder, function->getArgument(0), value, one);
  if (failed(slopes))
    return {};
  exit->insertOperands(1, *slopes);
  function->setType(builder.getFunctionType(function->getArgumentTypes(),
                                            exit->getOperandTypes()));
  return function;
}

Exprs UserFunction::apply(ArrayRef<Expr> arguments, bool withSlope) const {
  return applyCopy(arguments.front().emitter(),
                   withSlope ? withDerivative()->front() : body(), arguments);
}

} // namespace meshattn::kernels
