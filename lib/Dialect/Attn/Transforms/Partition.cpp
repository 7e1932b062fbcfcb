#include "meshattn/Dialect/Attn/Transforms/Partition.h"

#include "Dialect/Attn/Transforms/LocalAttention.h"

using namespace mlir;

namespace meshattn::attn {
namespace {

template <typename Op>
struct AttentionModel
    : spmd::ShardableOpInterface::ExternalModel<AttentionModel<Op>, Op> {
  spmd::ShardingRule getShardingRule(Operation *operation) const {
    auto op = cast<Op>(operation);
    Sizes n = Sizes::of(op);
    using enum spmd::Factor::Kind;
    spmd::ShardingRule rule{.factors = {{Contiguous, n.batch},
                                        {Parallel, n.queries},
                                        {Reduced, n.keys},
                                        {Contiguous, n.heads},
                                        {Whole, n.headSize},
                                        {Whole, n.valueSize},
                                        {Whole, n.keys},
                                        {Whole, n.heads},
                                        {Whole, 1},
                                        {Whole, 2}}};
    auto add = [&](Value value, const spmd::ShardingRule::Dims &dims) {
      if (value)
        rule.tensors.push_back(dims);
    };
    auto addScores = [&](TypedValue<RankedTensorType> value) {
      spmd::ShardingRule::Dims dims = {kBatch, kHeads, kQueries, kAllKeys};
      for (auto [dim, factor] : llvm::enumerate(dims))
        if (value &&
            value.getType().getDimSize(dim) != rule.factors[factor].size)
          factor = kBroadcast;
      add(value, dims);
    };
    add(op.getQ(), {kBatch, kQueries, kHeads, kHeadSize});
    add(op.getK(), {kBatch, kKeys, kHeads, kHeadSize});
    add(op.getV(), {kBatch, kKeys, kHeads, kValueSize});
    add(op.getQPositions(), {kBatch, kQueries});
    add(op.getKvPositions(), {kBatch, kKeys});
    add(op.getQSegments(), {kBatch, kQueries});
    add(op.getKvSegments(), {kBatch, kKeys});
    add(op.getKvLengths(), {kBatch});
    addScores(op.getBias());
    addScores(op.getMask());
    add(op.getAlibiSlopes(), {kAllHeads});
    add(op.getSeed(), {kSeedWords});
    add(op.getSinks(), {kAllHeads});
    add(op.getBounds(), {});
    add(op.getOut(), {kBatch, kQueries, kHeads, kValueSize});
    add(op.getLse(), {kBatch, kHeads, kQueries});
    if constexpr (std::is_same_v<Op, AttentionGradOp>) {
      add(op.getDout(), {kBatch, kQueries, kHeads, kValueSize});
      add(op.getDlse(), {kBatch, kHeads, kQueries});
      for (OpOperand *operand : differentiated(op))
        rule.tensors.push_back(rule.tensors[operand->getOperandNumber()]);
    }
    return rule;
  }

  FailureOr<SmallVector<Value>>
  partition(Operation *operation, const spmd::PartitionSite &site) const {
    auto op = cast<Op>(operation);
    if (op.getBounds())
      return op.emitOpError()
             << "needs its bounds expanded before partitioning";
    return buildLocal(op, site);
  }
};

} // namespace

void registerShardingModels(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, AttnDialect *) {
    AttentionOp::attachInterface<AttentionModel<AttentionOp>>(*context);
    AttentionGradOp::attachInterface<AttentionModel<AttentionGradOp>>(*context);
  });
}

} // namespace meshattn::attn
