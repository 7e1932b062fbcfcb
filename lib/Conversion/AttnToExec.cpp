#include "Conversion/Launch.h"
#include "meshattn/Conversion/Passes.h"
#include "meshattn/Dialect/Attn/IR/Attn.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Dominance.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Support/DebugStringHelper.h"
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
  Launch launch(table, op, "tags");
  launch.output("tags", op.getType())
      .scalar("rows", op.getType().getDimSize(0))
      .scalar("local", op.getType().getDimSize(2))
      .scalar("piece", op.getPiece())
      .scalar("mirrored", op.getMirrored() ? 1 : 0);
  for (auto [name, value] :
       {std::pair("size", op.getSize()), std::pair("devices", op.getDevices()),
        std::pair("chunk", op.getChunk()), std::pair("block", op.getBlock()),
        std::pair("padded_block", op.getPaddedBlock()),
        std::pair("position_offset", op.getPositionOffset())})
    launch.scalar(name, static_cast<int64_t>(value));
  if (op.getPositions())
    launch.enable("positions").input("positions", op.getPositions());
  if (op.getSegments())
    launch.enable("segments").input("segments", op.getSegments());
  if (op.getLengths())
    launch
        .specialize(
            "lengths",
            StringAttr::get(op.getContext(), op.getKeys() ? "queries" : "keys"))
        .input("lengths", op.getLengths())
        .scalar("keys",
                static_cast<int64_t>(op.getKeys().value_or(op.getSize())));
  return replace(op, launch);
}

LogicalResult convert(KernelTable &table, SpreadHeadsOp op) {
  RankedTensorType input = op.getInput().getType();
  int64_t pieces = op.getPiecesAttr().getInt();
  return replace(
      op, Launch(table, op, "spread")
              .input("source", op.getInput())
              .output("target", op.getType())
              .runs(input.getDimSize(kBatchDim) * input.getDimSize(kTokenDim),
                    input.getDimSize(kFeatureDim) * exec::elementBytes(input))
              .scalar("kv_heads", input.getDimSize(kHeadDim))
              .scalar("pieces", pieces)
              .scalar("width", op.getType().getDimSize(kHeadDim) / pieces)
              .scalar("heads_per_piece", op.getHeadsPerPieceAttr().getInt())
              .scalar("group", op.getGroupAttr().getInt())
              .scalar("head_offset", op.getHeadOffset())
              .scalar("kv_head_offset", op.getKvHeadOffset()));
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

/// A dimension of 1 is broadcast.
void addScoreTensor(Launch &launch, StringRef name,
                    TypedValue<RankedTensorType> tensor) {
  launch.input(name, tensor);
  int64_t stride = 1;
  for (auto [dim, size] :
       llvm::zip_equal(std::array{"key", "query", "head", "batch"},
                       llvm::reverse(tensor.getType().getShape()))) {
    launch.scalar(name + "_" + dim + "_stride", size == 1 ? 0 : stride);
    stride *= size;
  }
}

/// A score or mask function goes into the descriptor as text, so that equal
/// functions share a kernel, and a cached one.
void addFunction(Launch &launch, StringRef name, Region &body) {
  if (body.empty())
    return;
  OpBuilder builder(body.getContext());
  OwningOpRef<func::FuncOp> function = func::FuncOp::create(
      body.getLoc(), "f",
      builder.getFunctionType(body.getArgumentTypes(),
                              body.front().back().getOperandTypes()));
  IRMapping mapping;
  body.cloneInto(&function->getBody(), mapping);
  Operation &yield = function->front().back();
  builder.setInsertionPoint(&yield);
  func::ReturnOp::create(builder, yield.getLoc(), yield.getOperands());
  yield.erase();
  launch.specialize(
      name, builder.getStringAttr(debugString(*function->getOperation())));
}

/// The `attn.finalize` that a forward kernel can do in its epilogue.
FinalizeOp fusedFinalize(PartialAttentionOp op) {
  if (!Sizes::of(op.getQ(), op.getK(), op.getV()).isFused() ||
      !llvm::all_of(op.getResults(), [](Value v) { return v.hasOneUse(); }))
    return {};
  auto finalize = dyn_cast<FinalizeOp>(*op->user_begin());
  if (!finalize || finalize.getParts() != 1 ||
      finalize->getBlock() != op->getBlock() ||
      !llvm::equal(finalize->getOperands().take_front(3), op.getResults()) ||
      getElementTypeOrSelf(finalize.getOut()) !=
          getElementTypeOrSelf(op.getQ()))
    return {};
  // The launch takes the partial's place, where the sinks must already be.
  if (Value sinks = finalize.getSinks())
    if (finalize.getHeadOffset() != op.getHeadOffset() ||
        !DominanceInfo().properlyDominates(sinks, op) ||
        (op.getAlibiSlopes() &&
         op.getAlibiSlopes().getType() != sinks.getType()))
      return {};
  return finalize;
}

/// A launch of `kind` with all that attention's kernels take but their outputs.
Launch describeAttention(KernelTable &table, PartialAttentionOp op,
                         StringRef kind, FinalizeOp finalize = {}) {
  Builder builder(op);
  Sizes n = Sizes::of(op.getQ(), op.getK(), op.getV());
  Launch launch(table, op, kind);
  launch.specialize("type", TypeAttr::get(getElementTypeOrSelf(op.getQ())))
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

  if (std::optional<ArrayRef<int64_t>> window = op.getWindow()) {
    auto bounded = [](int64_t size) {
      constexpr int64_t kUnbounded = std::numeric_limits<int32_t>::max();
      return size < 0 ? kUnbounded : std::min(size, kUnbounded);
    };
    launch.enable("window")
        .scalar("window_left", bounded(window->front()))
        .scalar("window_right", bounded(window->back()));
  }
  if (FloatAttr cap = op.getSoftcapAttr())
    launch.enable("softcap").real("softcap", cap.getValueAsDouble());
  if (op.getBias()) {
    launch.specialize("bias",
                      TypeAttr::get(getElementTypeOrSelf(op.getBias())));
    addScoreTensor(launch, "bias", op.getBias());
  }
  if (op.getMask())
    addScoreTensor(launch.enable("mask"), "mask", op.getMask());
  addFunction(launch, "score_mod", op.getScoreMod());
  addFunction(launch, "mask_mod", op.getMaskMod());

  TypedValue<RankedTensorType> perHead = op.getAlibiSlopes();
  if (perHead)
    launch.enable("alibi").input("alibi_slopes", perHead);
  if (finalize && finalize.getSinks()) {
    perHead = finalize.getSinks();
    launch.enable("sinks").input("sinks", perHead);
  }
  if (perHead)
    launch.scalar("total_heads", perHead.getType().getDimSize(0));
  return launch;
}

Launch &addResults(Launch &launch, FinalizeOp op) {
  return launch.output("out", op.getOut().getType())
      .output("lse", op.getLse().getType());
}

LogicalResult convert(KernelTable &table, PartialAttentionOp op) {
  Sizes n = Sizes::of(op.getQ(), op.getK(), op.getV());
  FinalizeOp finalize = fusedFinalize(op);
  Launch launch =
      describeAttention(table, op, n.isFused() ? "forward" : "mix", finalize);
  if (finalize) {
    for (auto [name, value] : llvm::zip(kPartialNames, op.getAfter()))
      launch.input(name, value);
    return replace(finalize, addResults(launch, finalize));
  }
  if (!n.isFused()) {
    Type type =
        op.getAcc().getType().clone({n.batch, n.heads, n.queries, n.keys});
    FailureOr<ValueRange> scores =
        describeAttention(table, op, "scores").output("scores", type).build();
    if (failed(scores))
      return failure();
    launch.input("scores", scores->front());
  }
  for (auto [number, name] : llvm::enumerate(kPartialNames)) {
    if (op.getAfter().empty())
      launch.output(name, op->getResult(number).getType());
    else
      launch.output(name, op.getAfter()[number]);
  }
  return replace(op, launch);
}

LogicalResult convert(KernelTable &table, FinalizeOp op) {
  // Its partial's kernel has done the work.
  if (op->use_empty())
    return success();
  RankedTensorType out = op.getOut().getType();
  Launch launch(table, op, "merge");
  launch.specialize("type", TypeAttr::get(out.getElementType()))
      .scalar("parts", static_cast<int64_t>(op.getParts()));
  for (auto [name, size] :
       llvm::zip_equal(std::array{"batch", "queries", "heads", "value_size"},
                       out.getShape()))
    launch.scalar(name, size);
  for (auto [name, value] : llvm::zip(kPartialNames, op->getOperands()))
    launch.input(name, value);
  if (op.getSinks())
    launch.enable("sinks")
        .input("sinks", op.getSinks())
        .scalar("head_offset", op.getHeadOffset())
        .scalar("total_heads", op.getSinks().getType().getDimSize(0));
  return replace(op, addResults(launch, op));
}

struct ConvertAttnToExecPass
    : impl::ConvertAttnToExecPassBase<ConvertAttnToExecPass> {
  void runOnOperation() override {
    KernelTable table(getOperation());
    SmallVector<Operation *> ops;
    getOperation().walk([&](Operation *op) {
      if (isa_and_present<AttnDialect>(op->getDialect()) && !isa<YieldOp>(op))
        ops.push_back(op);
    });
    for (Operation *op : ops) {
      LogicalResult converted =
          TypeSwitch<Operation *, LogicalResult>(op)
              .Case<TagsOp, SpreadHeadsOp, TileBoundsOp, PartialAttentionOp,
                    FinalizeOp>([&](auto op) { return convert(table, op); })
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
