// A kernel takes a launch, and then the longer of its arithmetic and its memory
// traffic. Commands follow one another, except that a collective with an event
// goes on until its wait.

#include "Planner/Forecast.h"

#include "Kernels/Loops/Loops.h"
#include "Planner/Describe.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace meshattn {
namespace {

using exec::LaunchOp;
using kernels::Grouped;

/// What a launch asks of a device.
class Demand {
public:
  Demand(LaunchOp op, const SymbolTable &kernels, const Machine &machine)
      : op(op), machine(machine), kernel(kernels.lookup(op.getCallee())) {}

  bool isProduct() const { return isa<kernels::MatmulOp>(kernel); }
  bool isScoring() const { return isa<kernels::AttentionDeclaration>(kernel); }

  /// Of attention, if every pair of its tokens were visible.
  double scoringSeconds() {
    auto attention = cast<kernels::AttentionDeclaration>(kernel);
    auto keys = static_cast<double>(attention.getHeadSize());
    auto values = static_cast<double>(attention.getValueSize());
    return arithmetic(
        size("batch") * size("heads") * size("queries") * size("keys") *
            (buffer("dout") ? 3 * keys + 2 * values : keys + values),
        {"q"});
  }

  double productSeconds() {
    double m = size("m"), n = size("n"), k = size("k"), batch = 1;
    auto product = cast<kernels::MatmulOp>(kernel);
    for (uint64_t dim : llvm::seq(product.getBatchDims().value_or(0)))
      batch *= size("batch" + std::to_string(dim));
    // Only the rows in groups are multiplied, and only their matrices read.
    double read = 1, written = 1;
    if (Grouped grouped = product.getGrouped(); grouped != Grouped::No) {
      double &rows = grouped == Grouped::M ? m : k;
      if (auto expected = op->getAttrOfType<IntegerAttr>("exec.expected_rows"))
        rows = static_cast<double>(expected.getInt());
      if (grouped == Grouped::M)
        read = std::min(rows, size("groups"));
      else
        written = size("groups");
    }
    double bytes = bytesOf(buffer("a"), batch * m * k) +
                   bytesOf(buffer("b"), batch * k * n * read) +
                   bytesOf(buffer("out"), batch * m * n * written);
    return std::max(arithmetic(batch * m * n * k, {"a", "b"}),
                    bytes / machine.memoryBandwidth);
  }

  /// Of one pass over as much of each buffer as the kernel can reach.
  double memorySeconds() {
    double reach = elementsReached(), bytes = 0;
    for (Value operand : op->getOperands())
      if (isa<ShapedType>(operand.getType()))
        bytes += bytesOf(operand, reach);
    return bytes / machine.memoryBandwidth;
  }

private:
  double size(StringRef name) const {
    return static_cast<double>(exec::LaunchSizes(op)(name).typical());
  }

  /// Null if it has none of that name.
  Value buffer(StringRef name) {
    for (auto [names, values] : {std::pair(op.getInputNames(), op.getInputs()),
                                 {op.getOutputNames(), op.getOutputs()}})
      for (auto [own, value] : llvm::zip_equal(names, values))
        if (cast<StringAttr>(own) == name)
          return value;
    return {};
  }

  static double elementsOf(Value buffer) {
    return static_cast<double>(productOf(shapeOf(buffer)).typical());
  }

  static double bytesOf(Value buffer, double most) {
    return std::min(elementsOf(buffer), most) *
           static_cast<double>(exec::elementBytes(buffer.getType()));
  }

  double arithmetic(double products, ArrayRef<StringRef> factors) {
    bool isSingle = llvm::any_of(factors, [&](StringRef name) {
      return getElementTypeOrSelf(buffer(name)).isF32();
    });
    return 2 * products / (isSingle ? machine.singleRate : machine.halfRate);
  }

  /// Some kernels touch a few rows of a large table or cache, or a slice.
  double elementsReached() {
    for (auto [sparse, rows] : {std::pair("lookup", "target"),
                                {"add_rows", "source"},
                                {"append", "new_k"}})
      if (kernel->getName().stripDialect() == sparse)
        return elementsOf(buffer(rows));
    if (!isa<kernels::MapOp, kernels::ColumnReduceOp, kernels::RowReduceOp,
             kernels::RowsOp>(kernel))
      return std::numeric_limits<double>::infinity();
    double turns = 1;
    for (unsigned loop = 0; op.getConstants().contains(kernels::sizeName(loop));
         ++loop)
      turns *= size(kernels::sizeName(loop));
    return turns;
  }

  LaunchOp op;
  const Machine &machine;
  Operation *kernel;
};

class Forecaster {
public:
  Forecaster(func::FuncOp planned, const Machine &machine,
             ArrayRef<AttentionPlan> attention)
      : kernels(planned->getParentOp()), mesh(spmd::Mesh::of(planned)),
        machine(machine) {
    double dense = 0, visible = 0;
    planned.walk([&](LaunchOp op) {
      if (Demand demand(op, kernels, machine); demand.isScoring())
        dense += static_cast<double>(timesRun(op)) * demand.scoringSeconds();
    });
    for (const AttentionPlan &op : attention)
      visible += static_cast<double>(op.count) * op.kernelSeconds;
    if (!attention.empty() && dense > 0)
      visibleShare = visible / dense;
  }

  Forecast of(Block &block) {
    Forecast time;
    // When each collective with an event ends. They share one stream.
    DenseMap<uint32_t, double> ends;
    double lastEnd = 0;
    for (Operation &op : block) {
      if (auto launch = dyn_cast<LaunchOp>(op)) {
        add(time, Demand(launch, kernels, machine));
      } else if (auto copy = dyn_cast<exec::CopyOp>(op)) {
        int64_t bytes =
            2 * exec::bufferBytes(copy.getSource().getType()).typical();
        time.other += machine.launchSeconds +
                      static_cast<double>(bytes) / machine.memoryBandwidth;
      } else if (auto collective = dyn_cast<exec::CollectiveOp>(op)) {
        double seconds = transferSeconds(collective, mesh, machine);
        if (std::optional<uint32_t> event = collective.getEvent())
          lastEnd = ends[*event] = std::max(lastEnd, time.total()) + seconds;
        else
          time.collectives += seconds;
      } else if (auto wait = dyn_cast<exec::WaitOp>(op)) {
        time.collectives += std::max(0.0, ends[wait.getEvent()] - time.total());
      } else if (op.getNumRegions() > 0) {
        addInner(time, op);
      }
    }
    return time;
  }

private:
  void add(Forecast &time, Demand demand) const {
    if (demand.isProduct())
      time.products += machine.launchSeconds + demand.productSeconds();
    else if (demand.isScoring())
      time.attention += machine.launchSeconds +
                        std::max(visibleShare * demand.scoringSeconds(),
                                 demand.memorySeconds());
    else
      time.other += machine.launchSeconds + demand.memorySeconds();
  }

  /// The turns of a loop, or the slower arm of a condition that sizes do not
  /// decide.
  void addInner(Forecast &time, Operation &op) {
    Forecast slowest;
    for (Region &region : op.getRegions())
      for (Block &block : region)
        if (Forecast inner = of(block);
            !isSkipped(region) && inner.total() > slowest.total())
          slowest = inner;
    auto turns = static_cast<double>(turnsOf(&op));
    time.products += turns * slowest.products;
    time.attention += turns * slowest.attention;
    time.other += turns * slowest.other;
    time.collectives += turns * slowest.collectives;
  }

  SymbolTable kernels;
  spmd::Mesh mesh;
  const Machine &machine;
  double visibleShare = 1;
};

} // namespace

double transferSeconds(exec::CollectiveOp op, const spmd::Mesh &mesh,
                       const Machine &machine) {
  spmd::Axes axes = mesh.resolve(op.getGroup());
  Link link = machine.link(axes);
  unsigned hops = op.getKind() == exec::CollectiveKind::Permute
                      ? 1
                      : llvm::Log2_64_Ceil(axes.size());
  return static_cast<double>(op.getBytesSent()) / link.bandwidth +
         link.latency * hops;
}

Forecast forecast(func::FuncOp planned, const Machine &machine,
                  ArrayRef<AttentionPlan> attention) {
  return Forecaster(planned, machine, attention).of(planned.front());
}

} // namespace meshattn
