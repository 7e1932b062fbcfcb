#include "meshattn/Dialect/Spmd/IR/Shardable.h"
#include "meshattn/Dialect/Spmd/Transforms/Rules.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;

namespace meshattn::spmd {
namespace {

/// Each element of the result comes from the same element of each operand.
template <typename Op>
struct ElementwiseModel
    : ShardableOpInterface::ExternalModel<ElementwiseModel<Op>, Op> {
  ShardingRule getShardingRule(Operation *op) const {
    auto constant = dyn_cast<arith::ConstantOp>(op);
    bool splits = !constant || isa<SplatElementsAttr>(constant.getValue());
    ShardingRule rule;
    ShardingRule::Dims dims;
    if (auto type = dyn_cast<RankedTensorType>(op->getResult(0).getType())) {
      for (int64_t size : type.getShape()) {
        dims.push_back(rule.factors.size());
        rule.factors.push_back(
            {splits ? Factor::Kind::Parallel : Factor::Kind::Whole, size});
      }
    }
    rule.tensors.assign(op->getNumOperands() + 1, dims);
    return rule;
  }

  FailureOr<SmallVector<Value>> partition(Operation *op,
                                          const PartitionSite &site) const {
    Type type = localType(op->getResult(0).getType(), site.factors);
    Operation *local = site.builder.clone(*op);
    local->removeAttr(SpmdDialect::kShardings);
    local->setOperands(site.operands);
    local->getResult(0).setType(type);
    if (auto constant = dyn_cast<arith::ConstantOp>(local))
      if (auto splat = dyn_cast<SplatElementsAttr>(constant.getValue()))
        constant.setValueAttr(splat.resizeSplat(cast<ShapedType>(type)));
    return SmallVector<Value>(local->getResults());
  }
};

} // namespace

void registerShardingModels(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, arith::ArithDialect *) {
    arith::AddFOp::attachInterface<ElementwiseModel<arith::AddFOp>>(*context);
    arith::ConstantOp::attachInterface<ElementwiseModel<arith::ConstantOp>>(
        *context);
  });
}

} // namespace meshattn::spmd
