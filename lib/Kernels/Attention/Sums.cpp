// `delta` gives each query the term that the softmax's derivative takes from
// all of its scores, and `head_sums` finishes the gradients that have one
// element for each head. Both add in a fixed order.

#include "Kernels/Grid.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace meshattn::kernels {

/// Beside the products' work this kernel's time counts, so `sum` reads f16 and
/// bf16 in chunks if a row is whole ones.
static Expr inChunks(Type type, Expr size, function_ref<Expr(int64_t)> sum) {
  constexpr int64_t kChunk = 8;
  if (type.isF32())
    return sum(1);
  return branch((size & (kChunk - 1)) == 0, [&] { return sum(kChunk); },
                [&] { return sum(1); });
}

/// An item is a row, whose size is not known until the launch.
static void writeDelta(DeltaOp op, const Arguments &arguments, Point point) {
  Expr batch = point[0], query = point[1], zero = arguments.emitter().f32(0);
  Expr queries = arguments["queries"], heads = arguments["heads"];
  point.forEach([&](Expr head) {
    auto row = [&](const std::string &name, Type type, Expr size) {
      Pointer start = arguments.buffer(name, type);
      if (!op.getStrided())
        return start + ((batch * queries + query) * heads + head) * size;
      return start + (batch * arguments[name + "_batch_stride"] +
                      query * arguments[name + "_token_stride"] +
                      head * arguments[name + "_head_stride"]);
    };
    Expr size = arguments["value_size"];
    Pointer out = row("out", op.getType(), size),
            dout = row("dout", op.getType(), size);
    Expr delta =
        inChunks(op.getType(), size, std::bind_front(dotRows, out, dout, size));
    if (std::optional<Type> type = op.getQType()) {
      // Zero times a number that is not finite is NaN.
      auto spoil = [](Expr q, Expr sum) {
        return fma(q.to(sum.type()), 0, sum);
      };
      size = arguments["head_size"];
      delta = delta + inChunks(*type, size,
                               std::bind_front(reduceRow, tile::Combiner::Sum,
                                               row("q", *type, size), size,
                                               zero, spoil));
    }
    Expr at = (batch * heads + head) * queries + query;
    if (op.getDlse())
      delta = delta - arguments.buffer("dlse", zero.type()).load(at);
    arguments.buffer("delta", zero.type()).store(at, delta);
  });
}

Kernel DeltaOp::getKernel() {
  constexpr int64_t kTypicalRowBytes = 512;
  bool hasQ = getQType().has_value();
  Signature parameters(
      {"out", "dout", onlyIf(getDlse(), "dlse"), onlyIf(hasQ, "q")}, {"delta"},
      {"batch", "queries", "heads", "value_size", onlyIf(hasQ, "head_size")});
  for (StringRef name : {"out", "dout", "q"})
    if (getStrided() && (hasQ || name != "q"))
      parameters.addStrides(name);
  std::string name = joinWords("delta", getType(), onlyIf(getDlse(), "dlse"),
                               onlyIf(getStrided(), "strided"),
                               hasQ ? joinWords("q", *getQType()) : "");
  // As long items, rows of f32 are summed in shorter chains.
  return gridKernel(*this, name, parameters,
                    sizes({"batch", "queries", "heads"}),
                    std::bind_front(writeDelta, *this), kTypicalRowBytes,
                    getType().isF32() ? Item::Long : Item::Short);
}

/// A sink is a key whose value is 0, so only `delta` is left of the gradient of
/// its score.
static Expr throughSink(Expr delta, Expr sink, Expr lse, Expr segment) {
  Expr weight = delta.emitter().make<math::ExpOp>((sink - lse).value());
  return select((segment >= 0) & (lse != -kInfinity), -weight * delta, 0);
}

/// An item is a global head, and is work enough for a task.
static void sumHeads(bool hasSinks, const Arguments &arguments, Point point) {
  Emitter &emit = arguments.emitter();
  Type f32 = emit.getF32Type();
  Expr heads = arguments["heads"], tokens = arguments["tokens"];
  point.forEach([&](Expr global) {
    Expr head = global - arguments["head_offset"];
    auto addRow = [&](Expr row, Expr earlier) {
      return accumulate(tokens, earlier, [&](Expr token, Expr sums) {
        auto read = [&](StringRef name, Type type, Expr plane) {
          return (arguments.buffer(name, type) + plane * tokens).load(token);
        };
        Expr terms = read("values", f32, row * heads + head);
        if (!hasSinks)
          return addWidened(terms, sums);
        Expr sink = arguments.buffer("sinks", f32).load(global);
        Expr lse = read("lse", f32, row * heads + head);
        Expr segments = read("tags", emit.getI32Type(),
                             min(row, arguments["tag_rows"] - 1) * 3 + 2);
        return addWidened(map(throughSink, terms, sink, lse, segments), sums);
      });
    };
    Expr isHeld = (head >= 0) & (head < min(heads, arguments["real_heads"]));
    Expr rows =
        select(isHeld, min(arguments["batch"], arguments["real_batch"]), 0);
    Expr zeros = splatRow(emit.constant(emit.getF64Type(), 0));
    Expr total = reduce(tile::Combiner::Sum, foldOver(0, rows, zeros, addRow));
    arguments.buffer("sums", f32).store(global, total.to(f32));
  });
}

Kernel HeadSumsOp::getKernel() {
  bool sinks = getSinks();
  return gridKernel(*this, sinks ? "head_sums_sinks" : "head_sums",
                    {{"values", onlyIf(sinks, "sinks"), onlyIf(sinks, "lse"),
                      onlyIf(sinks, "tags")},
                     {"sums"},
                     {"batch", "heads", "tokens", "head_offset", "total_heads",
                      "real_batch", "real_heads", onlyIf(sinks, "tag_rows")}},
                    sizes({"total_heads"}), std::bind_front(sumHeads, sinks),
                    GridAttr::kTaskBytes, Item::Long);
}

} // namespace meshattn::kernels
