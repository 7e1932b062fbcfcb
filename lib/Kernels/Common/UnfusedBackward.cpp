#include "Kernels/Common/UnfusedBackward.h"

#include "Kernels/Common/Backward.h"
#include "Kernels/Common/Parallel.h"
#include "Kernels/Common/ScoreMatrix.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

using enum Parameter::Kind;

/// The gradients at one pair, as f32.
struct PairGrads {
  /// After dropout.
  Expr weight;
  /// Of the product of the query and the key, of the bias, and of the slope.
  Expr product, bias, slope;
};

/// All are exactly 0 for a pair that has no weight, whatever its rows hold.
PairGrads gradsOfPair(const BackwardConfig &config, const BackwardHead &head,
                      const Span &span, Expr query, Expr key) {
  Emitter &emit = query.emitter();
  Coordinates row{Tile::of(query)}, column{Tile::of(key)};
  auto tags = [&] { return head.tags(row, column); };
  auto zeros = [&] { return Exprs(4, emit.f32(0)); };
  TileClass pair =
      head.classify(head.queries.bounds(query, 1), head.keys.bounds(key, 1));
  auto compute = [&] {
    BackwardHead::Terms terms = head.terms(row);
    Expr product =
        span.dot(head.q[query], head.k[key], emit.i64(config.headSize));
    BackwardHead::Weights weights =
        head.weigh(Tile::of(product), terms.shift, row, tags, pair.full);
    auto differentiate = [&]() -> Exprs {
      Expr weightGrad =
          span.dot(head.dout[query], head.v[key], emit.i64(config.valueSize));
      BackwardHead::Gradients grads =
          head.differentiate(weights, Tile::of(weightGrad), terms.delta);
      return {weights.applied.at(0), grads.products.at(0) * head.scale,
              grads.terms.at(0),
              config.alibiGrad ? head.slopeGrads(grads, row, tags).at(0)
                               : emit.f32(0)};
    };
    return emit.choose(weights.softmax.at(0) != 0, differentiate, zeros);
  };
  Exprs all = emit.choose(
      pair.visible & head.isReal() & head.contributes(query), compute, zeros);
  return {all[0], all[1], all[2], all[3]};
}

void addTo(Pointer sum, Expr term) {
  sum.store(0, sum.load(0, term.lanes()) + term);
}

/// A kernel that takes the descriptor, inputs and scalars of `backward`.
class BackwardPass : public ParallelKernel {
public:
  std::string name() const final { return kind.str() + config.suffix(); }

protected:
  /// Every item is a long sum, so a CPU task takes only `taskItems`.
  BackwardPass(StringRef kind, BackwardConfig config, int64_t taskItems)
      : ParallelKernel(kTaskBytes / taskItems), config(std::move(config)),
        kind(kind) {}

  BackwardConfig config;

private:
  StringRef kind;
};

/// An item is an element of the bias: one index of each of these dimensions,
/// or all of them where its stride is 0.
class BiasGrad final : public BackwardPass {
public:
  explicit BiasGrad(const BackwardConfig &config)
      : BackwardPass("bias_grad", config, /*taskItems=*/64) {}
  std::vector<Parameter> parameters() const override {
    return config.parametersWith({{"dbias", Output}});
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
        return over(3, earlier, [&](Expr key, Exprs known) -> Exprs {
          Expr grad = gradsOfPair(config, head, span, query, key).bias;
          Tags tags = head.keys.tags({Tile::of(key)}, /*withIndex=*/true);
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
  explicit ScoreGrads(const BackwardConfig &config)
      : BackwardPass("score_grads", config, /*taskItems=*/16) {}
  std::vector<Parameter> parameters() const override {
    SmallVector<Parameter> own = {{"weights", Output}, {"score_grads", Output}};
    if (config.alibiGrad)
      own.push_back({"dslopes", Output});
    return config.parametersWith(own);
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
        PairGrads grads = gradsOfPair(config, head, span, query, key);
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
    auto term = [&](Expr other, const Tile &weight) {
      return weight *
             Tile::of(rows[other].load(item, lanes).to(emit.getF32Type()));
    };
    Tile zeros = Tile::of(emit.f32(0).broadcast(lanes));
    addTo(target + item,
          (weights.*sum)(token, /*absent=*/0, zeros, term).at(0));
  });
}

/// An item is an element of `dq`.
class QueryGrads final : public BackwardPass {
public:
  explicit QueryGrads(const BackwardConfig &config)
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
  explicit KeyGrads(const BackwardConfig &config)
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

template <typename Pass>
std::unique_ptr<Kernel> getPass(DictionaryAttr descriptor,
                                ErrorEmitter emitError) {
  std::optional config = BackwardConfig::parse(descriptor, emitError);
  return config ? std::make_unique<Pass>(*config) : nullptr;
}

} // namespace

std::unique_ptr<Kernel> getBiasGrad(DictionaryAttr descriptor,
                                    ErrorEmitter emitError) {
  if (descriptor.contains("bias"))
    return getPass<BiasGrad>(descriptor, emitError);
  emitError() << "kernel " << descriptor << " needs a 'bias'";
  return nullptr;
}

std::unique_ptr<Kernel> getScoreGrads(DictionaryAttr descriptor,
                                      ErrorEmitter emitError) {
  return getPass<ScoreGrads>(descriptor, emitError);
}

std::unique_ptr<Kernel> getQueryGrads(DictionaryAttr descriptor,
                                      ErrorEmitter emitError) {
  return getPass<QueryGrads>(descriptor, emitError);
}

std::unique_ptr<Kernel> getKeyGrads(DictionaryAttr descriptor,
                                    ErrorEmitter emitError) {
  return getPass<KeyGrads>(descriptor, emitError);
}

} // namespace meshattn::kernels
