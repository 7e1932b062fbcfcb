#include "Conversion/PartialGrad.h"

#include "Conversion/Choice.h"
#include "Conversion/Gradient.h"
#include "Conversion/ListBatches.h"
#include "meshattn/Kernels/Kernel.h"
#include "meshattn/Loops/Nest.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace meshattn {
namespace {

using namespace attn;

using loops::buildZeros;

/// The first results: dK, dV and dQ.
constexpr unsigned kRowGradients = PartialGradOp::kKeyGradients + 1;

/// Where a kernel writes dK or dV. With no queries it has no block to do so.
Value createKeyGradient(PartialGradOp op, Type type) {
  ImplicitLocOpBuilder builder(op.getLoc(), op);
  Sizes n = Sizes::of(op);
  if (Size(1).isAtMost(n.queries) || n.keys.isAtMost(n.queries * kMaxTokens))
    return createDestination(builder, op.getLoc(), type);
  Value queries = buildSize(builder, op.getLoc(), n.queries);
  Value hasNone =
      arith::CmpIOp::create(builder, arith::CmpIPredicate::eq, queries,
                            buildSize(builder, op.getLoc(), 0));
  auto arm = [&](auto build) {
    return [=](OpBuilder &inner, Location location) {
      scf::YieldOp::create(inner, location, build(inner, location, type));
    };
  };
  return scf::IfOp::create(builder, hasNone, arm(buildZeros), arm(buildEmpty))
      .getResult(0);
}

/// The op that rounds `sum` to `type`, if nothing else uses it.
arith::TruncFOp onlyRounding(Value sum, Type type) {
  auto rounding =
      sum.hasOneUse() ? dyn_cast<arith::TruncFOp>(*sum.user_begin()) : nullptr;
  return rounding && !rounding.getRoundingmode() &&
                 getElementTypeOrSelf(rounding.getType()) == type
             ? rounding
             : nullptr;
}

/// The type that a GPU's kernel can write dK and dV in, or null if several
/// blocks or launches must add to them.
Type writtenType(PartialGradOp op) {
  Sizes n = Sizes::of(op);

  if (!n.isFused() || op.getKeyIndices() || op.getDeterministic() ||
      n.queries == 0 ||
      (n.heads > n.kvHeads &&
       !kernels::keysFillGpu(n.batch.typical(), n.keys.typical(), n.kvHeads)))
    return {};
  Type type = getElementTypeOrSelf(op.getQ());
  return onlyRounding(op->getResult(0), type) &&
                 onlyRounding(op->getResult(1), type)
             ? type
             : Float32Type::get(op.getContext());
}

/// Whether a CPU's kernel can write dQ, dK and dV whole, in the operands' type.
/// It leaves out padded rows and heads, so there must be none.
bool canFinalize(PartialGradOp op) {
  Sizes n = Sizes::of(op);
  Type type = getElementTypeOrSelf(op.getQ());
  auto covers = [](Value real, Size all) {
    std::optional<Size> size = matchSize(real);
    return size && all.isAtMost(*size);
  };
  auto isFinal = [&](Value sum) {
    return type.isF32() || sum.use_empty() || onlyRounding(sum, type);
  };
  // Steps share one kernel.
  return !op.getKeyIndices() && !isStep(op) &&
         covers(op.getRealBatch(), n.batch) &&
         covers(op.getRealHeads(), n.heads) &&
         llvm::all_of(op.getResults().take_front(kRowGradients), isFinal);
}

/// A gradient that was given no totals estimates them from its own keys.
template <typename Op>
Launch describeTotals(KernelTable &table, Op op, const MaybeLists &lists,
                      ValueRange after = {}) {
  Launch launch = describeBackward(table, op, lists, "row_totals");
  launch.scalar("resumes", after.empty() ? 0 : 1)
      .scalar("estimates", std::is_same_v<Op, PartialGradOp> ? 1 : 0);
  if (!after.empty())
    return launch.output("totals", after[0]).output("marks", after[1]);
  SmallVector<Type> types = RowTotalsOp::typesFor(op.getLse());
  OpBuilder builder(op);
  Value unmarked = buildZeros(builder, op.getLoc(), types[1]);
  return launch.output("totals", types[0]).output("marks", unmarked);
}

/// Kernels add to gradients in place, so each launch takes the latest value of
/// those that it names, and leaves the next.
class BackwardStep {
public:
  BackwardStep(KernelTable &table, PartialGradOp op, bool gpu,
               const MaybeLists &lists)
      : table(table), op(op), n(Sizes::of(op)), lists(lists), gpu(gpu),
        byPairs(lists ? !listsSuitTiles(op) : gpu && !n.isFused()),
        writes(gpu ? writtenType(op) : Type()),
        finalizes(!gpu && canFinalize(op)), results(op.getResults()) {
    if (op.getBiasGrad())
      names.push_back("dbias");
    OpBuilder builder(op);
    for (int64_t number : captures)
      names.push_back(nameOfGradient(number));
    if (op.getAlibiGrad())
      names.push_back("dslopes");
    for (auto [number, name, type] :
         llvm::enumerate(names, op.getResultTypes())) {
      constexpr unsigned kFirstSum = PartialGradOp::kKeyGradients;
      Value &result = results[number];
      if (number < kRowGradients && finalizes) {
        Type element = getElementTypeOrSelf(op.getQ());
        if (arith::TruncFOp rounding = onlyRounding(result, element))
          result = rounding;
        values[name] = createDestination(builder, op.getLoc(),
                                         cast<ShapedType>(type).clone(element));
      } else if (number < kFirstSum && writes) {
        if (!writes.isF32())
          result = onlyRounding(result, writes);
        values[name] = createKeyGradient(op, result.getType());
      } else if (number >= kFirstSum && !op.getAfter().empty()) {
        values[name] = op.getAfter()[number - kFirstSum];
      } else {
        values[name] = buildZeros(builder, op.getLoc(), type);
      }
    }
  }

  LogicalResult convert() {
    if (failed(findTotals()) || failed(runAll()))
      return failure();
    if (op.getBiasGrad() && !fusesBiasGrad() &&
        failed(run("bias_grad", {"totals"}, {"dbias"})))
      return failure();
    for (int64_t number : captures)
      if (op.getDeterministic() &&
          failed(run("capture_grad", {"totals"}, {nameOfGradient(number)})))
        return failure();
    for (auto [name, result] : llvm::zip_equal(names, results)) {
      result.replaceAllUsesWith(values[name]);
      if (result.getDefiningOp() != op)
        result.getDefiningOp()->erase();
    }
    return success();
  }

private:
  StringRef nameOfGradient(int64_t capture) {
    return StringAttr::get(op.getContext(), "dcapture" + Twine(capture));
  }

  LogicalResult findTotals() {
    values["totals"] = op.getTotals();
    values["marks"] = op.getMarks();
    if (op.getTotals())
      return success();
    FailureOr<ValueRange> own = describeTotals(table, op, lists).build();
    if (failed(own))
      return failure();
    values["totals"] = own->front();
    values["marks"] = own->back();
    return success();
  }

  void addTotals(Launch &launch) {
    int64_t rows = sizeOf(values["totals"], kBatchDim).factor();
    launch.scalar("parts", rows / std::max<int64_t>(n.batch.factor(), 1));
    if (TypedValue<RankedTensorType> sinks = op.getSinks())
      launch.enable("sinks")
          .input("sinks", sinks)
          .scalar("total_heads", sizeOf(sinks, 0));
  }

  /// The fused kernel adds to a broadcast bias's gradient in no fixed order.
  bool fusesBiasGrad() {
    if (!op.getBiasGrad())
      return false;
    Shape shape = shapeOf(op.getBias());
    auto repeats = [&](unsigned dim, Size full) {
      return shape[dim] == 1 && !full.isAtMost(1);
    };
    bool isBroadcast = repeats(0, n.batch) || repeats(1, n.heads) ||
                       repeats(2, n.queries) || repeats(3, n.keys);
    return !isBroadcast || !op.getDeterministic();
  }

  /// Each stripe of the keys reads every list, which should cost less than the
  /// pairs do.
  int64_t stripes() const {
    auto work = static_cast<uint64_t>((byPairs ? n.group() : 1) *
                                      (n.headSize + n.valueSize));
    uint64_t count = gpu ? std::clamp<uint64_t>(work, 256, 4096)
                         : std::clamp<uint64_t>(work / 64, 8, 128);
    return static_cast<int64_t>(std::bit_floor(count));
  }

  LogicalResult runListsOnTiles() {
    std::array sums = {&values["dq"], &values["dk"], &values["dv"]};
    FailureOr<ValueRange> added = addListBatches(
        table, op, *lists, gpu, stripes(), {*sums[0], *sums[1], *sums[2]});
    for (auto [sum, value] : llvm::zip(sums, added.value_or(ValueRange())))
      *sum = value;
    return added;
  }

  LogicalResult runAll() {
    SmallVector<StringRef> outputs = names;
    if (!fusesBiasGrad())
      llvm::erase(outputs, "dbias");
    if (op.getDeterministic())
      for (int64_t number : captures)
        llvm::erase(outputs, nameOfGradient(number));
    if (lists) {
      auto runSide = [&](kernels::Side side) {
        return run("listed_grads", {"totals", "marks"}, outputs, side);
      };
      return failure((!byPairs && failed(runListsOnTiles())) ||
                     failed(runSide(kernels::Side::Queries)) ||
                     failed(runSide(kernels::Side::Keys)));
    }
    return failure(
        (!byPairs && failed(run("backward", {}, outputs))) ||
        failed(run("large_row_grads", {"totals", "marks"}, outputs)));
  }

  LogicalResult run(StringRef kind, ArrayRef<StringRef> inputs,
                    ArrayRef<StringRef> outputs,
                    std::optional<kernels::Side> side = {}) {
    Launch launch = describeBackward(table, op, lists, kind);
    if (side)
      launch.specialize("side", kernels::SideAttr::get(op.getContext(), *side));
    if (side == kernels::Side::Keys)
      launch.scalar("stripes", stripes());
    if (op.getDeterministic())
      launch.enable("deterministic");
    if (writes && llvm::is_contained(outputs, "dk"))
      launch.specialize("writes", TypeAttr::get(writes));
    launch.enable("finalizes", finalizes && llvm::is_contained(outputs, "dk"));
    if (byPairs && llvm::is_contained(inputs, "marks"))
      launch.enable("every_row");
    if (llvm::is_contained(inputs, "totals"))
      addTotals(launch);
    if (llvm::is_contained(outputs, "dbias"))
      launch.enable("bias_grad");
    if (llvm::is_contained(outputs, "dslopes"))
      launch.enable("alibi_grad");
    SmallVector<int64_t> added;
    for (int64_t number : captures) {
      if (StringRef name = nameOfGradient(number);
          llvm::is_contained(outputs, name)) {
        added.push_back(number);
        launch.scalar(name + "_parts", sizeOf(values[name], 0));
      }
    }
    if (!added.empty())
      launch.specialize("capture_grads",
                        DenseI64ArrayAttr::get(op.getContext(), added));
    for (StringRef name : inputs)
      launch.input(name, values[name]);
    for (StringRef name : outputs)
      launch.output(name, values[name]);
    if (kind == "backward" && finalizes &&
        !getElementTypeOrSelf(op.getQ()).isF32())
      for (auto [name, type] :
           llvm::zip(std::array{"dk_sums", "dv_sums", "dq_sums"},
                     op.getResultTypes()))
        launch.output(name, type);
    FailureOr<ValueRange> results = launch.build();
    if (failed(results))
      return failure();
    for (auto [name, result] : llvm::zip(outputs, *results))
      values[name] = result;
    return success();
  }

  KernelTable &table;
  PartialGradOp op;
  Sizes n;
  MaybeLists lists;
  bool gpu;
  /// Whether no row takes the tiles, as for heads too wide for a GPU's.
  bool byPairs;
  Type writes;
  bool finalizes;
  /// Those that get a gradient.
  ArrayRef<int64_t> captures =
      op.getCaptureGrads().value_or(ArrayRef<int64_t>());
  /// What the launches' results replace, and its names.
  SmallVector<Value> results;
  SmallVector<StringRef> names = {"dk", "dv", "dq"};
  llvm::StringMap<Value> values;
};

LogicalResult
withLists(KernelTable &table, PartialScoring op, bool gpu,
          function_ref<LogicalResult(const MaybeLists &)> convert) {
  if (!op.getKeyIndices())
    return convert(std::nullopt);
  FailureOr<Lists> lists = Lists::of(table, op, gpu);
  return failed(lists) ? failure() : convert(lists);
}

} // namespace

LogicalResult convertRowTotals(KernelTable &table, RowTotalsOp op, bool gpu) {
  return withLists(table, op, gpu, [&](const MaybeLists &lists) {
    return describeTotals(table, op, lists, op.getAfter()).replace(op);
  });
}

LogicalResult convertPartialGrad(KernelTable &table, PartialGradOp op,
                                 bool gpu) {
  return withLists(table, op, gpu, [&](const MaybeLists &lists) {
    return BackwardStep(table, op, gpu, lists).convert();
  });
}

} // namespace meshattn
