//===- Differentiate.cpp - Reverse mode on a global function --------------===//

#include "meshattn/Autodiff/Passes.h"
#include "meshattn/Dialect/Attn/IR/Attn.h"
#include "meshattn/Dialect/Spmd/Transforms/Annotations.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace meshattn {

#define GEN_PASS_DEF_DIFFERENTIATEPASS
#include "meshattn/Autodiff/Passes.h.inc"

namespace {

bool isFloat(Value value) {
  return isa<FloatType>(getElementTypeOrSelf(value));
}

class Differentiator {
public:
  explicit Differentiator(func::FuncOp function)
      : function(function), exit(function.front().getTerminator()),
        builder(exit) {}

  LogicalResult run() {
    SmallVector<Value> parameters;
    llvm::copy_if(function.getArguments(), std::back_inserter(parameters),
                  isFloat);
    varied.insert_range(parameters);
    SmallVector<Operation *> ops;
    for (Operation &op : function.front().without_terminator()) {
      if (llvm::none_of(op.getOperands(),
                        [&](Value value) { return varied.contains(value); }))
        continue;
      ops.push_back(&op);
      varied.insert_range(llvm::make_filter_range(op.getResults(), isFloat));
    }

    for (OpOperand &returned : exit->getOpOperands())
      if (isFloat(returned.get()))
        add(returned.get(), addCotangent(returned.getOperandNumber()));
    for (Operation *op : llvm::reverse(ops))
      if (llvm::any_of(
              op->getResults(),
              [&](Value value) { return cotangents.contains(value); }) &&
          failed(transpose(op)))
        return failure();
    for (Value parameter : parameters)
      addGradient(parameter);
    return success();
  }

private:
  DictionaryAttr shardedAs(spmd::ShardingAttr sharding) {
    NamedAttrList attributes;
    if (sharding)
      attributes.set(spmd::SpmdDialect::kSharding, sharding);
    return attributes.getDictionary(builder.getContext());
  }

  Value addCotangent(unsigned result) {
    unsigned number = function.getNumArguments();
    (void)function.insertArgument(
        number, function.getResultTypes()[result],
        shardedAs(spmd::writtenSharding(function, result)),
        NameLoc::get(builder.getStringAttr("cotangent" + Twine(result)),
                     function.getLoc()));
    return function.getArgument(number);
  }

  void addGradient(Value parameter) {
    unsigned number = function.getNumResults();
    exit->insertOperands(number, cotangentOrZero(parameter));
    (void)function.insertResult(number, parameter.getType(),
                                shardedAs(spmd::writtenSharding(parameter)));
  }

  void add(Value value, Value term) {
    if (!varied.contains(value))
      return;
    Value &sum = cotangents[value];
    sum = sum ? arith::AddFOp::create(builder, term.getLoc(), sum, term) : term;
  }

  Value cotangentOrZero(Value value) {
    if (Value known = cotangents.lookup(value))
      return known;
    return arith::ConstantOp::create(builder, value.getLoc(),
                                     builder.getZeroAttr(value.getType()));
  }

  /// Passes the cotangents of an op's results on to its operands.
  LogicalResult transpose(Operation *op) {
    return TypeSwitch<Operation *, LogicalResult>(op)
        .Case([&](attn::AttentionOp forward) {
          Value dout = cotangentOrZero(forward.getOut());
          auto grad = attn::AttentionGradOp::create(
              builder, op->getLoc(), forward, dout,
              cotangents.lookup(forward.getLse()));
          for (auto [operand, gradient] : llvm::zip_equal(
                   attn::differentiated(forward), grad.getResults()))
            add(operand->get(), gradient);
          return success();
        })
        .Case([&](spmd::ConstraintOp constraint) {
          add(constraint.getInput(),
              spmd::ConstraintOp::create(builder, op->getLoc(),
                                         cotangents.lookup(constraint),
                                         constraint.getSharding()));
          return success();
        })
        .Case([&](arith::AddFOp sum) {
          for (Value term : sum.getOperands())
            add(term, cotangents.lookup(sum));
          return success();
        })
        .Default([](Operation *op) {
          return op->emitOpError() << "cannot be differentiated, but a result "
                                      "of the function depends on it";
        });
  }

  func::FuncOp function;
  Operation *exit;
  OpBuilder builder;
  /// The float values that depend on a float argument.
  DenseSet<Value> varied;
  DenseMap<Value, Value> cotangents;
};

struct DifferentiatePass : impl::DifferentiatePassBase<DifferentiatePass> {
  void runOnOperation() override {
    if (failed(differentiate()))
      signalPassFailure();
  }

  LogicalResult differentiate() {
    auto entry = getOperation().lookupSymbol<func::FuncOp>("main");
    if (!entry || entry.isExternal())
      return getOperation().emitError("the program defines no function @main");
    if (entry->hasAttr(spmd::SpmdDialect::kPerDevice))
      return entry.emitError() << "@main is a per-device function; only a "
                                  "global one can be differentiated";
    if (failed(spmd::globalFunctions(getOperation())))
      return failure();
    return Differentiator(entry).run();
  }
};

} // namespace
} // namespace meshattn
