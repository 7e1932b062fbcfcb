#include "Kernels/UserFunction.h"

#include "Dialect/Tile/Transforms/ScalarOps.h"
#include "meshattn/Autodiff/Scalar.h"
#include "meshattn/Compiler/Parse.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Support/DebugStringHelper.h"
#include "llvm/Support/xxhash.h"

#include <mutex>

using namespace mlir;

namespace meshattn::kernels {

/// The function has a context of its own, since descriptors are read in passes,
/// which may not load dialects.
struct UserFunction::Parsed {
  Block &body() const { return op.get()->getRegion(0).front(); }
  Value result() const { return body().getTerminator()->getOperand(0); }

  /// Gives the kernel's value for each of the first `count` ops.
  DenseMap<Value, Expr> run(Emitter &emit, const Layout &layout,
                            ArrayRef<Expr> arguments, size_t count) const {
    DenseMap<Value, Expr> values;
    for (auto [argument, value] :
         llvm::zip_equal(body().getArguments(), arguments))
      values[argument] = value;
    for (Operation &step :
         llvm::make_range(body().begin(), std::next(body().begin(), count))) {
      Exprs operands;
      for (Value operand : step.getOperands())
        operands.push_back(values.at(operand));
      values[step.getResult(0)] = replay(emit, layout, &step, operands);
    }
    return values;
  }

  MLIRContext context{MLIRContext::Threading::DISABLED};
  OwningOpRef<Operation *> op;
  uint64_t hash = 0;
  /// How many ops the text has. Those of a derivative follow them.
  size_t written = 0;
  Value derivative;
};

/// Appends the ops of the derivative by the first argument.
static FailureOr<Value> appendDerivative(Block &body) {
  auto builder = OpBuilder::atBlockTerminator(&body);
  Value result = body.getTerminator()->getOperand(0);
  Value one = arith::ConstantOp::create(builder, result.getLoc(),
                                        builder.getOneAttr(result.getType()));
  FailureOr<SmallVector<Value>> slopes =
      autodiff::pullBack(builder, body.getArgument(0), result, one);
  if (failed(slopes))
    return failure();
  return slopes->front();
}

// Verifying a launch reads its kernel's descriptor, so a model's few functions
// are asked for thousands of times.
llvm::Expected<UserFunction> UserFunction::parse(StringRef text,
                                                 FunctionType type) {
  constexpr unsigned kMostKept = 512;
  static std::mutex mutex;
  // Never destroyed, as LLVM's own globals may go first.
  static auto &kept = *new llvm::StringMap<UserFunction>;
  std::string key = (type ? debugString(type) : "") + '\0' + text.str();
  std::scoped_lock lock(mutex);
  if (auto known = kept.find(key); known != kept.end())
    return known->second;
  llvm::Expected<UserFunction> function = parseAnew(text, type);
  if (kept.size() == kMostKept)
    kept.clear();
  if (function)
    kept[key] = *function;
  return function;
}

llvm::Expected<UserFunction> UserFunction::parseAnew(StringRef text,
                                                     FunctionType type) {
  auto parsed = std::make_shared<Parsed>();
  MLIRContext &context = parsed->context;
  context
      .loadDialect<arith::ArithDialect, func::FuncDialect, math::MathDialect>();
  std::string cause;
  ScopedDiagnosticHandler handler(&context, [&](Diagnostic &diagnostic) {
    if (cause.empty())
      cause = diagnostic.str();
  });
  if (checkSource({text, ""}, &context))
    parsed->op = parseSourceString(text.str(), &context);
  if (!parsed->op)
    return llvm::createStringError("cannot be read: " + cause);

  auto function = dyn_cast<func::FuncOp>(*parsed->op);
  if (!function || function.getNumResults() != 1 ||
      (type && debugString(function.getFunctionType()) != debugString(type)) ||
      !function.getBody().hasOneBlock() ||
      !isa<func::ReturnOp>(function.front().back()))
    return llvm::createStringError(
        "must be a one-block function " +
        (type ? "of type " + debugString(type) : "with one result"));
  Builder builder(&context);
  for (Type argument : function.getArgumentTypes())
    if (!importType(builder, argument))
      return llvm::createStringError("cannot use the type " +
                                     debugString(argument));

  auto check = [&]() -> llvm::Error {
    for (Operation &op : function.front().without_terminator())
      if (llvm::Error error = checkReplayable(&op))
        return error;
    return llvm::Error::success();
  };
  if (llvm::Error error = check())
    return error;
  parsed->hash = llvm::xxh3_64bits(text);
  parsed->written = function.front().getOperations().size() - 1;

  if (type && type.getResult(0).isFloat()) {
    FailureOr<Value> derivative = appendDerivative(function.front());
    if (failed(derivative))
      return llvm::createStringError("cannot be differentiated: " + cause);
    if (llvm::Error error = check())
      return error;
    parsed->derivative = *derivative;
  }
  UserFunction result;
  result.parsed = parsed;
  return result;
}

uint64_t UserFunction::hash() const { return parsed->hash; }

FunctionType UserFunction::type(MLIRContext *context) const {
  Builder builder(context);
  SmallVector<Type> arguments;
  for (Type argument : parsed->body().getArgumentTypes())
    arguments.push_back(importType(builder, argument));
  return builder.getFunctionType(
      arguments, importType(builder, parsed->result().getType()));
}

Expr UserFunction::evaluate(Emitter &emit, const Layout &layout,
                            ArrayRef<Expr> arguments) const {
  return parsed->run(emit, layout, arguments, parsed->written)
      .at(parsed->result());
}

UserFunction::Differential
UserFunction::differentiate(const Layout &layout,
                            ArrayRef<Expr> arguments) const {
  DenseMap<Value, Expr> values =
      parsed->run(arguments.front().emitter(), layout, arguments,
                  parsed->body().getOperations().size() - 1);
  int64_t lanes = 1;
  for (Expr argument : arguments)
    lanes = std::max(lanes, argument.lanes());
  return {values.at(parsed->result()).broadcast(lanes),
          values.at(parsed->derivative).broadcast(lanes)};
}

Range UserFunction::range(const Layout &layout,
                          ArrayRef<Range> arguments) const {
  Emitter &emit = arguments.front().least.emitter();
  Type i64 = emit.getI64Type();
  Block &body = parsed->body();
  // A float has no entry.
  DenseMap<Value, Range> ranges;
  for (auto [argument, range] : llvm::zip_equal(body.getArguments(), arguments))
    ranges[argument] = {range.least.to(i64), range.greatest.to(i64)};
  for (Operation &op : body.without_terminator()) {
    if (op.getResult(0).getType().isFloat())
      continue;
    SmallVector<Range> operands;
    for (Value operand : op.getOperands())
      operands.push_back(ranges.lookup(operand));
    ranges[op.getResult(0)] = rangeOf(emit, layout, &op, operands);
  }
  return ranges.at(parsed->result());
}

} // namespace meshattn::kernels
