#include "Conversion/ListMask.h"

#include "Conversion/Choice.h"
#include "Conversion/Scoring.h"
#include "meshattn/Loops/Nest.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace meshattn {

using namespace attn;

Size listsSuitMask(PartialScoring op) {
  // A tile's pair costs so many times less than a listed one whose key no other
  // head reads. That also bounds the mask's bytes for each entry.
  int64_t gain = isa<PartialAttentionOp>(op) ? 8 : 16;
  constexpr int64_t kLeastQueries = 32;
  Sizes n = Sizes::of(op);
  if (!op.getKeyIndices() || op.getMask() || op.getClasses() || Cache::of(op) ||
      !n.isFused())
    return 0;
  Size keys = toSize(op.getAllKeysAttr());
  Size length = shapeOf(op.getKeyIndices()).back();
  return min(min(flagAtMost(kLeastQueries, n.queries), flagAtMost(1, keys)),
             flagAtMost(keys * op.getGroupAttr().getInt(), length * gain));
}

static Launch &addLists(Launch &launch, PartialScoring op, Size batch) {
  Shape shape = shapeOf(op.getKeyIndices());
  return launch.input("key_indices", op.getKeyIndices())
      .scalar("batch", batch)
      .scalar("queries", shape[kTokenDim])
      .scalar("all_lists", shape[kHeadDim])
      .scalar("length", shape.back())
      .scalar("all_keys", toSize(op.getAllKeysAttr()));
}

/// A gradient needs none of this, as it has its NaN from the log-sum-exp.
static LogicalResult spoilFaultyQueries(KernelTable &table,
                                        PartialAttentionOp op) {
  Value given = op.getQTags();
  Size batch = Sizes::of(op).batch;
  Launch launch(table, op, "check_lists");
  FailureOr<ValueRange> tags =
      addLists(launch, op, batch)
          .input("q_tags", given)
          .scalar("rows", sizeOf(given, 0))
          .output("tags", resized(given.getType(), 0, batch))
          .build();
  if (failed(tags))
    return failure();
  FailureOr<ValueRange> bounds =
      describeBounds(table, op, tags->front()).build();
  if (failed(bounds))
    return failure();
  op.getQTagsMutable().set(tags->front());
  op.getQBoundsMutable().set(bounds->front());
  return success();
}

LogicalResult ListMasks::give(PartialScoring op, Size when, Operation *place) {
  auto forward = dyn_cast<PartialAttentionOp>(*op);
  if (forward && failed(spoilFaultyQueries(table, forward)))
    return failure();
  Sizes n = Sizes::of(op);
  OpBuilder builder(place);
  Size heads = sizeOf(op.getKeyIndices(), kHeadDim) == 1 ? 1 : n.heads;
  Type type =
      tensorOf({n.batch * when, heads, n.queries, toSize(op.getAllKeysAttr())},
               builder.getI8Type());
  Value &mask = written[{op.getKeyIndices(), op.getHeadOffset(),
                         op.getGroupAttr(), type, bool(forward)}];
  if (!mask || !mask.getParentBlock()->findAncestorOpInBlock(*op)) {
    Launch launch(table, place, "list_mask");
    FailureOr<ValueRange> marked =
        addLists(launch, op, n.batch * when)
            .scalar("heads", heads)
            .scalar("group", op.getGroupAttr().getInt())
            .scalar("head_offset", op.getHeadOffset())
            .output("mask", loops::buildZeros(builder, op.getLoc(), type))
            .build();
    if (failed(marked))
      return failure();
    mask = marked->front();
  }
  TypeSwitch<Operation *>(op)
      .Case<PartialAttentionOp, RowTotalsOp, PartialGradOp>([&](auto own) {
        own.getMaskMutable().assign(mask);
        own.getKeyIndicesMutable().clear();
        own.removeAllKeysAttr();
      });
  return success();
}

} // namespace meshattn
