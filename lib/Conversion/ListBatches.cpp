#include "Conversion/ListBatches.h"

#include "Conversion/Gradient.h"
#include "meshattn/Kernels/Kernel.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace meshattn {

using namespace attn;

bool listsSuitTiles(PartialGradOp op) {
  constexpr uint64_t kLeastRows = 4;
  return Sizes::of(op).isFused() && op.getGroup() >= kLeastRows &&
         !op.getBias() && !op.getMask() && !op.getAlibiSlopes() &&
         !op.getDropoutAttr() && op.getScoreMod().empty() &&
         op.getMaskMod().empty() && !op.getCaptureGrads();
}

/// Gives dQ, dK and dV after one turn of `loop`.
static FailureOr<SmallVector<Value>>
runBatch(KernelTable &table, PartialGradOp op, const Lists &lists,
         scf::ForOp loop, Size items, int64_t stripes) {
  Sizes n = Sizes::of(op);
  using enum kernels::Side;
  OpBuilder builder(op);
  Type type = getElementTypeOrSelf(op.getQ()), f32 = builder.getF32Type();
  Type i32 = builder.getI32Type();
  Size members = std::min(n.heads, op.getGroupAttr().getInt());
  Size length = lists.length;
  auto describe = [&](kernels::Side side) {
    Launch launch = describeBackward(table, op, lists, "list_batch");
    launch.specialize("side", kernels::SideAttr::get(op.getContext(), side))
        .scalar("turn", loop.getInductionVar())
        .scalar("items", items)
        .scalar("members", members);
    return launch;
  };
  llvm::StringMap<Value> dense;
  auto gather = [&](kernels::Side side,
                    ArrayRef<std::pair<StringRef, Type>> outputs) {
    Launch launch = describe(side);
    for (auto [name, own] : outputs)
      launch.output(builder.getStringAttr("dense_" + name).getValue(), own);
    FailureOr<ValueRange> written = launch.build();
    for (auto [output, value] :
         llvm::zip(outputs, written.value_or(ValueRange())))
      dense[output.first] = value;
    return written;
  };
  auto rows = [&](Size tokens, int64_t size, Type element) -> Type {
    return tensorOf({items, tokens, 1, size}, element);
  };
  Type statistics = tensorOf({items, 1, members}, f32);
  SmallVector<std::pair<StringRef, Type>> ofQueries = {
      {"q", rows(members, n.headSize, type)},
      {"dout", rows(members, n.valueSize, type)},
      {"q_tags", tensorOf({items, 3, members}, i32)},
      {"lse", statistics},
      {"delta", statistics},
      {"dq", rows(members, n.headSize, f32)}};
  if (op.getDlse())
    ofQueries.emplace_back("dlse", statistics);
  if (failed(gather(Queries, ofQueries)) ||
      failed(gather(Keys, {{"k", rows(length, n.headSize, type)},
                           {"v", rows(length, n.valueSize, type)},
                           {"kv_tags", tensorOf({items, 3, length}, i32)},
                           {"dk", rows(length, n.headSize, f32)},
                           {"dv", rows(length, n.valueSize, f32)}})))
    return failure();
  FailureOr<ValueRange> qBounds =
      describeBounds(table, op, dense["q_tags"]).build();
  FailureOr<ValueRange> kvBounds =
      describeBounds(table, op, dense["kv_tags"]).build();
  if (failed(qBounds) || failed(kvBounds))
    return failure();

  auto size = [&](Size one) { return buildSize(builder, op.getLoc(), one); };
  Value zero = size(0), one = size(1), count = size(items);
  auto plain = cast<PartialGradOp>(builder.clone(*op));
  for (const auto &[operand, value] :
       std::initializer_list<std::pair<MutableOperandRange, Value>>{
           {plain.getQMutable(), dense["q"]},
           {plain.getKMutable(), dense["k"]},
           {plain.getVMutable(), dense["v"]},
           {plain.getQTagsMutable(), dense["q_tags"]},
           {plain.getKvTagsMutable(), dense["kv_tags"]},
           {plain.getQBoundsMutable(), qBounds->front()},
           {plain.getKvBoundsMutable(), kvBounds->front()},
           {plain.getDoutMutable(), dense["dout"]},
           {plain.getLseMutable(), dense["lse"]},
           {plain.getDeltaMutable(), dense["delta"]},
           {plain.getDlseMutable(), dense["dlse"]},
           {plain.getBatchOffsetMutable(), zero},
           {plain.getHeadOffsetMutable(), zero},
           {plain.getKvHeadOffsetMutable(), zero},
           {plain.getRealBatchMutable(), count},
           {plain.getRealHeadsMutable(), one}})
    if (value)
      operand[0].set(value);
  plain.setGroup(1);
  FailureOr<ValueRange> grads =
      describeBackward(table, plain, std::nullopt, "backward")
          .enable("deterministic", op.getDeterministic())
          .output("dq", dense["dq"])
          .output("dk", dense["dk"])
          .output("dv", dense["dv"])
          .build();
  plain.erase();
  if (failed(grads))
    return failure();

  FailureOr<ValueRange> ofQ = describe(Queries)
                                  .enable("back")
                                  .input("dense_dq", (*grads)[0])
                                  .output("dq", loop.getRegionIterArg(0))
                                  .build();
  FailureOr<ValueRange> ofKeys = describe(Keys)
                                     .enable("back")
                                     .input("dense_dk", (*grads)[1])
                                     .input("dense_dv", (*grads)[2])
                                     .output("dk", loop.getRegionIterArg(1))
                                     .output("dv", loop.getRegionIterArg(2))
                                     .scalar("stripes", stripes)
                                     .build();
  if (failed(ofQ) || failed(ofKeys))
    return failure();
  return SmallVector<Value>{ofQ->front(), ofKeys->front(), ofKeys->back()};
}

FailureOr<ValueRange> addListBatches(KernelTable &table, PartialGradOp op,
                                     const Lists &lists, bool gpu,
                                     int64_t stripes, ValueRange sums) {
  Sizes n = Sizes::of(op);
  // A batch keeps the device busy, and takes about so much workspace.
  int64_t least = gpu ? 16 : 2, budget = int64_t{gpu ? 512 : 8} << 20;
  int64_t entryBytes = (n.headSize + n.valueSize) *
                       (4 + exec::elementBytes(op.getQ().getType()));
  Size all = n.batch * n.queries * n.kvHeads;
  Size fitting = budget / entryBytes / max(lists.length, 1);
  Size items = max(min(all, max(fitting, least)), 1);
  ImplicitLocOpBuilder builder(op.getLoc(), op);
  auto size = [&](Size one) { return buildSize(builder, op.getLoc(), one); };
  Value start = size(0), end = size(ceilDiv(all, items)), step = size(1);
  auto loop = scf::ForOp::create(builder, start, end, step, sums);
  builder.setInsertionPointToStart(loop.getBody());
  // Launches go in front of the op that describes them.
  auto copy = cast<PartialGradOp>(builder.clone(*op));
  FailureOr<SmallVector<Value>> next =
      runBatch(table, copy, lists, loop, items, stripes);
  copy.erase();
  if (failed(next))
    return failure();
  scf::YieldOp::create(builder, *next);
  return ValueRange(loop.getResults());
}

} // namespace meshattn
