#include "meshattn/Dialect/Attn/Transforms/Partition.h"

#include "meshattn/Dialect/Attn/IR/Attn.h"
#include "meshattn/Dialect/Spmd/IR/Shardable.h"
#include "meshattn/Dialect/Spmd/Transforms/Reshard.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;

namespace meshattn::attn {
namespace {

using spmd::DimSharding;

/// Builds one device's share of an attention.
struct LocalAttention {
  SmallVector<Value> build() {
    Value q = site.operands[0];
    Value k = gatherKeys(1);
    Value v = gatherKeys(2);
    Value qTags = tags(site.factors[kQueries], global.queries,
                       global.keys - global.queries);
    Value kvTags = tags({}, global.keys, 0);
    Value qBounds = create<TileBoundsOp>(qTags);
    Value kvBounds = create<TileBoundsOp>(kvTags);
    Value batchOffset = offset(site.factors[kBatch], global.batch);
    Value headOffset = offset(site.factors[kHeads], global.heads);
    Value kvHeadOffset =
        offset(site.operandShardings[1][kHeadDim], global.kvHeads);

    Sizes local = Sizes::of(q, k, v);
    Type f32 = site.builder.getF32Type();
    auto accType = RankedTensorType::get(local.outputShape(), f32);
    auto rowType = RankedTensorType::get(local.rowShape(), f32);
    auto partial = create<PartialAttentionOp>(
        accType, rowType, rowType, q, k, v, qTags, kvTags, qBounds, kvBounds,
        batchOffset, headOffset, kvHeadOffset, ValueRange(), op.getCausal(),
        APFloat(op.getScaleOrDefault()), global.group());
    Type outType = accType.clone(op.getOut().getType().getElementType());
    return create<FinalizeOp>(outType, rowType, partial.getAcc(),
                              partial.getMax(), partial.getSum())
        ->getResults();
  }

  template <typename Op, typename... Args>
  Op create(Args &&...args) {
    return Op::create(site.builder, op.getLoc(), std::forward<Args>(args)...);
  }

  Value constant(int64_t value) {
    return create<arith::ConstantIndexOp>(value);
  }

  /// This device's number along the axes of `dim`.
  Value piece(const DimSharding &dim) {
    if (dim.axes.empty())
      return constant(0);
    return create<spmd::IndexOp>(site.mesh.groupAttr(dim.axes));
  }

  /// The global index of this device's first item of a contiguous dimension.
  Value offset(const DimSharding &dim, int64_t size) {
    Value number = piece(dim);
    return site.builder.createOrFold<arith::MulIOp>(
        op.getLoc(), number, constant(dim.place(size).local()));
  }

  Value tags(const DimSharding &dim, int64_t size, int64_t positionOffset) {
    spmd::Placement placement = dim.place(size);
    auto type = RankedTensorType::get({1, 3, placement.local()},
                                      site.builder.getI32Type());
    return create<TagsOp>(type, piece(dim), size, placement.devices,
                          placement.order, positionOffset);
  }

  /// Operand `number` with all of its tokens, in natural order.
  Value gatherKeys(unsigned number) {
    spmd::Sharding gathered = site.operandShardings[number];
    gathered[kTokenDim] = {};
    return spmd::reshard(site.builder, op.getLoc(), site.mesh,
                         site.operands[number],
                         op->getOperand(number).getType(),
                         site.operandShardings[number], gathered);
  }

  AttentionOp op;
  const spmd::PartitionSite &site;
  Sizes global = Sizes::of(op.getQ(), op.getK(), op.getV());
};

struct AttentionModel
    : spmd::ShardableOpInterface::ExternalModel<AttentionModel, AttentionOp> {
  spmd::ShardingRule getShardingRule(Operation *operation) const {
    auto op = cast<AttentionOp>(operation);
    Sizes n = Sizes::of(op.getQ(), op.getK(), op.getV());
    using enum spmd::Factor::Kind;
    return {.factors = {{Contiguous, n.batch},
                        {Parallel, n.queries},
                        {Reduced, n.keys},
                        {Contiguous, n.heads},
                        {Whole, n.headSize},
                        {Whole, n.valueSize}},
            .tensors = {{kBatch, kQueries, kHeads, kHeadSize},
                        {kBatch, kKeys, kHeads, kHeadSize},
                        {kBatch, kKeys, kHeads, kValueSize},
                        {kBatch, kQueries, kHeads, kValueSize},
                        {kBatch, kHeads, kQueries}}};
  }

  SmallVector<Value> partition(Operation *op,
                               const spmd::PartitionSite &site) const {
    return LocalAttention{cast<AttentionOp>(op), site}.build();
  }
};

} // namespace

void registerShardingModels(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, AttnDialect *) {
    AttentionOp::attachInterface<AttentionModel>(*context);
  });
}

} // namespace meshattn::attn
