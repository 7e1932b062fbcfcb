//===- Propagate.cpp - Inferring shardings --------------------------------===//
//
// A dimension takes the axes of the first neighbour that offers some, and from
// then on only gains further ones. So the sweeps end.
//
//===----------------------------------------------------------------------===//

#include "meshattn/Dialect/Spmd/IR/Shardable.h"
#include "meshattn/Dialect/Spmd/Transforms/Annotations.h"
#include "meshattn/Dialect/Spmd/Transforms/Passes.h"

using namespace mlir;

namespace meshattn::spmd {

#define GEN_PASS_DEF_PROPAGATEPASS
#include "meshattn/Dialect/Spmd/Transforms/Passes.h.inc"

namespace {

class Propagator {
public:
  Propagator(func::FuncOp function, const Mesh &mesh)
      : function(function), mesh(mesh),
        returned(function.front().getTerminator()->getOperands()) {}

  void run() {
    // A result and the argument that it aliases share a buffer, so a sharding
    // written on either binds both.
    for (unsigned result = 0; result < returned.size(); ++result)
      if (auto argument = aliasedArgument(function, result))
        if (ShardingAttr sharding = writtenSharding(function, result))
          function.setArgAttr(*argument, SpmdDialect::kSharding, sharding);

    do {
      changed = false;
      for (Operation &op : function.front())
        visit(&op);
      for (Operation &op : llvm::reverse(function.front()))
        visit(&op);
    } while (changed);
    annotate();
  }

private:
  Sharding &shardingOf(Value value) {
    auto [entry, isNew] = shardings.try_emplace(value);
    if (isNew)
      entry->second = mesh.resolve(writtenSharding(value), value.getType());
    return entry->second;
  }

  /// Splits `value` further where `offered` does.
  void offer(Value value, const Sharding &offered) {
    if (writtenSharding(value))
      return;
    Sharding &sharding = shardingOf(value);
    for (auto [dim, wanted] : llvm::zip_equal(sharding, offered))
      changed |= dim.refine(wanted, usedAxes(sharding));
  }

  /// The sharding that result `number` of the function has so far.
  Sharding resultSharding(unsigned number) {
    if (ShardingAttr written = writtenSharding(function, number))
      return mesh.resolve(written, returned[number].getType());
    if (auto argument = aliasedArgument(function, number))
      return shardingOf(function.getArgument(*argument));
    return shardingOf(returned[number]);
  }

  void visit(Operation *op) {
    if (auto constraint = dyn_cast<ConstraintOp>(op))
      return offer(constraint.getInput(), shardingOf(constraint));
    if (isa<func::ReturnOp>(op)) {
      for (auto [number, value] : llvm::enumerate(returned)) {
        offer(value, resultSharding(number));
        if (auto argument = aliasedArgument(function, number))
          offer(function.getArgument(*argument), shardingOf(value));
      }
      return;
    }
    auto shardable = dyn_cast<ShardableOpInterface>(op);
    if (!shardable)
      return;
    SmallVector<Value> values(op->getOperands());
    llvm::append_range(values, op->getResults());
    ShardingRule rule = shardable.getShardingRule();
    Sharding factors = rule.assign(llvm::map_to_vector(
        values, [&](Value value) { return shardingOf(value); }));
    for (auto [number, value] : llvm::enumerate(values))
      offer(value, rule.project(factors, number, value.getType()));
  }

  void annotate() {
    auto attribute = [&](Value value) {
      ShardingAttr written = writtenSharding(value);
      return written ? written : mesh.shardingAttr(shardingOf(value));
    };
    for (unsigned number = 0; number < returned.size(); ++number) {
      std::optional<unsigned> alias = aliasedArgument(function, number);
      if (!writtenSharding(function, number))
        function.setResultAttr(
            number, SpmdDialect::kSharding,
            attribute(alias ? function.getArgument(*alias) : returned[number]));
    }
    for (BlockArgument argument : function.getArguments())
      function.setArgAttr(argument.getArgNumber(), SpmdDialect::kSharding,
                          attribute(argument));
    for (Operation &op : function.front()) {
      if (op.getNumResults() == 0 || isa<ConstraintOp>(op))
        continue;
      SmallVector<Attribute> all;
      for (Value result : op.getResults())
        all.push_back(attribute(result));
      op.setAttr(SpmdDialect::kShardings, ArrayAttr::get(op.getContext(), all));
    }
  }

  func::FuncOp function;
  const Mesh &mesh;
  ValueRange returned;
  DenseMap<Value, Sharding> shardings;
  bool changed = false;
};

struct PropagatePass : impl::PropagatePassBase<PropagatePass> {
  void runOnOperation() override {
    FailureOr<SmallVector<func::FuncOp>> functions =
        globalFunctions(getOperation());
    if (failed(functions))
      return signalPassFailure();
    Mesh mesh = Mesh::of(getOperation());
    if (mesh.isDeclared())
      for (func::FuncOp function : *functions)
        Propagator(function, mesh).run();
  }
};

} // namespace
} // namespace meshattn::spmd
