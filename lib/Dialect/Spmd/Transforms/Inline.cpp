#include "meshattn/Dialect/Spmd/Transforms/Annotations.h"
#include "meshattn/Dialect/Spmd/Transforms/Passes.h"

#include "mlir/IR/IRMapping.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;

namespace meshattn::spmd {

#define GEN_PASS_DEF_INLINEPASS
#include "meshattn/Dialect/Spmd/Transforms/Passes.h.inc"

namespace {

/// Nested calls multiply, so a short text can stand for a huge program.
constexpr int64_t kMaxInlinedOps = 1 << 20;
constexpr size_t kMaxCallDepth = 256;

class Inliner {
public:
  explicit Inliner(ModuleOp module) : symbols(module) {}

  LogicalResult inlineCallsIn(func::FuncOp function) {
    if (!active.insert(function).second)
      return function.emitOpError() << "calls itself, directly or not, so it "
                                       "cannot be inlined";
    SmallVector<func::CallOp> calls;
    function.walk([&](func::CallOp call) { calls.push_back(call); });
    for (func::CallOp call : calls)
      if (failed(inlineCall(call)))
        return failure();
    active.erase(function);
    return success();
  }

private:
  LogicalResult inlineCall(func::CallOp call) {
    auto callee = symbols.lookup<func::FuncOp>(call.getCallee());
    if (!callee || callee.isExternal() ||
        callee->hasAttr(SpmdDialect::kPerDevice))
      return call.emitOpError() << "calls @" << call.getCallee()
                                << ", which has no global body to inline";
    if (active.size() > kMaxCallDepth)
      return call.emitOpError()
             << "is nested deeper than the limit of " << kMaxCallDepth;
    if (failed(inlineCallsIn(callee)))
      return failure();

    OpBuilder builder(call);
    auto constrain = [&](Value value, ShardingAttr sharding) -> Value {
      if (!sharding)
        return value;
      return ConstraintOp::create(builder, call.getLoc(), value, sharding);
    };
    IRMapping mapping;
    for (auto [argument, operand] :
         llvm::zip_equal(callee.getArguments(), call.getOperands()))
      mapping.map(argument, constrain(operand, writtenSharding(argument)));
    for (Operation &op : callee.front().without_terminator()) {
      if (++inlinedOps > kMaxInlinedOps)
        return call.emitOpError() << "takes the program past the limit of "
                                  << kMaxInlinedOps << " ops";
      builder.clone(op, mapping);
    }
    for (auto [number, value] :
         llvm::enumerate(callee.front().getTerminator()->getOperands()))
      call.getResult(number).replaceAllUsesWith(
          constrain(mapping.lookup(value), writtenSharding(callee, number)));
    call.erase();
    return success();
  }

  SymbolTable symbols;
  DenseSet<Operation *> active;
  int64_t inlinedOps = 0;
};

struct InlinePass : impl::InlinePassBase<InlinePass> {
  void runOnOperation() override {
    FailureOr<SmallVector<func::FuncOp>> functions =
        globalFunctions(getOperation());
    if (failed(functions))
      return signalPassFailure();
    Inliner inliner(getOperation());
    for (func::FuncOp function : *functions)
      if (failed(inliner.inlineCallsIn(function)))
        return signalPassFailure();

    IRRewriter rewriter(&getContext());
    SymbolTableCollection tables;
    SymbolUserMap users(tables, getOperation());
    for (func::FuncOp function : *functions) {
      if (function.isPrivate() && users.useEmpty(function))
        function.erase();
      else
        (void)runRegionDCE(rewriter, function.getBody());
    }
  }
};

} // namespace
} // namespace meshattn::spmd
