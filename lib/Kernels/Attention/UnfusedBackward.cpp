// `score_grads` writes the weights and the gradients of the scores to memory,
// and `query_grads` and `key_grads` multiply them out, at any head size.
// `bias_grad` gives each element of the bias one owner, which adds up the pairs
// that share it in a fixed order.

#include "Kernels/Attention/PairGrads.h"
#include "Kernels/Attention/ScoreMatrix.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

using enum Parameter::Kind;

/// An item is an element of the bias: one index of each of these dimensions,
/// or all of them where its stride is 0.
class BiasGrad final : public BackwardPass {
public:
  explicit BiasGrad(const PairConfig &config)
      : BackwardPass("bias_grad", config, /*taskItems=*/64) {}
  std::vector<Parameter> parameters() const override {
    return withTotals({{"dbias", Output}});
  }

private:
  struct Dimension {
    StringLiteral size, stride;
  };
  static constexpr Dimension kDimensions[] = {{"batch", "bias_batch_stride"},
                                              {"heads", "bias_head_stride"},
                                              {"queries", "bias_query_stride"},
                                              {"keys", "bias_key_stride"}};

  Exprs extents(const Arguments &arguments) const override {
    Exprs all;
    for (auto [size, stride] : kDimensions)
      all.push_back(select(arguments[stride] == 0, 1, arguments[size]));
    return all;
  }
  int64_t itemCount(IntegerLookup integer) const override {
    int64_t count = 1;
    for (auto [size, stride] : kDimensions)
      count *= integer(stride) == 0 ? 1 : integer(size);
    return count;
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    span.forEach([&](Expr item) {
      Exprs element(coordinates);
      element.push_back(item);
      emitElement(emit, arguments, element, span);
    });
  }

  void emitElement(Emitter &emit, const Arguments &arguments, Exprs element,
                   const Span &span) const {
    Type f32 = emit.getF32Type(), f64 = emit.getF64Type();
    auto over = [&](unsigned dimension, const Exprs &before,
                    function_ref<Exprs(Expr, Exprs)> body) {
      auto [size, stride] = kDimensions[dimension];
      Expr first = element[dimension];
      Expr end = select(arguments[stride] == 0, arguments[size], first + 1);
      return emit.loop(first, end, 1, before, body);
    };
    // The loops carry the sum, and the key's global index, which the batch rows
    // where the key is padding do not know.
    auto addHead = [&](const BackwardHead &head, const Exprs &before) {
      return over(2, before, [&](Expr query, const Exprs &earlier) {
        Row row = rowOf(head, query);
        return over(3, earlier, [&](Expr key, Exprs known) -> Exprs {
          Expr grad = gradsOf(head, span, row, key).bias;
          Tags tags = head.keys.tags({Fragment::of(key)}, /*withIndex=*/true);
          return {known[0] + grad.to(f64), max(known[1], tags.index.at(0))};
        });
      });
    };
    Exprs initial = {emit.constant(f64, 0), emit.i32(0)};
    Exprs found = over(0, initial, [&](Expr batch, const Exprs &before) {
      return over(1, before, [&](Expr head, const Exprs &earlier) {
        return addHead({config, arguments, span.layout(), batch, head},
                       earlier);
      });
    });
    // Padding has no element of its own, and must not write to another's.
    emit.when(found[0] != 0, [&] {
      element.back() = found[1].to(emit.getI64Type());
      Pointer sum = arguments.buffer("dbias", f32);
      for (auto [index, dimension] : llvm::zip_equal(element, kDimensions))
        sum = sum + index * arguments[dimension.stride];
      addTo(sum, found[0].to(f32));
    });
  }
};

/// An item is a key of one head, as `dslopes` has an element for each.
class ScoreGrads final : public BackwardPass {
public:
  explicit ScoreGrads(const PairConfig &config)
      : BackwardPass("score_grads", config, /*taskItems=*/16) {}
  std::vector<Parameter> parameters() const override {
    SmallVector<Parameter> own = {{"weights", Output}, {"score_grads", Output}};
    if (config.alibiGrad)
      own.push_back({"dslopes", Output});
    return withTotals(own);
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["batch"], arguments["heads"], arguments["keys"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("batch") * integer("heads") * integer("keys");
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Type f64 = emit.getF64Type();
    BackwardHead head(config, arguments, span.layout(), coordinates[0],
                      coordinates[1]);
    ScoreMatrix weights(arguments, "weights", head.batch, head.head);
    ScoreMatrix products(arguments, "score_grads", head.batch, head.head);
    span.forEach([&](Expr key) {
      auto visit = [&](Expr query, Exprs slope) -> Exprs {
        PairGrads grads = gradsOf(head, span, rowOf(head, query), key);
        weights.at(query, key).store(0, grads.weight);
        products.at(query, key).store(0, grads.product);
        return {slope[0] + grads.slope.to(f64)};
      };
      Expr slope = emit.loop(0, head.queries.count(), 1, emit.constant(f64, 0),
                             visit)[0];
      if (config.alibiGrad)
        addTo(head.dslopes() + key, slope.to(emit.getF32Type()));
    });
  }
};

/// Adds a weighted sum of `rows` to the span's elements of `target`. `sum` is a
/// member of `weights`, and `token` picks the row or column that it runs along.
void addWeighted(const Span &span, Pointer target, const ScoreMatrix &weights,
                 decltype(&ScoreMatrix::sumOverKeys) sum, Expr token,
                 const Rows &rows) {
  Emitter &emit = token.emitter();
  span.forEachVector([&](Expr item, int64_t lanes) {
    auto term = [&](Expr other, const Fragment &weight) {
      return weight *
             Fragment::of(rows[other].load(item, lanes).to(emit.getF32Type()));
    };
    Fragment zeros = Fragment::of(emit.f32(0).broadcast(lanes));
    addTo(target + item,
          (weights.*sum)(token, /*absent=*/0, zeros, term).at(0));
  });
}

/// An item is an element of `dq`.
class QueryGrads final : public BackwardPass {
public:
  explicit QueryGrads(const PairConfig &config)
      : BackwardPass("query_grads", config, /*taskItems=*/1024) {}
  std::vector<Parameter> parameters() const override {
    return config.parametersWith({{"score_grads", Input}, {"dq", Output}});
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["batch"], arguments["heads"], arguments["queries"],
            arguments["batch"].emitter().i64(config.headSize)};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("batch") * integer("heads") * integer("queries") *
           config.headSize;
  }

  void emitRun(Emitter &, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Expr query = coordinates[2];
    BackwardHead head(config, arguments, span.layout(), coordinates[0],
                      coordinates[1]);
    addWeighted(span, head.dq()[query],
                {arguments, "score_grads", head.batch, head.head},
                &ScoreMatrix::sumOverKeys, query, head.k);
  }
};

/// An item is an element of `dk` and one of `dv`, where each is wide enough.
class KeyGrads final : public BackwardPass {
public:
  explicit KeyGrads(const PairConfig &config)
      : BackwardPass("key_grads", config, /*taskItems=*/1024) {}
  std::vector<Parameter> parameters() const override {
    return config.parametersWith({{"weights", Input},
                                  {"score_grads", Input},
                                  {"dk", Output},
                                  {"dv", Output}});
  }

private:
  int64_t width() const { return std::max(config.headSize, config.valueSize); }
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["batch"], arguments["kv_heads"], arguments["keys"],
            arguments["batch"].emitter().i64(width())};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("batch") * integer("kv_heads") * integer("keys") * width();
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Expr batch = coordinates[0], key = coordinates[2];
    auto [first, end] = BackwardHead::group(arguments, batch, coordinates[1]);
    emit.loop(first, end, 1, [&](Expr which) {
      BackwardHead head(config, arguments, span.layout(), batch, which);
      addWeighted(span.below(emit.i64(config.headSize)), head.dk()[key],
                  {arguments, "score_grads", batch, which},
                  &ScoreMatrix::sumOverQueries, key, head.q);
      addWeighted(span.below(emit.i64(config.valueSize)), head.dv()[key],
                  {arguments, "weights", batch, which},
                  &ScoreMatrix::sumOverQueries, key, head.dout);
    });
  }
};

} // namespace

std::unique_ptr<Kernel> BiasGradOp::getKernel() {
  return std::make_unique<BiasGrad>(PairConfig::of(*this));
}

std::unique_ptr<Kernel> ScoreGradsOp::getKernel() {
  return std::make_unique<ScoreGrads>(PairConfig::of(*this));
}

std::unique_ptr<Kernel> QueryGradsOp::getKernel() {
  return std::make_unique<QueryGrads>(PairConfig::of(*this));
}

std::unique_ptr<Kernel> KeyGradsOp::getKernel() {
  return std::make_unique<KeyGrads>(PairConfig::of(*this));
}

} // namespace meshattn::kernels
