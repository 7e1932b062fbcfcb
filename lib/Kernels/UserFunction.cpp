#include "Kernels/UserFunction.h"

#include "Dialect/Tile/Transforms/ScalarOps.h"
#include "meshattn/Autodiff/Scalar.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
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

static OwningOpRef<func::FuncOp> copyOf(Region &region) {
  Value result = region.front().back().getOperand(0);
  OpBuilder builder(region.getContext());
  auto type =
      builder.getFunctionType(region.getArgumentTypes(), result.getType());
  auto function = func::FuncOp::create(result.getLoc(), "f", type);
  IRMapping mapping;
  region.cloneInto(&function.getBody(), mapping);
  function.front().back().erase();
  builder.setInsertionPointToEnd(&function.front());
  func::ReturnOp::create(builder, result.getLoc(), mapping.lookup(result));
  return function;
}

uint64_t hashFunction(Region &function) {
  return llvm::xxh3_64bits(canonicalText(*copyOf(function)));
}

/// A copy that takes what it would read as further arguments, and returns the
/// result and its derivatives `by` some arguments. Null after a diagnostic.
static OwningOpRef<func::FuncOp> asArithmetic(Region &region,
                                              ArrayRef<unsigned> by) {
  OwningOpRef<func::FuncOp> function = copyOf(region);
  Block &body = function->front();
  for (CapturedOp read :
       llvm::make_early_inc_range(body.getOps<CapturedOp>())) {
    read.replaceAllUsesWith(body.addArgument(read.getType(), read.getLoc()));
    read.erase();
  }
  if (by.empty())
    return function;
  Operation *exit = &body.back();
  OpBuilder builder(exit);
  auto inputs = llvm::map_to_vector(
      by, [&](unsigned number) -> Value { return body.getArgument(number); });
  Value value = exit->getOperand(0);
  Value one = arith::ConstantOp::create(builder, value.getLoc(),
                                        builder.getOneAttr(value.getType()));
  FailureOr<SmallVector<Value>> slopes =
      autodiff::pullBack(builder, inputs, value, one);
  if (failed(slopes))
    return {};
  // They multiply a score's cotangent, which has the score's type.
  for (Value &slope : *slopes)
    if (slope.getType() != value.getType())
      slope = arith::TruncFOp::create(builder, value.getLoc(), value.getType(),
                                      slope);
  exit->insertOperands(1, *slopes);
  return function;
}

LogicalResult verifyFunction(Region &region, StringRef name, FunctionType type,
                             ArrayRef<unsigned> by) {
  auto refuse = [&] {
    return region.getParentOp()->emitOpError() << "has a " << name << " that ";
  };
  if (region.front().empty() || !isa<YieldOp>(region.front().back()))
    return refuse() << "does not end in 'kernel.yield'";
  Builder builder(region.getContext());
  auto results = region.front().back().getOperandTypes();
  if (type &&
      type != builder.getFunctionType(region.getArgumentTypes(), results))
    return refuse() << "is not of type " << type;
  for (Type argument : region.getArgumentTypes())
    if (!isReplayable(argument))
      return refuse() << "cannot use the type " << argument;
  auto check = [&](Block &body) -> LogicalResult {
    for (Operation &op : llvm::drop_end(body))
      if (!type || !isa<CapturedOp>(op))
        if (llvm::Error error = checkReplayable(&op))
          return refuse() << llvm::toString(std::move(error));
    return success();
  };
  if (LogicalResult own = check(region.front()); failed(own) || by.empty())
    return own;
  OwningOpRef<func::FuncOp> both = asArithmetic(region, by);
  return both ? check(both->front()) : failure();
}

Exprs inlineFunction(Emitter &emit, Region &function, ArrayRef<Expr> arguments,
                     ArrayRef<unsigned> by) {
  OwningOpRef<func::FuncOp> copy = asArithmetic(function, by);
  Block &body = copy->front();
  auto op = tile::ApplyOp::create(emit, body.back().getOperandTypes(),
                                  unwrap(arguments));
  buildRegion(
      emit, op.getRegion(), op.getOperandTypes(), [&](const auto &given) {
        IRMapping values;
        values.map(body.getArguments(), unwrap(given));
        for (Operation &step : body.without_terminator())
          emit.clone(step, values);
        auto copied = [&](Value one) { return emit.wrap(values.lookup(one)); };
        return llvm::map_to_vector<4>(body.back().getOperands(), copied);
      });
  return emit.wrapAll(op.getResults());
}

} // namespace meshattn::kernels
