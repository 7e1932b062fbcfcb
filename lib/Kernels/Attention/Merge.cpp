// Partials over disjoint keys add up once they share a maximum. Bringing one
// to the greatest of them is the step that the online softmax takes for each
// block of keys.

#include "Kernels/Attention/Head.h"
#include "Kernels/Attention/Softmax.h"
#include "Kernels/Grid.h"

using namespace mlir;

namespace meshattn::kernels {

/// With no `op` it does not finalize, and packs the partial. A packed row is
/// `acc`, `max` and `sum`.
static void merge(MergeOp op, const Arguments &arguments, Point point) {
  Emitter &emit = arguments.emitter();
  Type f32 = emit.getF32Type();
  bool isPacked = op && op.getPacked();
  Expr batch = point[0], query = point[1], head = point[2];
  Expr queries = arguments["queries"], heads = arguments["heads"];
  Expr width = arguments["value_size"],
       rows = arguments["batch"] * heads * queries;
  Expr statistic = (batch * heads + head) * queries + query;
  Expr row = (batch * queries + query) * heads + head;
  auto packedRow = [&](Expr number) {
    return arguments.buffer("packed", f32) + number * (width + 2);
  };
  auto accOf = [&](Expr part) {
    Expr number = part * rows + row;
    return isPacked ? packedRow(number)
                    : arguments.buffer("acc", f32) + number * width;
  };
  auto read = [&](StringRef name, Expr part) {
    return isPacked ? accOf(part).load(width + (name == "sum" ? 1 : 0))
                    : arguments.buffer(name, f32).load(part * rows + statistic);
  };
  auto fold = [&](Expr initial,
                  function_ref<Expr(Expr part, Expr known)> step) {
    return emit.loop(
        0, arguments["parts"], 1, initial,
        [&](Expr part, Exprs known) { return Exprs{step(part, known[0])}; })[0];
  };

  Expr peak = fold(emit.f32(-kInfinity), [&](Expr part, Expr known) {
    return emit.make<tile::MaxOp>(read("max", part), known);
  });
  // The sum of an empty part is 0, or NaN if all of its scores were.
  Softmax total{peak, fold(emit.f32(0), [&](Expr part, Expr known) {
                  Expr weight = weightOf(read("max", part), peak);
                  return known + weight * read("sum", part);
                })};
  Expr lse;
  if (op)
    lse = total.finish(op.getSinks() ? perHead(arguments, "sinks", head)
                                     : Expr());
  point.below(emit.i64(1)).forEach([&](Expr) {
    if (op)
      return arguments.buffer("lse", f32).store(statistic, lse);
    packedRow(row).store(width, total.max);
    packedRow(row).store(width + 1, total.sum);
  });
  point.forRows([&](Expr items) {
    Expr acc = fold(splat(emit.f32(0), items), [&](Expr part, Expr known) {
      Expr own = read("max", part), weight = weightOf(own, peak);
      auto add = [&](Expr sum, Expr term) {
        return sum + select(own == -kInfinity, 0, weight * term);
      };
      return map(add, known, accOf(part).load(items));
    });
    if (!op)
      return packedRow(row).store(items, acc);
    Expr out = map([&](Expr one) { return one.to(op.getType()); },
                   total.normalize(acc, op.getType()));
    (arguments.buffer("out", op.getType()) + row * width).store(items, out);
  });
}

static std::unique_ptr<Kernel> mergeKernel(MergeOp op, std::string name,
                                           Names inputs, Names outputs,
                                           Names more = {}) {
  return gridKernel(
      {std::move(name),
       signature(inputs, outputs,
                 {"parts", "batch", "queries", "heads", "value_size"}, more),
       sizes({"batch", "queries", "heads", "value_size"}), 2 * sizeof(float)},
      std::bind_front(merge, op));
}

std::unique_ptr<Kernel> MergeOp::getKernel() {
  SmallVector<StringRef> inputs = {"acc", "max", "sum"}, more;
  if (getPacked())
    inputs = {"packed"};
  if (getSinks()) {
    inputs.push_back("sinks");
    more = {"head_offset", "total_heads"};
  }
  return mergeKernel(*this,
                     llvm::formatv("merge_{0}{1}{2}", getType(),
                                   getSinks() ? "_sinks" : "",
                                   getPacked() ? "_packed" : ""),
                     inputs, {"out", "lse"}, more);
}

std::unique_ptr<Kernel> PartialPackOp::getKernel() {
  return mergeKernel({}, "partial_pack", {"acc", "max", "sum"}, {"packed"});
}

} // namespace meshattn::kernels
