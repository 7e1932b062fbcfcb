#include "meshattn/Dialect/Spmd/IR/Sharding.h"
#include "meshattn/Dialect/Spmd/Transforms/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace meshattn::spmd {

#define GEN_PASS_DEF_APPLYAXISRULESPASS
#include "meshattn/Dialect/Spmd/Transforms/Passes.h.inc"

namespace {

constexpr std::array<StringRef, 9> kStandardNames = {
    "",      "batch", "length", "kv_length", "heads",
    "embed", "mlp",   "vocab",  "expert"};

class Resolver {
public:
  explicit Resolver(ModuleOp module) : mesh(Mesh::of(module)) {
    for (auto op : module.getOps<AxisRulesOp>())
      table = op;
  }

  /// Null if there is no table.
  FailureOr<ShardingAttr> resolve(ArrayAttr names, Location location) {
    if (!table)
      return ShardingAttr();
    ArrayRef<AxisRuleAttr> rules = table.getTable().getRules();
    for (StringRef name : names.getAsValueRange<StringAttr>()) {
      used.insert(name);
      if (!llvm::is_contained(kStandardNames, name) &&
          llvm::none_of(
              rules, [&](AxisRuleAttr rule) { return rule.getName() == name; }))
        return emitError(location)
               << "no axis rule has the name \"" << name
               << "\"; correct it, or give it a rule with no axes";
    }
    Sharding sharding(names.size());
    llvm::SmallBitVector isSettled(names.size());
    for (AxisRuleAttr rule : rules) {
      Axes axes = mesh.resolve(rule.getDim().getAxes());
      for (auto [dim, name] :
           llvm::enumerate(names.getAsValueRange<StringAttr>())) {
        if (name != rule.getName() || isSettled[dim] ||
            !axes.isIndependentOf(usedAxes(sharding)))
          continue;
        sharding[dim] = {axes, rule.getDim().getOrder()};
        isSettled.set(dim);
      }
    }
    return mesh.shardingAttr(sharding);
  }

  LogicalResult resolve(MutableArrayRef<DictionaryAttr> ports,
                        Location location) {
    for (DictionaryAttr &port : ports) {
      NamedAttrList attributes(port);
      auto names =
          cast_or_null<ArrayAttr>(attributes.erase(SpmdDialect::kNames));
      if (!names)
        continue;
      FailureOr<ShardingAttr> sharding = resolve(names, location);
      if (failed(sharding))
        return failure();
      if (*sharding)
        attributes.set(SpmdDialect::kSharding, *sharding);
      port = attributes.getDictionary(names.getContext());
    }
    return success();
  }

  LogicalResult resolve(func::FuncOp function) {
    SmallVector<DictionaryAttr> arguments, results;
    function.getAllArgAttrs(arguments);
    function.getAllResultAttrs(results);
    if (failed(resolve(arguments, function.getLoc())) ||
        failed(resolve(results, function.getLoc())))
      return failure();
    function.setAllArgAttrs(arguments);
    function.setAllResultAttrs(results);
    WalkResult walk = function.walk([&](NameOp op) {
      FailureOr<ShardingAttr> sharding = resolve(op.getNames(), op.getLoc());
      if (failed(sharding))
        return WalkResult::interrupt();
      OpBuilder builder(op);
      Value value = op.getInput();
      if (*sharding)
        value = ConstraintOp::create(builder, op.getLoc(), value, *sharding);
      op.replaceAllUsesWith(value);
      op.erase();
      return WalkResult::advance();
    });
    return failure(walk.wasInterrupted());
  }

  LogicalResult finish() {
    if (!table)
      return success();
    for (AxisRuleAttr rule : table.getTable().getRules())
      if (!llvm::is_contained(kStandardNames, rule.getName()) &&
          !used.contains(rule.getName()))
        return table.emitError()
               << "there is an axis rule for \"" << rule.getName()
               << "\", but no dimension has that name";
    table.erase();
    return success();
  }

private:
  Mesh mesh;
  AxisRulesOp table;
  llvm::StringSet<> used;
};

struct ApplyAxisRulesPass : impl::ApplyAxisRulesPassBase<ApplyAxisRulesPass> {
  void runOnOperation() override {
    Resolver resolver(getOperation());
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (failed(resolver.resolve(function)))
        return signalPassFailure();
    if (failed(resolver.finish()))
      signalPassFailure();
  }
};

} // namespace
} // namespace meshattn::spmd
