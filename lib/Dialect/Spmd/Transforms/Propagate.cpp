//===- Propagate.cpp - Inferring shardings --------------------------------===//
//
// A dimension takes the axes of the first neighbour that offers some, and from
// then on only gains further ones. So the sweeps end.
//
// Shardings first spread between tensors of equal extent, which moves nothing.
// Only then do they cross broadcasts and contractions, in program order. Where
// a parameter and an activation want one axis for different dimensions, the
// activation keeps it: moving it may be cheaper at one op, but would move the
// batch for all that follow.
//
//===----------------------------------------------------------------------===//

#include "meshattn/Dialect/Spmd/IR/Shardable.h"
#include "meshattn/Dialect/Spmd/Transforms/Annotations.h"
#include "meshattn/Dialect/Spmd/Transforms/Passes.h"

#include "mlir/IR/TypeUtilities.h"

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
    bindAliases();
    for (Operation &op : function.front())
      sites.push_back({&op, shardingRuleOf(&op)});
    findParameters();
    for (bool crosses : {false, true}) {
      for (Site &site : sites)
        site.visited = -1;
      int64_t before = 0;
      do {
        before = changes;
        for (Site &site : sites)
          visit(site, crosses);
        for (Site &site : llvm::reverse(sites))
          visit(site, crosses);
      } while (changes != before);
    }
    annotate();
  }

private:
  struct Site {
    Operation *op;
    std::optional<ShardingRule> rule;
    /// The count of changes when it was last visited.
    int64_t visited = -1;
  };
  struct State {
    Sharding sharding;
    bool isWritten;
    /// The count of changes once it had last changed.
    int64_t changed = 0;
  };

  /// A result and the argument that it aliases share a buffer, so a sharding
  /// written on either binds both.
  void bindAliases() {
    for (unsigned result = 0; result < returned.size(); ++result)
      if (auto argument = aliasedArgument(function, result))
        if (ShardingAttr sharding = writtenSharding(function, result))
          bound[function.getArgument(*argument)] = sharding;
  }

  /// The float arguments, and what is computed from just one of them.
  void findParameters() {
    for (BlockArgument argument : function.getArguments())
      if (getElementTypeOrSelf(argument).isFloat())
        parameters.insert(argument);
    for (const Site &site : sites) {
      SmallVector<Value> read;
      for (auto [number, operand] : llvm::enumerate(site.op->getOperands()))
        if (!site.rule || !site.rule->isUnread(number))
          read.push_back(operand);
      if (read.size() == 1 && parameters.contains(read.front()) &&
          !isa<ConstraintOp>(site.op))
        parameters.insert_range(site.op->getResults());
    }
  }

  ShardingAttr written(Value value) const {
    return bound.lookup_or(value, writtenSharding(value));
  }

  State &stateOf(Value value) {
    if (auto refetch = value.getDefiningOp<RefetchOp>())
      return stateOf(refetch.getInput());
    auto [entry, isNew] = states.try_emplace(value);
    if (isNew) {
      ShardingAttr sharding = written(value);
      entry->second = {mesh.resolve(sharding, value.getType()),
                       sharding != nullptr};
    }
    return entry->second;
  }
  Sharding shardingOf(Value value) { return stateOf(value).sharding; }

  /// Splits `value` further where `offered` does.
  void offer(Value value, const Sharding &offered) {
    State &state = stateOf(value);
    if (state.isWritten)
      return;
    for (auto [dim, wanted] : llvm::zip_equal(state.sharding, offered))
      if (dim != wanted && dim.refine(wanted, usedAxes(state.sharding)))
        state.changed = ++changes;
  }

  /// The value whose sharding an unannotated result takes.
  Value modelOf(unsigned result) {
    if (auto argument = aliasedArgument(function, result))
      return function.getArgument(*argument);
    if (auto like = function.getResultAttrOfType<IntegerAttr>(
            result, SpmdDialect::kLike))
      return function.getArgument(like.getInt());
    return returned[result];
  }

  void visitResults() {
    for (auto [number, value] : llvm::enumerate(returned)) {
      ShardingAttr sharding = writtenSharding(function, number);
      offer(value, sharding ? mesh.resolve(sharding, value.getType())
                            : shardingOf(modelOf(number)));
      if (aliasedArgument(function, number))
        offer(modelOf(number), shardingOf(value));
    }
  }

  /// Whether a tensor has every factor that is longer than 1 and can be split.
  static bool spans(const ShardingRule &rule, size_t tensor) {
    for (auto [number, factor] : llvm::enumerate(rule.factors))
      if (factor.size != 1 && factor.kind != Factor::Kind::Whole &&
          !llvm::is_contained(rule.tensors[tensor], number))
        return false;
    return true;
  }

  void visit(Site &site, bool crosses) {
    Operation *op = site.op;
    if (auto constraint = dyn_cast<ConstraintOp>(op))
      return offer(constraint.getInput(), shardingOf(constraint));
    if (isa<func::ReturnOp>(op))
      return visitResults();
    if (!site.rule)
      return;
    SmallVector<Value> values(op->getOperands());
    llvm::append_range(values, op->getResults());
    if (llvm::all_of(values, [&](Value value) {
          return stateOf(value).changed <= site.visited;
        }))
      return;
    site.visited = changes;

    const ShardingRule &rule = *site.rule;
    auto takesPart = [&](size_t tensor) {
      return !rule.isUnread(tensor) &&
             (crosses || spans(rule, tensor) || rule.isPinned(tensor));
    };
    SmallVector<Sharding> shardings;
    SmallVector<bool> yield;
    bool isSplit = false;
    bool activationIsSplit = false;
    for (auto [number, value] : llvm::enumerate(values)) {
      shardings.push_back(takesPart(number) ? shardingOf(value)
                                            : replicated(value.getType()));
      yield.push_back(parameters.contains(value));
      bool splits = !usedAxes(shardings.back()).empty();
      isSplit |= splits;
      activationIsSplit |= splits && !yield.back();
    }
    if (!isSplit)
      return;
    if (!activationIsSplit || rule.has(Factor::Kind::Reduced))
      yield.clear();
    Sharding factors = rule.assign(shardings, yield);
    Sharding ofPinned;
    if (rule.pinned.any()) {
      for (auto [number, value] : llvm::enumerate(values))
        if (!rule.isPinned(number))
          shardings[number] = replicated(value.getType());
      ofPinned = rule.assign(shardings);
    }
    for (auto [number, value] : llvm::enumerate(values))
      if (takesPart(number))
        offer(value, rule.project(rule.isPinned(number) ? ofPinned : factors,
                                  number, value.getType()));
  }

  void annotate() {
    auto attribute = [&](Value value) -> Attribute {
      ShardingAttr sharding = written(value);
      return sharding ? sharding : mesh.shardingAttr(shardingOf(value));
    };
    SmallVector<Attribute> results;
    for (unsigned number = 0; number < returned.size(); ++number) {
      Attribute sharding = writtenSharding(function, number);
      results.push_back(sharding ? sharding : attribute(modelOf(number)));
    }
    setResultAttributes(function, SpmdDialect::kSharding, results);
    setArgumentAttributes(
        function, SpmdDialect::kSharding,
        llvm::map_to_vector(function.getArguments(), attribute));
    for (Operation &op : function.front())
      if (op.getNumResults() > 0 && !isa<ConstraintOp, RefetchOp>(op))
        op.setAttr(
            SpmdDialect::kShardings,
            ArrayAttr::get(op.getContext(),
                           llvm::map_to_vector(op.getResults(), attribute)));
  }

  func::FuncOp function;
  const Mesh &mesh;
  ValueRange returned;
  std::vector<Site> sites;
  DenseMap<Value, ShardingAttr> bound;
  DenseMap<Value, State> states;
  DenseSet<Value> parameters;
  int64_t changes = 0;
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
