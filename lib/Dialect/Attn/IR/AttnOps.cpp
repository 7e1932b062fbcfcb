#include "meshattn/Dialect/Attn/IR/Attn.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/TypeUtilities.h"

#include <cmath>

using namespace mlir;
using namespace meshattn;
using namespace meshattn::attn;

#include "meshattn/Dialect/Attn/IR/AttnDialect.cpp.inc"
#define GET_OP_CLASSES
#include "meshattn/Dialect/Attn/IR/AttnOps.cpp.inc"

void AttnDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "meshattn/Dialect/Attn/IR/AttnOps.cpp.inc"
      >();
}

LogicalResult AttnDialect::verifyOperationAttribute(Operation *op,
                                                    NamedAttribute attribute) {
  return op->emitOpError() << "has no attribute '"
                           << attribute.getName().getValue()
                           << "'; attention's attributes take no prefix";
}

static ArrayRef<int64_t> shapeOf(Value value) {
  return cast<ShapedType>(value.getType()).getShape();
}

Sizes Sizes::of(Value q, Value k, Value v) {
  return {.batch = shapeOf(q)[kBatchDim],
          .queries = shapeOf(q)[kTokenDim],
          .keys = shapeOf(k)[kTokenDim],
          .heads = shapeOf(q)[kHeadDim],
          .kvHeads = shapeOf(k)[kHeadDim],
          .headSize = shapeOf(q)[kFeatureDim],
          .valueSize = shapeOf(v)[kFeatureDim]};
}

static LogicalResult expectShape(Operation *op, StringRef name, Value value,
                                 ArrayRef<int64_t> shape, StringRef layout) {
  if (shapeOf(value) == shape)
    return success();
  return op->emitOpError() << "needs " << name << " of shape " << layout
                           << " = [" << shape << "], but it is ["
                           << shapeOf(value) << "]";
}

/// What global and partial attention both ask of q, k, v and the scale.
static LogicalResult verifyInputs(Operation *op, Value q, Value k, Value v,
                                  FloatAttr scale) {
  Type type = getElementTypeOrSelf(q);
  if (getElementTypeOrSelf(k) != type || getElementTypeOrSelf(v) != type)
    return op->emitOpError()
           << "needs q, k and v of one element type, but they are " << type
           << ", " << getElementTypeOrSelf(k) << " and "
           << getElementTypeOrSelf(v);
  Sizes n = Sizes::of(q, k, v);
  if (failed(spmd::verifyAttributeNames(op)) ||
      failed(expectShape(op, "k", k, {n.batch, n.keys, n.kvHeads, n.headSize},
                         "[B, Sk, Hkv, D]")) ||
      failed(expectShape(op, "v", v, {n.batch, n.keys, n.kvHeads, n.valueSize},
                         "[B, Sk, Hkv, Dv]")))
    return failure();
  if (n.headSize == 0 || n.valueSize == 0)
    return op->emitOpError() << "needs head sizes of at least 1";
  if (n.heads > 0 && n.kvHeads == 0)
    return op->emitOpError()
           << "has " << n.heads << " query heads, but no key/value head";
  if (std::max(n.queries, n.keys) > kMaxTokens)
    return op->emitOpError() << "has " << std::max(n.queries, n.keys)
                             << " tokens, but the limit is " << kMaxTokens;
  if (scale && !scale.getValue().isFinite())
    return op->emitOpError() << "needs a finite scale";
  return success();
}

float AttentionOp::getScaleOrDefault() {
  if (FloatAttr scale = getScaleAttr())
    return scale.getValue().convertToFloat();
  return static_cast<float>(1 / std::sqrt(shapeOf(getQ())[kFeatureDim]));
}

LogicalResult AttentionOp::verify() {
  if (failed(verifyInputs(*this, getQ(), getK(), getV(), getScaleAttr())))
    return failure();
  Sizes n = Sizes::of(getQ(), getK(), getV());
  if (n.heads > 0 && n.heads % n.kvHeads != 0)
    return emitOpError() << "has " << n.heads
                         << " query heads, which is not a multiple of its "
                         << n.kvHeads << " key/value heads";
  if (getElementTypeOrSelf(getOut()) != getElementTypeOrSelf(getQ()))
    return emitOpError() << "needs an output of q's element type, "
                         << getElementTypeOrSelf(getQ());
  StringRef strategy = getStrategy().value_or("auto");
  if (strategy != "auto" && strategy != "all_gather")
    return emitOpError() << "has no strategy \"" << strategy
                         << R"("; choose "auto" or "all_gather")";
  return success(succeeded(expectShape(*this, "an output", getOut(),
                                       n.outputShape(), "[B, Sq, H, Dv]")) &&
                 succeeded(expectShape(*this, "a log-sum-exp", getLse(),
                                       n.rowShape(), "[B, H, Sq]")));
}

spmd::Placement TagsOp::getPlacement() {
  return {getSizeAttr().getInt(), getDevicesAttr().getInt(), getOrder()};
}

LogicalResult TagsOp::verify() {
  spmd::Placement placement = getPlacement();
  if (placement.size > kMaxTokens || placement.devices > spmd::kMaxDevices)
    return emitOpError() << "is limited to " << kMaxTokens << " tokens and "
                         << spmd::kMaxDevices << " devices";
  return expectShape(*this, "tags", getTags(),
                     {shapeOf(getTags())[0], 3, placement.local()},
                     "[rows, 3, tokens]");
}

static SmallVector<int64_t> boundsShape(Value tags) {
  constexpr int64_t kRun = 16;
  return {shapeOf(tags)[0], llvm::divideCeilSigned(shapeOf(tags)[2], kRun), 4};
}

static LogicalResult verifyTags(Operation *op, Value tags, Value bounds,
                                int64_t batch, int64_t tokens) {
  int64_t rows = shapeOf(tags)[0] == 1 ? 1 : batch;
  if (failed(expectShape(op, "tags", tags, {rows, 3, tokens},
                         "[rows, 3, tokens]")))
    return failure();
  return expectShape(op, "bounds", bounds, boundsShape(tags),
                     "[rows, runs, 4]");
}

void TileBoundsOp::build(OpBuilder &builder, OperationState &state,
                         Value tags) {
  build(builder, state,
        RankedTensorType::get(boundsShape(tags), builder.getI32Type()), tags);
}

LogicalResult TileBoundsOp::verify() {
  return verifyTags(*this, getTags(), getBounds(), shapeOf(getTags())[0],
                    shapeOf(getTags())[2]);
}

LogicalResult PartialAttentionOp::verify() {
  Sizes n = Sizes::of(getQ(), getK(), getV());
  if (failed(verifyInputs(*this, getQ(), getK(), getV(), getScaleAttr())) ||
      failed(verifyTags(*this, getQTags(), getQBounds(), n.batch, n.queries)) ||
      failed(verifyTags(*this, getKvTags(), getKvBounds(), n.batch, n.keys)) ||
      failed(expectShape(*this, "acc", getAcc(), n.outputShape(),
                         "[B, Sq, H, Dv]")) ||
      failed(expectShape(*this, "max", getMax(), n.rowShape(), "[B, H, Sq]")))
    return failure();
  if (!getAfter().empty() && getAfter().getTypes() != getResultTypes())
    return emitOpError() << "needs 'after' to be a partial of its result types";
  return success();
}

LogicalResult FinalizeOp::verify() {
  ArrayRef<int64_t> shape = shapeOf(getAcc());
  if (failed(
          expectShape(*this, "an output", getOut(), shape, "[B, Sq, H, Dv]")))
    return failure();
  return expectShape(*this, "a log-sum-exp", getLse(),
                     {shape[kBatchDim], shape[kHeadDim], shape[kTokenDim]},
                     "[B, H, Sq]");
}
