#include "Conversion/Choice.h"
#include "Conversion/CountedKeys.h"
#include "Conversion/Experts.h"
#include "Conversion/Fetch.h"
#include "Conversion/Items.h"
#include "Conversion/ListMask.h"
#include "Conversion/PartialGrad.h"
#include "Conversion/Scoring.h"
#include "Conversion/Strides.h"
#include "Conversion/TileClasses.h"
#include "meshattn/Conversion/Passes.h"
#include "meshattn/Kernels/Kernel.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Dominance.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace meshattn {

#define GEN_PASS_DEF_CONVERTATTNTOEXECPASS
#include "meshattn/Conversion/Passes.h.inc"

namespace {

using namespace attn;

constexpr std::array<StringLiteral, 3> kPartialNames = {"acc", "max", "sum"};

bool readsTags(OpOperand &use) {
  Operation *user = use.getOwner();
  return isa<TileBoundsOp>(user) && !user->use_empty()
             ? llvm::any_of(user->getUses(), readsTags)
             : !goesUntagged(user) && !isFoundByFormula(use);
}

/// Launches the kernel for tags or their bounds, if anything reads them.
LogicalResult replaceTags(Launch &launch, Value tags) {
  if (!tags.use_empty() && llvm::none_of(tags.getUses(), readsTags))
    return success();
  FailureOr<ValueRange> written = launch.build();
  if (succeeded(written))
    tags.replaceUsesWithIf(written->front(), readsTags);
  return written;
}

LogicalResult convert(KernelTable &table, TagsOp op) {
  bool counts = canCount(op);
  Launch launch(table, op, counts ? "counted_tags" : "tags");
  addOrder(launch.output("tags", op.getType()), op);
  if (counts)
    return replaceWithCounted(launch, op);
  if (op.getLengths())
    launch.specialize(
        "lengths", kernels::SideAttr::get(op.getContext(),
                                          op.getKeys() ? kernels::Side::Queries
                                                       : kernels::Side::Keys));
  return replaceTags(launch, op);
}

template <typename Op>
Launch describeSpread(KernelTable &table, Op op, StringRef kind,
                      RankedTensorType heads, RankedTensorType spread) {
  int64_t pieces = op.getPiecesAttr().getInt();
  Launch launch(table, op, kind);
  launch.input("source", op.getInput())
      .output("target", op.getType())
      .scalar("kv_heads", sizeOf(heads, kHeadDim))
      .scalar("pieces", pieces)
      .scalar("width", sizeOf(spread, kHeadDim) / pieces)
      .scalar("heads_per_piece", op.getHeadsPerPieceAttr().getInt())
      .scalar("group", op.getGroupAttr().getInt())
      .scalar("head_offset", op.getHeadOffset())
      .scalar("kv_head_offset", op.getKvHeadOffset());
  return launch;
}

LogicalResult convert(KernelTable &table, SpreadHeadsOp op) {
  RankedTensorType heads = op.getInput().getType();
  return describeSpread(table, op, "spread", heads, op.getType())
      .runs(sizeOf(heads, kBatchDim) * sizeOf(heads, kTokenDim),
            sizeOf(heads, kFeatureDim) * exec::elementBytes(heads))
      .replace(op);
}

LogicalResult convert(KernelTable &table, FoldHeadsOp op) {
  RankedTensorType heads = op.getType();
  return describeSpread(table, op, "fold", heads, op.getInput().getType())
      .scalar("outer", sizeOf(heads, kBatchDim) * sizeOf(heads, kTokenDim))
      .scalar("inner", sizeOf(heads, kFeatureDim))
      .replace(op);
}

LogicalResult convert(KernelTable &table, TileBoundsOp op) {
  // The launch for its tags has done the work.
  if (op->use_empty())
    return success();
  Launch launch = describeBounds(table, op, op.getTags());
  return replaceTags(launch, op);
}

/// The `attn.finalize` that a forward kernel can do in its epilogue.
FinalizeOp fusedFinalize(PartialAttentionOp op) {
  auto finalize = onlyMerge<FinalizeOp>(op);
  if (!finalize || finalize->getBlock() != op->getBlock() ||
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

Launch describeForward(KernelTable &table, PartialAttentionOp op,
                       StringRef kind, FinalizeOp finalize = {},
                       ArrayRef<Size> outStrides = {}) {
  Launch launch = describeScoring(table, op, kind, outStrides);
  launch.enable("accumulates", !op.getAfter().empty())
      .enable("finalizes", finalize != nullptr);
  if (finalize && finalize.getSinks())
    launch.enable("sinks")
        .input("sinks", finalize.getSinks())
        .scalar("total_heads", sizeOf(finalize.getSinks(), 0));
  return launch;
}

Launch &addSizes(Launch &launch, RankedTensorType out) {
  for (auto [name, size] : llvm::zip_equal(
           std::array{"batch", "queries", "heads", "value_size"}, shapeOf(out)))
    launch.scalar(name, size);
  return launch;
}

/// 1 in the runs where the decode kernel is the one to use, and otherwise 0.
Size decodes(PartialAttentionOp op, bool gpu) {
  // So few queries leave most of a forward kernel's tile empty. That is worth a
  // second launch, to merge the splits, where there are many keys.
  constexpr int64_t kFewQueries = 8, kManyKeys = 512;
  Sizes n = Sizes::of(op);
  if (hasItems(op))
    return 1;
  if (std::optional<Cache> cache = Cache::of(op))
    return cache->isPaged() || cache->isQuantized() || cache->isStrided()
               ? 1
               : flagAtMost(n.queries, kFewQueries);
  // On a CPU a launch costs next to nothing.
  int64_t keysEach = gpu ? kManyKeys / kFewQueries : 8;
  if (!op.getAfter().empty() || n.keys.isAtMost(n.queries * (keysEach - 1)))
    return 0;
  auto suits = [&](Size count, int64_t most, Size leastKeys) {
    return min(flagAtMost(count, most), flagAtMost(leastKeys, n.keys));
  };
  if (gpu)
    return suits(n.queries, kFewQueries, kManyKeys);
  Size leavesTileEmpty =
      suits(n.queries, kFewQueries, max(n.queries * keysEach, 1));
  // A group's heads share a strip of rows, and one copy of each key.
  Size sharesKeys = suits(n.queries, n.heads > n.kvHeads ? 24 : 16, 256);
  // The forward kernel's tasks have at least a strip each, and all the keys.
  Size leavesCoresIdle =
      suits(n.batch * n.heads * ceilDiv(n.queries, 32), 3, 2048);
  return max(max(leavesTileEmpty, sharesKeys), leavesCoresIdle);
}

/// For each attention, `decodes` if it is to use that kernel, and otherwise 0.
using Decodings = DenseMap<Operation *, Size>;

/// Where the choice of kernel depends on run-time sizes, puts `op` in both arms
/// of a condition. In a ring it is then the forward kernel, which is never much
/// the slower.
void chooseKernel(PartialAttentionOp op, bool gpu, Decodings &decodings) {
  Size when = decodes(op, gpu);
  if (std::optional<Arms> arms =
          when.isConstant() ? std::nullopt : branchOn(when, op)) {
    decodings[arms->chosen] = when;
    decodings[arms->other] = 0;
  } else {
    decodings[op] = when.constant().value_or(0);
  }
}

/// Chooses between lists and a mask likewise, and then any forward kernel. A
/// ring of run-time sizes keeps its lists.
LogicalResult choose(ListMasks &masks, PartialScoring op, bool gpu,
                     Decodings &decodings) {
  Size when = listsSuitMask(op);
  if (when == 1 && failed(masks.give(op, when, op)))
    return failure();
  if (std::optional<Arms> arms =
          when.isConstant() ? std::nullopt : branchOn(when, op)) {
    if (failed(masks.give(arms->chosen, when, arms->chosen->getParentOp())))
      return failure();
    decodings[arms->chosen] = 0;
    op = arms->other;
  }
  if (auto forward = dyn_cast<PartialAttentionOp>(*op))
    chooseKernel(forward, gpu, decodings);
  return success();
}

/// Splits the keys if the partial is next merged, as that can add them up too.
/// The partials take no room in the runs where `when` is 0.
LogicalResult convertToDecode(KernelTable &table, PartialAttentionOp op,
                              Size when, bool gpu) {
  Sizes n = Sizes::of(op);
  Size batch = n.batch;
  FailureOr<Launch> launch = hasItems(op)
                                 ? describeItems(table, op, gpu, n)
                                 : describeScoring(table, op, "decode");
  if (failed(launch))
    return failure();
  Size splits =
      kernels::decodeSplits(n.batch, n.queries, n.heads, n.kvHeads, n.keys);
  // A CPU's task also transposes each of its rows in and out.
  if (Size rows = n.queries * n.group(); !gpu)
    splits = max(min(splits, n.keys / max(min(rows * 24, 768), 1)), 1);
  bool resumes = !op.getAfter().empty();
  if (auto finalize = onlyMerge<FinalizeOp>(op); finalize && !resumes)
    finalize.setParts(splits);
  else if (auto pack = onlyMerge<PackPartialOp>(op); pack && !resumes)
    pack.setParts(splits);
  else
    splits = 1;
  for (auto [name, type] : llvm::zip(kPartialNames, op.getResultTypes()))
    launch->output(name, resized(type, kBatchDim, batch * splits * when));
  launch->scalar("splits", splits);
  if (!resumes)
    return launch->replace(op);
  FailureOr<ValueRange> own = launch->build();
  return failed(own) ? failure() : replaceAddingTo(table, op, *own);
}

/// Makes `out` stand for any transpose that follows, and gives its strides.
Shape absorbTranspose(Value out) {
  Strided target = Strided::targetOfRows(out);
  if (target.buffer != out) {
    target.buffer.replaceAllUsesWith(out);
    out.setType(target.buffer.getType());
    target.buffer.getDefiningOp()->erase();
  }
  return target.strides;
}

LogicalResult convertWithFinalize(KernelTable &table, PartialAttentionOp op,
                                  FinalizeOp finalize) {
  Launch launch = describeForward(table, op, "forward", finalize,
                                  absorbTranspose(finalize.getOut()));
  for (auto [name, value] : llvm::zip(kPartialNames, op.getAfter()))
    launch.input(name, value);

  return launch.output("out", finalize.getOut().getType())
      .output("lse", finalize.getLse().getType())
      .replace(finalize);
}

LogicalResult convert(KernelTable &table, PartialAttentionOp op, Size decodes,
                      bool gpu) {
  if (decodes != 0)
    return convertToDecode(table, op, decodes, gpu);
  if (FinalizeOp finalize = fusedFinalize(op))
    return convertWithFinalize(table, op, finalize);
  Launch launch = describeForward(table, op, "forward");
  for (auto [number, name] : llvm::enumerate(kPartialNames)) {
    if (op.getAfter().empty())
      launch.output(name, op->getResult(number).getType());
    else
      launch.output(name, op.getAfter()[number]);
  }
  return launch.replace(op);
}

template <typename Merge>
Launch &addParts(Launch &launch, Merge op) {
  if constexpr (std::is_same_v<Merge, FinalizePackedOp>)
    launch.enable("packed").input("packed", op.getPacked());
  else
    for (auto [name, value] : llvm::zip(kPartialNames, op->getOperands()))
      launch.input(name, value);
  addCountsOfSplits(launch, op->getOperand(0));
  return launch.scalar("parts", op.getParts());
}

LogicalResult convert(KernelTable &table, PackPartialOp op) {
  Shape shape = shapeOf(op.getType());
  shape[kFeatureDim] += -PackPartialOp::kStatistics;
  Launch launch(table, op, "partial_pack");
  return addParts(addSizes(launch, reshaped(op.getType(), shape)), op)
      .output("packed", op.getType())
      .replace(op);
}

template <typename Finalize>
  requires llvm::is_one_of<Finalize, FinalizeOp, FinalizePackedOp>::value
LogicalResult convert(KernelTable &table, Finalize op) {
  // Its partial's kernel has done the work.
  if (op->use_empty())
    return success();
  RankedTensorType out = op.getOut().getType();
  Launch launch(table, op, "merge");
  addParts(addSizes(launch, out), op)
      .specialize("type", TypeAttr::get(out.getElementType()));
  if (op.getSinks())
    launch.enable("sinks")
        .input("sinks", op.getSinks())
        .scalar("head_offset", op.getHeadOffset())
        .scalar("total_heads", sizeOf(op.getSinks(), 0));
  if (Strided rows{.strides = absorbTranspose(op.getOut())};
      rows.strides != stridesOf(shapeOf(out)))
    rows.describeRows(launch.enable("strided"), "out");
  return launch.output("out", op.getOut().getType())
      .output("lse", op.getLse().getType())
      .replace(op);
}

LogicalResult convert(KernelTable &table, DeltaOp op) {
  RankedTensorType out = op.getOut().getType();
  Launch launch(table, op, "delta");
  addSizes(launch, out).specialize("type", TypeAttr::get(out.getElementType()));
  SmallVector<std::pair<StringRef, Value>> read = {{"out", op.getOut()},
                                                   {"dout", op.getDout()}};
  if (auto q = op.getQ()) {
    read.emplace_back("q", q);
    launch.specialize("q_type", TypeAttr::get(q.getType().getElementType()))
        .scalar("head_size", shapeOf(q).back());
  }
  bool isStrided = llvm::any_of(llvm::make_second_range(read), [](Value rows) {
    return Strided::sourceOfRows(rows).buffer != rows;
  });
  if (isStrided)
    launch.enable("strided");
  for (auto [name, value] : read) {
    Strided rows = Strided::sourceOfRows(value);
    launch.input(name, rows.buffer);
    if (isStrided)
      rows.describeRows(launch, name);
  }
  if (op.getDlse())
    launch.enable("dlse").input("dlse", op.getDlse());
  return launch.output("delta", op.getType()).replace(op);
}

LogicalResult convert(KernelTable &table, HeadSumsOp op) {
  Launch launch(table, op, "head_sums");
  launch.input("values", op.getValues())
      .output("sums", op.getType())
      .scalar("head_offset", op.getHeadOffset())
      .scalar("total_heads", sizeOf(op.getType(), 0))
      .scalar("real_batch", op.getRealBatch())
      .scalar("real_heads", op.getRealHeads());
  for (auto [name, size] : llvm::zip_equal(
           std::array{"batch", "heads", "tokens"}, shapeOf(op.getValues())))
    launch.scalar(name, size);
  if (op.getSinks())
    launch.enable("sinks")
        .input("sinks", op.getSinks())
        .input("lse", op.getLse())
        .input("tags", op.getTags())
        .scalar("tag_rows", sizeOf(op.getTags(), 0));
  return launch.replace(op);
}

LogicalResult convert(KernelTable &table, AdvanceLengthsOp op) {
  Launch launch(table, op, "advance");
  launch.input("lengths", op.getLengths())
      .output("new_lengths", op.getNewLengths().getType())
      .output("ok", op.getOk().getType())
      .scalar("batch", sizeOf(op.getLengths(), 0))
      .scalar("tokens", op.getTokens())
      .scalar("slots", op.getSlotsAttr().getInt())
      .scalar("restart", op.getRestart() ? 1 : 0);
  if (op.getCounts())
    launch.enable("counts").input("counts", op.getCounts());
  if (op.getPages())
    launch.enable("paged")
        .input("pages", op.getPages())
        .scalar("page_count", sizeOf(op.getPages(), 1))
        .scalar("pool_pages", static_cast<int64_t>(op.getPoolPages()));
  return launch.replace(op);
}

LogicalResult convert(KernelTable &table, CheckPagesOp op) {
  return Launch(table, op, "check_pages")
      .input("lengths", op.getLengths())
      .input("pages", op.getPages())
      .output("checked", op.getChecked().getType())
      .output("own", op.getOwn().getType())
      .scalar("batch", sizeOf(op.getLengths(), 0))
      .scalar("first", op.getFirst())
      .scalar("requests", sizeOf(op.getPages(), 0))
      .scalar("own_count", sizeOf(op.getOwn(), 1))
      .scalar("page_count", sizeOf(op.getPages(), 1))
      .scalar("slots", op.getSlotsAttr().getInt())
      .scalar("pool_pages", op.getPoolPagesAttr().getInt())
      .replace(op);
}

LogicalResult convert(KernelTable &table, CacheWriteOp op) {
  Cache cache(op);
  Sizes n = Sizes::of(op.getNewK(), op.getNewK(), op.getNewV());
  Launch launch(table, op, "append");
  launch.specialize("type", TypeAttr::get(getElementTypeOrSelf(op.getNewK())))
      .input("new_k", op.getNewK())
      .input("new_v", op.getNewV())
      .input("lengths", op.getLengths())
      .input("ok", op.getOk())
      .scalar("batch", n.batch)
      .scalar("keys", cache.capacity())
      .scalar("kv_heads", n.kvHeads)
      .scalar("head_size", n.headSize)
      .scalar("value_size", n.valueSize)
      .scalar("slots", op.getSlotsAttr().getInt())
      .scalar("piece", op.getPiece())
      .scalar("dealt", op.getDealt() ? 1 : 0)
      .scalar("size", op.getTokens())
      .scalar("devices", op.getDevicesAttr().getInt())
      .scalar("chunk", op.getChunkAttr().getInt())
      .scalar("mirrored", op.getMirrored() ? 1 : 0)
      .scalar("local", n.keys);
  if (op.getCounts())
    launch.enable("counts").input("counts", op.getCounts());
  addCacheFormat(launch, cache, n.batch);
  for (auto [name, tensor] :
       llvm::zip(std::array{"k", "v", "k_scales", "v_scales"}, cache.tensors()))
    launch.output(name, tensor);
  return launch.replace(op);
}

struct ConvertAttnToExecPass
    : impl::ConvertAttnToExecPassBase<ConvertAttnToExecPass> {
  using Base::Base;

  void runOnOperation() override {
    KernelTable table(getOperation());
    SmallVector<PartialScoring> partials;
    getOperation().walk([&](PartialScoring op) { partials.push_back(op); });
    Decodings decodings;
    ListMasks masks(table);
    for (PartialScoring op : partials)
      if (failed(choose(masks, op, gpu, decodings)))
        return signalPassFailure();
    SmallVector<Operation *> ops;
    getOperation().walk([&](Operation *op) {
      if (isa_and_present<AttnDialect>(op->getDialect()) &&
          !isa<YieldOp, CapturedOp, EmbedOp, EmbedGradOp>(op))
        ops.push_back(op);
    });
    for (Operation *op : ops) {
      LogicalResult converted =
          TypeSwitch<Operation *, LogicalResult>(op)
              .Case<TagsOp, SpreadHeadsOp, TileBoundsOp, FinalizeOp,
                    PackPartialOp, FinalizePackedOp, AdvanceLengthsOp,
                    CheckPagesOp, CacheWriteOp, DeltaOp, FoldHeadsOp,
                    HeadSumsOp>([&](auto op) { return convert(table, op); })
              .Case([&](PartialAttentionOp op) {
                return convert(table, op, decodings.at(op), gpu);
              })
              .Case([&](TileClassesOp op) {
                return convertTileClasses(table, op);
              })
              .Case([&](RowTotalsOp op) {
                return convertRowTotals(table, op, gpu);
              })
              .Case([&](PartialGradOp op) {
                return convertPartialGrad(table, op, gpu);
              })
              .Default([&](Operation *op) -> LogicalResult {
                if (std::optional result = convertExpertOp(table, op))
                  return *result;
                if (std::optional result = convertFetchOp(table, op))
                  return *result;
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
