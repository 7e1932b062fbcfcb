#include "meshattn/Loops/Nest.h"
#include "meshattn/Loops/Rules.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;

namespace meshattn::loops {
namespace {

using spmd::Factor;
using spmd::ShardingRule;
using Shards = FailureOr<SmallVector<Value>>;

template <typename Model, typename Op>
struct StaticModel : spmd::ShardableOpInterface::ExternalModel<Model, Op> {
  bool hasShardingRule(Operation *op) const {
    return cast<ShapedType>(op->getResult(0).getType()).hasStaticShape();
  }
};

unsigned addFactor(ShardingRule &rule, Factor factor) {
  rule.factors.push_back(factor);
  return rule.factors.size() - 1;
}

RankedTensorType shardType(Operation *op, const spmd::PartitionSite &site) {
  Type type = op->getResult(0).getType();
  return cast<RankedTensorType>(spmd::localType(
      type, site.rule.project(site.factors, op->getNumOperands(), type)));
}

struct EmptyModel : StaticModel<EmptyModel, tensor::EmptyOp> {
  ShardingRule getShardingRule(Operation *op) const {
    ShardingRule rule;
    rule.tensors.resize(1);
    for (int64_t size : cast<tensor::EmptyOp>(op).getType().getShape())
      rule.tensors[0].push_back(
          addFactor(rule, {Factor::Kind::Parallel, size}));
    return rule;
  }

  Shards partition(Operation *op, const spmd::PartitionSite &site) const {
    return SmallVector<Value>{tensor::EmptyOp::create(
        site.builder, op->getLoc(), shardType(op, site), ValueRange())};
  }
};

/// Of the dimensions that are joined into one, only the first that is longer
/// than 1 can be split.
template <typename Op>
struct ReshapeModel : StaticModel<ReshapeModel<Op>, Op> {
  ShardingRule getShardingRule(Operation *operation) const {
    constexpr bool kExpands = std::is_same_v<Op, tensor::ExpandShapeOp>;
    auto op = cast<Op>(operation);
    ArrayRef<int64_t> shape =
        (kExpands ? op.getResultType() : op.getSrcType()).getShape();
    ShardingRule rule;
    ShardingRule::Dims fine, joined;
    for (int64_t size : shape)
      fine.push_back(addFactor(rule, {Factor::Kind::Whole, size}));
    for (const ReassociationIndices &group : op.getReassociationIndices()) {
      const int64_t *major =
          std::find_if(group.begin(), group.end() - 1,
                       [&](int64_t dim) { return shape[dim] != 1; });
      int64_t run = ShapedType::getNumElements(
          shape.slice(*major + 1, group.back() - *major));
      if (run > 0)
        rule.factors[*major] = {Factor::Kind::Parallel, shape[*major],
                                run == 1 ? 0 : run};
      joined.push_back(*major);
    }
    rule.tensors = {kExpands ? joined : fine, kExpands ? fine : joined};
    rule.linear.resize(1, true);
    return rule;
  }

  Shards partition(Operation *op, const spmd::PartitionSite &site) const {
    return SmallVector<Value>{
        Op::create(site.builder, op->getLoc(), shardType(op, site),
                   site.operands[0], cast<Op>(op).getReassociationIndices())};
  }
};

struct InsertionModel
    : spmd::ShardableOpInterface::ExternalModel<InsertionModel,
                                                tensor::InsertSliceOp> {
  bool hasShardingRule(Operation *op) const { return isPlainInsertion(op); }

  ShardingRule getShardingRule(Operation *operation) const {
    auto op = cast<tensor::InsertSliceOp>(operation);
    ShardingRule rule;
    ShardingRule::Dims source, whole;
    for (auto [part, size] :
         llvm::zip_equal(op.getStaticSizes(), op.getType().getShape())) {
      whole.push_back(addFactor(
          rule,
          {part == size ? Factor::Kind::Parallel : Factor::Kind::Whole, size}));
      source.push_back(part == size
                           ? whole.back()
                           : addFactor(rule, {Factor::Kind::Whole, part}));
    }
    rule.tensors = {source, whole, whole};
    return rule;
  }

  Shards partition(Operation *operation,
                   const spmd::PartitionSite &site) const {
    auto op = cast<tensor::InsertSliceOp>(operation);
    return SmallVector<Value>{buildInsertion(
        site.builder, op.getLoc(), site.operands[0], site.operands[1],
        op.getStaticOffsets(), op.getStaticStrides())};
  }
};

} // namespace

void registerTensorModels(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, tensor::TensorDialect *) {
    using namespace tensor;
    EmptyOp::attachInterface<EmptyModel>(*context);
    ExpandShapeOp::attachInterface<ReshapeModel<ExpandShapeOp>>(*context);
    CollapseShapeOp::attachInterface<ReshapeModel<CollapseShapeOp>>(*context);
    InsertSliceOp::attachInterface<InsertionModel>(*context);
  });
}

} // namespace meshattn::loops
