// `delta` gives each query the term that the softmax's derivative takes from
// all of its scores, and `head_sums` finishes the gradients that have one
// element for each head. Both add in a fixed order.

#include "Dialect/Tile/Transforms/Elementary.h"
#include "Kernels/Attention/Softmax.h"
#include "Kernels/Parallel.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

/// An item is a row, whose size is not known until the launch. Beside the
/// tensor cores' work this kernel's time counts, so f16 and bf16 are read in
/// chunks. A whole warp sums f32, in shorter chains.
class Delta final : public ParallelKernel {
public:
  Delta(Type type, bool hasDlse, bool isStrided)
      : ParallelKernel(kTypicalRowBytes,
                       type.isF32() ? Owner::Warp : Owner::Quad),
        type(type), hasDlse(hasDlse), isStrided(isStrided) {}
  std::string name() const override {
    return llvm::formatv("delta_{0}{1}{2}", type, hasDlse ? "_dlse" : "",
                         isStrided ? "_strided" : "");
  }
  std::vector<Parameter> parameters() const override {
    SmallVector<StringRef> inputs = {"out", "dout"};
    if (hasDlse)
      inputs.push_back("dlse");
    static constexpr StringRef kStrides[] = {
        "out_batch_stride",  "out_token_stride",  "out_head_stride",
        "dout_batch_stride", "dout_token_stride", "dout_head_stride"};
    return signature(inputs, {"delta"},
                     {"batch", "queries", "heads", "value_size"},
                     isStrided ? ArrayRef(kStrides) : ArrayRef<StringRef>());
  }

private:
  static constexpr int64_t kTypicalRowBytes = 512;

  Exprs extents(const Arguments &arguments) const override {
    return {arguments["batch"], arguments["queries"], arguments["heads"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("batch") * integer("queries") * integer("heads");
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Type f32 = emit.getF32Type();
    Expr batch = coordinates[0], query = coordinates[1];
    Expr queries = arguments["queries"], heads = arguments["heads"];
    Expr width = arguments["value_size"];
    span.forEach([&](Expr head) {
      auto row = [&](const std::string &name) {
        Pointer start = arguments.buffer(name, type);
        if (!isStrided)
          return start + ((batch * queries + query) * heads + head) * width;
        return start + (batch * arguments[name + "_batch_stride"] +
                        query * arguments[name + "_token_stride"] +
                        head * arguments[name + "_head_stride"]);
      };
      Pointer out = row("out"), dout = row("dout");
      Expr delta = type.isF32() ? span.dot(out, dout, width)
                                : span.alignedDot(out, dout, width);
      span.once([&] {
        Expr at = (batch * heads + head) * queries + query;
        arguments.buffer("delta", f32)
            .store(at, hasDlse ? delta - arguments.buffer("dlse", f32).load(at)
                               : delta);
      });
    });
  }

  Type type;
  bool hasDlse, isStrided;
};

/// An item is a global head, and is work enough for a task.
class HeadSums final : public ParallelKernel {
public:
  explicit HeadSums(bool hasSinks)
      : ParallelKernel(kTaskBytes, Owner::Warp), hasSinks(hasSinks) {}
  std::string name() const override {
    return hasSinks ? "head_sums_sinks" : "head_sums";
  }
  std::vector<Parameter> parameters() const override {
    static constexpr StringRef kSizes[] = {
        "batch",       "heads",      "tokens",    "head_offset",
        "total_heads", "real_batch", "real_heads"};
    if (hasSinks)
      return signature({"values", "sinks", "lse", "tags"}, {"sums"}, kSizes,
                       {"tag_rows"});
    return signature({"values"}, {"sums"}, kSizes);
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["total_heads"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("total_heads");
  }

  void emitRun(Emitter &emit, const Arguments &arguments, ArrayRef<Expr>,
               const Span &span) const override {
    Type f32 = emit.getF32Type(), f64 = emit.getF64Type();
    Expr heads = arguments["heads"], tokens = arguments["tokens"];
    span.forEach([&](Expr global) {
      Expr head = global - arguments["head_offset"];
      Expr isHeld = (head >= 0) & (head < min(heads, arguments["real_heads"]));
      Expr rows =
          select(isHeld, min(arguments["batch"], arguments["real_batch"]), 0);
      auto addRow = [&](Expr row, Exprs earlier) {
        auto addTokens = [&](Expr token, Expr sum) {
          Expr at = (row * heads + head) * tokens + token;
          Expr term = arguments.buffer("values", f32).load(at, sum.lanes());
          if (hasSinks)
            term = throughSink(arguments, term, global, row, token, at);
          return sum + term.to(f64);
        };
        return Exprs{earlier[0] + span.sum(tokens, f64, addTokens)};
      };
      Expr total = emit.loop(0, rows, 1, emit.constant(f64, 0), addRow)[0];
      span.once(
          [&] { arguments.buffer("sums", f32).store(global, total.to(f32)); });
    });
  }

  /// A sink is a key whose value is 0, so only `delta` is left of the gradient
  /// of its score.
  static Expr throughSink(const Arguments &arguments, Expr delta, Expr head,
                          Expr row, Expr token, Expr at) {
    Emitter &emit = delta.emitter();
    Type f32 = emit.getF32Type();
    Expr plane = min(row, arguments["tag_rows"] - 1) * 3 + 2;
    Expr segment =
        arguments.buffer("tags", emit.getI32Type())
            .load(plane * arguments["tokens"] + token, delta.lanes());
    Expr lse = arguments.buffer("lse", f32).load(at, delta.lanes());
    Expr weight =
        elementary::exp(arguments.buffer("sinks", f32).load(head) - lse);
    return select((segment >= 0) & (lse != kMinusInfinity), -weight * delta, 0);
  }

  bool hasSinks;
};

} // namespace

std::unique_ptr<Kernel> DeltaOp::getKernel() {
  return std::make_unique<Delta>(getType(), getDlse(), getStrided());
}

std::unique_ptr<Kernel> HeadSumsOp::getKernel() {
  return std::make_unique<HeadSums>(getSinks());
}

} // namespace meshattn::kernels
