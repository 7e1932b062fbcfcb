#include "meshattn/Dialect/Attn/IR/Attn.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cmath>

using namespace mlir;
using namespace meshattn;
using namespace meshattn::attn;

#include "meshattn/Dialect/Attn/IR/AttnDialect.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "meshattn/Dialect/Attn/IR/AttnTypes.cpp.inc"
#define GET_OP_CLASSES
#include "meshattn/Dialect/Attn/IR/AttnOps.cpp.inc"

void AttnDialect::initialize() {
  addTypes<BoundsType>();
  addOperations<
#define GET_OP_LIST
#include "meshattn/Dialect/Attn/IR/AttnOps.cpp.inc"
      >();
}

LogicalResult AttnDialect::verifyOperationAttribute(Operation *op,
                                                    NamedAttribute attribute) {
  if (attribute.getName() == kMachine && isa<ModuleOp>(op))
    return success();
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
  if (!value || shapeOf(value) == shape)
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

/// Checks that the operands of a clause such as `positions` come together.
static LogicalResult verifyPair(Operation *op, StringRef name, Value first,
                                Value second) {
  if (static_cast<bool>(first) == static_cast<bool>(second))
    return success();
  return op->emitOpError() << "needs both operands of '" << name
                           << "', or neither";
}

static LogicalResult verifyFunction(Operation *op, StringRef name, Region &body,
                                    bool takesScore) {
  if (body.empty())
    return success();
  Builder builder(op);
  SmallVector<Type> arguments(4, builder.getI32Type());
  Type result = builder.getI1Type();
  if (takesScore) {
    result = builder.getF32Type();
    arguments.insert(arguments.begin(), result);
  }
  auto yield =
      body.front().empty() ? nullptr : dyn_cast<YieldOp>(body.front().back());
  if (!llvm::equal(body.getArgumentTypes(), arguments) || !yield ||
      !llvm::equal(yield->getOperandTypes(), TypeRange(result)))
    return op->emitOpError() << "needs its " << name << " to take ("
                             << arguments << ") and to yield " << result;
  for (Operation &inner : body.front().without_terminator())
    if (!llvm::is_contained({"arith", "math"},
                            inner.getName().getDialectNamespace()) ||
        !llvm::all_of(inner.getResultTypes(),
                      [](Type type) { return type.isIntOrFloat(); }))
      return inner.emitOpError() << "cannot be part of a " << name
                                 << ", which holds scalar arith and math ops";
  return success();
}

/// `keys` is nothing where their global number is not known.
template <typename Op>
static LogicalResult verifyScores(Op op, const Sizes &n,
                                  std::optional<int64_t> keys) {
  for (auto [name, value] :
       {std::pair<StringRef, Value>("bias", op.getBias()),
        std::pair<StringRef, Value>("mask", op.getMask())}) {
    if (!value)
      continue;
    SmallVector<int64_t> full = {n.batch, n.heads, n.queries,
                                 keys.value_or(shapeOf(value)[3])};
    for (auto [size, wanted] : llvm::zip_equal(shapeOf(value), full))
      if (size != 1 && size != wanted)
        return op.emitOpError()
               << "has a " << name << " of shape [" << shapeOf(value)
               << "], which does not broadcast to [B, H, Sq, Sk] = [" << full
               << "]";
  }
  if (std::optional<ArrayRef<int64_t>> window = op.getWindow())
    if (window->size() != 2 || *llvm::min_element(*window) < -1)
      return op.emitOpError() << "needs a window of two sizes, left and right, "
                                 "each at least 0 or else -1 for unbounded";
  if (std::optional<APFloat> cap = op.getSoftcap())
    if (!cap->isNormal() || cap->isNegative())
      return op.emitOpError() << "needs a softcap that is positive and finite";
  if (failed(verifyFunction(op, "score_mod", op.getScoreMod(), true)))
    return failure();
  return verifyFunction(op, "mask_mod", op.getMaskMod(), false);
}

template <typename Op>
static LogicalResult verifyTokenPairs(Op op) {
  if (failed(
          verifyPair(op, "positions", op.getQPositions(), op.getKvPositions())))
    return failure();
  return verifyPair(op, "segments", op.getQSegments(), op.getKvSegments());
}

LogicalResult BoundsOp::verify() {
  return success(succeeded(spmd::verifyAttributeNames(*this)) &&
                 succeeded(verifyTokenPairs(*this)));
}

std::optional<Strategy> attn::strategyOf(AttentionOp op) {
  const auto *name =
      llvm::find(kStrategyNames, op.getStrategy().value_or("auto"));
  if (name == kStrategyNames.end())
    return std::nullopt;
  return static_cast<Strategy>(name - kStrategyNames.begin());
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
  if (!strategyOf(*this) && getStrategy().value_or("auto") != "auto")
    return emitOpError() << "has no strategy \"" << *getStrategy()
                         << "\"; choose auto, "
                         << llvm::join(kStrategyNames, ", ");
  if (getBounds() && (getQPositions() || getQSegments() || getKvLengths()))
    return emitOpError() << "takes its positions, segments and lengths from "
                            "'bounds', so it cannot have its own";
  if (failed(verifyTokenPairs(*this)) || failed(verifyScores(*this, n, n.keys)))
    return failure();

  struct Expected {
    StringRef name;
    Value value;
    SmallVector<int64_t> shape;
    StringRef layout;
  };
  for (const auto &[name, value, shape, layout] :
       std::initializer_list<Expected>{
           {"an output", getOut(), n.outputShape(), "[B, Sq, H, Dv]"},
           {"a log-sum-exp", getLse(), n.rowShape(), "[B, H, Sq]"},
           {"query positions",
            getQPositions(),
            {n.batch, n.queries},
            "[B, Sq]"},
           {"key positions", getKvPositions(), {n.batch, n.keys}, "[B, Sk]"},
           {"query segments", getQSegments(), {n.batch, n.queries}, "[B, Sq]"},
           {"key segments", getKvSegments(), {n.batch, n.keys}, "[B, Sk]"},
           {"kv_lengths", getKvLengths(), {n.batch}, "[B]"},
           {"alibi_slopes", getAlibiSlopes(), {n.heads}, "[H]"},
           {"sinks", getSinks(), {n.heads}, "[H]"}})
    if (failed(expectShape(*this, name, value, shape, layout)))
      return failure();
  return success();
}

LogicalResult TagsOp::verify() {
  if (getSize() > kMaxTokens || getDevices() > spmd::kMaxDevices)
    return emitOpError() << "is limited to " << kMaxTokens << " tokens and "
                         << spmd::kMaxDevices << " devices";
  int64_t rows = shapeOf(getTags())[0];
  int64_t tokens = shapeOf(getTags())[2];
  return failure(
      failed(spmd::verifyAttributeNames(*this)) ||
      failed(expectShape(*this, "tags", getTags(), {rows, 3, tokens},
                         "[rows, 3, tokens]")) ||
      failed(expectShape(*this, "positions", getPositions(), {rows, tokens},
                         "[rows, tokens]")) ||
      failed(expectShape(*this, "segments", getSegments(), {rows, tokens},
                         "[rows, tokens]")) ||
      failed(expectShape(*this, "lengths", getLengths(), {rows}, "[rows]")));
}

LogicalResult SpreadHeadsOp::verify() {
  SmallVector<int64_t> shape(shapeOf(getInput()));
  if (shape[kHeadDim] == 0)
    return emitOpError() << "has no head to spread";
  shape[kHeadDim] = static_cast<int64_t>(
      llvm::alignTo(shapeOf(getResult())[kHeadDim], getPieces()));
  return expectShape(*this, "a result", getResult(), shape,
                     "[B, S, pieces * width, D]");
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
  std::optional<int64_t> keys;
  if (auto tags = getKvTags().getDefiningOp<TagsOp>())
    keys = tags.getSizeAttr().getInt();
  if (failed(verifyInputs(*this, getQ(), getK(), getV(), getScaleAttr())) ||
      failed(verifyScores(*this, n, keys)) ||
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
  SmallVector<int64_t> shape(shapeOf(getOut()));
  SmallVector<int64_t> rows = {shape[kBatchDim], shape[kHeadDim],
                               shape[kTokenDim]};
  if (failed(verifyPair(*this, "sinks", getSinks(), getHeadOffset())) ||
      failed(expectShape(*this, "a log-sum-exp", getLse(), rows, "[B, H, Sq]")))
    return failure();
  rows[0] = shape[kBatchDim] *= static_cast<int64_t>(getParts());
  if (failed(
          expectShape(*this, "acc", getAcc(), shape, "[parts * B, Sq, H, Dv]")))
    return failure();
  return expectShape(*this, "max", getMax(), rows, "[parts * B, H, Sq]");
}
