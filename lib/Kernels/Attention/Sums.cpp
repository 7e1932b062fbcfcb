// `delta` gives each query the term that the softmax's derivative takes from
// all of its scores, and `head_sums` finishes the gradients that have one
// element for each head. Both add in a fixed order.

#include "Kernels/Grid.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace meshattn::kernels {

/// An item is a row, whose size is not known until the launch. Beside the
/// products' work this kernel's time counts, so f16 and bf16 are read in
/// chunks.
static void writeDelta(DeltaOp op, const Arguments &arguments, Point point) {
  constexpr int64_t kChunk = 8;
  Emitter &emit = arguments.emitter();
  Type f32 = emit.getF32Type();
  Expr batch = point[0], query = point[1], width = arguments["value_size"];
  Expr queries = arguments["queries"], heads = arguments["heads"];
  point.forEach([&](Expr head) {
    auto row = [&](const std::string &name) {
      Pointer start = arguments.buffer(name, op.getType());
      if (!op.getStrided())
        return start + ((batch * queries + query) * heads + head) * width;
      return start + (batch * arguments[name + "_batch_stride"] +
                      query * arguments[name + "_token_stride"] +
                      head * arguments[name + "_head_stride"]);
    };
    Pointer out = row("out"), dout = row("dout");
    auto byElements = [&] { return Exprs{dotRows(out, dout, width)}; };
    auto byChunks = [&] { return Exprs{dotRows(out, dout, width, kChunk)}; };
    Expr delta =
        (op.getType().isF32() ? byElements()
                              : emit.choose((width & (kChunk - 1)) == 0,
                                            byChunks, byElements))[0];
    Expr at = (batch * heads + head) * queries + query;
    if (op.getDlse())
      delta = delta - arguments.buffer("dlse", f32).load(at);
    arguments.buffer("delta", f32).store(at, delta);
  });
}

std::unique_ptr<Kernel> DeltaOp::getKernel() {
  constexpr int64_t kTypicalRowBytes = 512;
  SmallVector<StringRef> inputs = {"out", "dout"}, strides;
  if (getDlse())
    inputs.push_back("dlse");
  if (getStrided())
    strides = {"out_batch_stride",  "out_token_stride",  "out_head_stride",
               "dout_batch_stride", "dout_token_stride", "dout_head_stride"};
  // As long items, rows of f32 are summed in shorter chains.
  return gridKernel(
      {llvm::formatv("delta_{0}{1}{2}", getType(), getDlse() ? "_dlse" : "",
                     getStrided() ? "_strided" : ""),
       signature(inputs, {"delta"}, {"batch", "queries", "heads", "value_size"},
                 strides),
       sizes({"batch", "queries", "heads"}), kTypicalRowBytes,
       getType().isF32() ? Item::Long : Item::Short},
      std::bind_front(writeDelta, *this));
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
    auto addRow = [&](Expr row, Exprs earlier) {
      auto own = [&](StringRef name) {
        return arguments.buffer(name, f32) + (row * heads + head) * tokens;
      };
      return Exprs{accumulate(tokens, earlier[0], [&](Expr at, Expr sums) {
        Expr terms = own("values").load(at);
        if (hasSinks) {
          Expr plane = min(row, arguments["tag_rows"] - 1) * 3 + 2;
          Pointer segments =
              arguments.buffer("tags", emit.getI32Type()) + plane * tokens;
          Expr sink = arguments.buffer("sinks", f32).load(global),
               lse = own("lse").load(at);
          terms = map(throughSink, terms, sink, lse, segments.load(at));
        }
        return map(
            [](Expr sum, Expr term) { return sum + term.to(sum.type()); }, sums,
            terms);
      })};
    };
    Expr isHeld = (head >= 0) & (head < min(heads, arguments["real_heads"]));
    Expr rows =
        select(isHeld, min(arguments["batch"], arguments["real_batch"]), 0);
    Expr zeros = splatRow(emit.constant(emit.getF64Type(), 0));
    Expr total = reduce(tile::Combiner::Sum,
                        emit.loop(0, rows, 1, zeros, addRow)[0], {});
    arguments.buffer("sums", f32).store(global, total.to(f32));
  });
}

std::unique_ptr<Kernel> HeadSumsOp::getKernel() {
  static constexpr StringRef kSizes[] = {
      "batch",       "heads",      "tokens",    "head_offset",
      "total_heads", "real_batch", "real_heads"};
  return gridKernel({getSinks() ? "head_sums_sinks" : "head_sums",
                     getSinks() ? signature({"values", "sinks", "lse", "tags"},
                                            {"sums"}, kSizes, {"tag_rows"})
                                : signature({"values"}, {"sums"}, kSizes),
                     sizes({"total_heads"}), GridAttr::kTaskBytes, Item::Long},
                    std::bind_front(sumHeads, getSinks()));
}

} // namespace meshattn::kernels
