#include "meshattn/Dialect/Spmd/IR/Shardable.h"
#include "meshattn/Dialect/Spmd/Transforms/Annotations.h"
#include "meshattn/Dialect/Spmd/Transforms/Passes.h"
#include "meshattn/Dialect/Spmd/Transforms/Reshard.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;

namespace meshattn::spmd {

#define GEN_PASS_DEF_PARTITIONPASS
#include "meshattn/Dialect/Spmd/Transforms/Passes.h.inc"

namespace {

/// Builds the per-device body beside the global one, then swaps them.
class Partitioner {
public:
  Partitioner(func::FuncOp function, const Mesh &mesh)
      : function(function), mesh(mesh), builder(function.getContext()) {}

  LogicalResult run() {
    Block &global = function.front();
    Block *local =
        builder.createBlock(&function.getBody(), function.getBody().end());
    for (BlockArgument argument : global.getArguments()) {
      Sharding sharding = written(argument);
      Type type = localType(argument.getType(), sharding);
      shards[argument].emplace_back(
          sharding, local->addArgument(type, argument.getLoc()));
    }
    for (Operation &op : global.without_terminator()) {
      if (auto constraint = dyn_cast<ConstraintOp>(op))
        partition(constraint);
      else if (auto shardable = dyn_cast<ShardableOpInterface>(op)) {
        if (failed(partition(shardable)))
          return failure();
      } else if (isa<SpmdDialect>(op.getDialect()))
        return op.emitOpError() << "belongs in a per-device function, but @"
                                << function.getName() << " is not marked '"
                                << SpmdDialect::kPerDevice << "'";
      else
        replicate(op);
    }
    Operation *exit = global.getTerminator();
    SmallVector<Value> results;
    for (auto [number, value] : llvm::enumerate(exit->getOperands()))
      results.push_back(shard(
          value,
          mesh.resolve(writtenSharding(function, number), value.getType()),
          exit->getLoc()));
    func::ReturnOp::create(builder, exit->getLoc(), results);

    for (auto [number, type] : llvm::enumerate(function.getArgumentTypes()))
      function.setArgAttr(number, SpmdDialect::kGlobalType,
                          TypeAttr::get(type));
    for (auto [number, type] : llvm::enumerate(function.getResultTypes()))
      function.setResultAttr(number, SpmdDialect::kGlobalType,
                             TypeAttr::get(type));
    function.setType(builder.getFunctionType(local->getArgumentTypes(),
                                             ValueRange(results).getTypes()));
    function->setAttr(SpmdDialect::kPerDevice, builder.getUnitAttr());
    global.erase();
    // A result that nothing uses need not be moved.
    for (Operation &op : llvm::make_early_inc_range(llvm::reverse(*local)))
      if (isOpTriviallyDead(&op))
        op.erase();
    return success();
  }

private:
  Sharding written(Value value) const {
    return mesh.resolve(writtenSharding(value), value.getType());
  }

  /// This device's shard of `value` under `sharding`. Each is made once, from
  /// the shard that the value was defined with.
  Value shard(Value value, const Sharding &sharding, Location location) {
    auto &known = shards[value];
    for (auto &[existing, local] : known)
      if (existing == sharding)
        return local;
    auto [origin, local] = known.front();
    local = reshard(builder, location, mesh, local, value.getType(), origin,
                    sharding);
    return known.emplace_back(sharding, local).second;
  }

  void partition(ConstraintOp op) {
    Sharding sharding = written(op);
    Value local = shard(op.getInput(), sharding, op.getLoc());
    shards[op].emplace_back(sharding, local);
  }

  LogicalResult partition(ShardableOpInterface op) {
    ShardingRule rule = op.getShardingRule();
    Sharding factors = rule.assign(writtenShardings(mesh, op));
    SmallVector<Value> operands;
    SmallVector<Sharding> shardings;
    for (auto [number, operand] : llvm::enumerate(op->getOperands())) {
      shardings.push_back(rule.project(factors, number, operand.getType()));
      operands.push_back(shard(operand, shardings.back(), op.getLoc()));
    }
    FailureOr<SmallVector<Value>> locals =
        op.partition({builder, mesh, factors, operands, shardings});
    if (failed(locals))
      return failure();
    for (auto [number, result, local] :
         llvm::enumerate(op->getResults(), *locals))
      shards[result].emplace_back(
          rule.project(factors, operands.size() + number, result.getType()),
          local);
    return success();
  }

  /// Runs an op that has no rule whole, on every device.
  void replicate(Operation &op) {
    SetVector<Value> inputs(op.operand_begin(), op.operand_end());
    getUsedValuesDefinedAbove(op.getRegions(), inputs);
    IRMapping mapping;
    for (Value input : inputs)
      mapping.map(input,
                  shard(input, replicated(input.getType()), op.getLoc()));
    Operation *copy = builder.clone(op, mapping);
    copy->removeAttr(SpmdDialect::kShardings);
    for (auto [result, local] :
         llvm::zip_equal(op.getResults(), copy->getResults()))
      shards[result].emplace_back(replicated(result.getType()), local);
  }

  func::FuncOp function;
  const Mesh &mesh;
  OpBuilder builder;
  DenseMap<Value, SmallVector<std::pair<Sharding, Value>, 1>> shards;
};

struct PartitionPass : impl::PartitionPassBase<PartitionPass> {
  void runOnOperation() override {
    FailureOr<SmallVector<func::FuncOp>> functions =
        globalFunctions(getOperation());
    if (failed(functions))
      return signalPassFailure();
    Mesh mesh = Mesh::of(getOperation());
    for (func::FuncOp function : *functions) {
      WalkResult calls = function.walk([](func::CallOp call) -> WalkResult {
        return call.emitOpError() << "must be inlined before partitioning";
      });
      if (calls.wasInterrupted() || failed(Partitioner(function, mesh).run()))
        return signalPassFailure();
    }
  }
};

} // namespace
} // namespace meshattn::spmd
