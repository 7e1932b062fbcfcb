#include "Conversion/Launch.h"
#include "meshattn/Conversion/Passes.h"
#include "meshattn/Dialect/Attn/IR/Attn.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace meshattn {

#define GEN_PASS_DEF_CONVERTATTNTOEXECPASS
#include "meshattn/Conversion/Passes.h.inc"

namespace {

using namespace attn;

constexpr std::array<StringLiteral, 3> kPartialNames = {"acc", "max", "sum"};

/// Replaces the uses of `op` with the results of `launch`.
LogicalResult replace(Operation *op, Launch &launch) {
  FailureOr<ValueRange> results = launch.build();
  if (succeeded(results))
    op->replaceAllUsesWith(*results);
  return results;
}

LogicalResult convert(KernelTable &table, TagsOp op) {
  return replace(op, Launch(table, op, "tags")
                         .output("tags", op.getType())
                         .scalar("rows", op.getType().getDimSize(0))
                         .scalar("piece", op.getPiece())
                         .scalar("position_offset",
                                 static_cast<int64_t>(op.getPositionOffset()))
                         .scalar("block", 1)
                         .scalar("padded_block", 1)
                         .order(op.getPlacement()));
}

LogicalResult convert(KernelTable &table, TileBoundsOp op) {
  RankedTensorType tags = op.getTags().getType();
  return replace(op, Launch(table, op, "bounds")
                         .input("tags", op.getTags())
                         .output("bounds", op.getType())
                         .scalar("rows", tags.getDimSize(0))
                         .scalar("tokens", tags.getDimSize(2)));
}

void addStrides(Launch &launch, StringRef name, RankedTensorType type) {
  int64_t head = type.getDimSize(kFeatureDim);
  int64_t token = head * type.getDimSize(kHeadDim);
  launch.scalar(name + "_head_stride", head)
      .scalar(name + "_token_stride", token)
      .scalar(name + "_batch_stride", token * type.getDimSize(kTokenDim));
}

/// The `attn.finalize` that a forward kernel can do in its epilogue.
FinalizeOp fusedFinalize(PartialAttentionOp op) {
  if (!llvm::all_of(op.getResults(), [](Value v) { return v.hasOneUse(); }))
    return {};
  auto finalize = dyn_cast<FinalizeOp>(*op->user_begin());
  if (!finalize || !llvm::equal(finalize->getOperands(), op.getResults()) ||
      finalize.getOut().getType().getElementType() !=
          op.getQ().getType().getElementType())
    return {};
  return finalize;
}

LogicalResult convert(KernelTable &table, PartialAttentionOp op) {
  Builder builder(op);
  Sizes n = Sizes::of(op.getQ(), op.getK(), op.getV());
  FinalizeOp finalize = fusedFinalize(op);
  Launch launch(table, op, "forward");
  launch.specialize("type", TypeAttr::get(op.getQ().getType().getElementType()))
      .specialize("head_size", builder.getI64IntegerAttr(n.headSize))
      .specialize("value_size", builder.getI64IntegerAttr(n.valueSize))
      .specialize("causal", builder.getBoolAttr(op.getCausal()))
      .specialize("accumulates", builder.getBoolAttr(!op.getAfter().empty()))
      .specialize("finalizes", builder.getBoolAttr(finalize != nullptr))
      .input("q", op.getQ())
      .input("k", op.getK())
      .input("v", op.getV())
      .input("q_tags", op.getQTags())
      .input("kv_tags", op.getKvTags())
      .input("q_bounds", op.getQBounds())
      .input("kv_bounds", op.getKvBounds())
      .scalar("batch", n.batch)
      .scalar("queries", n.queries)
      .scalar("keys", n.keys)
      .scalar("heads", n.heads)
      .scalar("kv_heads", n.kvHeads)
      .scalar("group", op.getGroupAttr().getInt())
      .scalar("batch_offset", op.getBatchOffset())
      .scalar("head_offset", op.getHeadOffset())
      .scalar("kv_head_offset", op.getKvHeadOffset())
      .scalar("q_tag_rows", op.getQTags().getType().getDimSize(0))
      .scalar("kv_tag_rows", op.getKvTags().getType().getDimSize(0))
      .real("scale", op.getScaleAttr().getValueAsDouble());
  addStrides(launch, "q", op.getQ().getType());
  addStrides(launch, "k", op.getK().getType());
  addStrides(launch, "v", op.getV().getType());
  addStrides(launch, "out", op.getAcc().getType());

  if (finalize) {
    for (auto [name, value] : llvm::zip(kPartialNames, op.getAfter()))
      launch.input(name, value);
    return replace(finalize, launch.output("out", finalize.getOut().getType())
                                 .output("lse", finalize.getLse().getType()));
  }
  for (auto [number, name] : llvm::enumerate(kPartialNames)) {
    if (op.getAfter().empty())
      launch.output(name, op->getResult(number).getType());
    else
      launch.output(name, op.getAfter()[number]);
  }
  return replace(op, launch);
}

LogicalResult convert(KernelTable &, FinalizeOp op) {
  if (op->use_empty())
    return success();
  return op.emitOpError() << "must be the only user of one "
                             "'attn.partial_attention' of its element type";
}

struct ConvertAttnToExecPass
    : impl::ConvertAttnToExecPassBase<ConvertAttnToExecPass> {
  void runOnOperation() override {
    KernelTable table(getOperation());
    SmallVector<Operation *> ops;
    getOperation().walk([&](Operation *op) {
      if (isa_and_present<AttnDialect>(op->getDialect()))
        ops.push_back(op);
    });
    for (Operation *op : ops) {
      LogicalResult converted =
          TypeSwitch<Operation *, LogicalResult>(op)
              .Case<TagsOp, TileBoundsOp, PartialAttentionOp, FinalizeOp>(
                  [&](auto op) { return convert(table, op); })
              .Default([](Operation *op) {
                return op->emitOpError() << "must be partitioned first";
              });
      if (failed(converted))
        return signalPassFailure();
    }
    for (Operation *op : llvm::reverse(ops))
      op->erase();
  }
};

} // namespace
} // namespace meshattn
