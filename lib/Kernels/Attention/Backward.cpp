#include "Kernels/Attention/Backward.h"

#include "Dialect/Tile/Transforms/Elementary.h"
#include "Kernels/Attention/Softmax.h"
#include "Target/NonFinite.h"

#include <numbers>

using namespace mlir;

namespace meshattn::kernels {

BackwardHead::BackwardHead(const BackwardConfig &config,
                           const Arguments &arguments, const Layout &layout,
                           Expr batch, Expr head)
    : AttentionHead(config, arguments, layout, batch, head),
      dout(stridedRows("dout", "out", head)), config(config) {}

std::pair<Expr, Expr> BackwardHead::group(const Arguments &arguments,
                                          Expr batch, Expr kvHead) {
  Expr first = (arguments["kv_head_offset"] + kvHead) * arguments["group"] -
               arguments["head_offset"];
  Expr end = min(first + arguments["group"],
                 min(arguments["heads"], arguments["real_heads"]));
  return {max(first, 0), select(batch < arguments["real_batch"], end, 0)};
}

Expr BackwardHead::isReal() const {
  return (batch < arguments["real_batch"]) & (head < arguments["real_heads"]);
}

Expr BackwardHead::lendsRows(Expr query) const {
  return isFinite(terms({Fragment::of(query)}).shift.at(0));
}

Expr BackwardHead::contributes(Expr query) const {
  return terms({Fragment::of(query)}).shift.at(0) != kInfinity;
}

// Up to here its rounding is within the floor of the type's tolerance.
double BackwardHead::lseLimit() const {
  if (config.type.isF32())
    return 0x1p6;
  return config.type.isF16() ? 0x1p10 : 0x1p12;
}

Expr BackwardHead::isLarge(Expr query) const {
  Expr size = abs(statistic("lse", queries).load(query));
  return (size > lseLimit()) & (size < kInfinity) & queries.isReal(query);
}

BackwardHead::Terms BackwardHead::terms(const Coordinates &rows) const {
  auto load = [&](StringRef name) {
    return rows.load(statistic(name, queries), queries.count(), 0);
  };
  // With a sink, even padding has a finite log-sum-exp.
  auto toShift = [&](Expr lse, Expr segment) {
    return select((segment >= 0) & !(abs(lse) > lseLimit()),
                  fusesScale() ? lse * std::numbers::log2e : lse, kInfinity);
  };
  auto toDelta = [](Expr delta, Expr shift) {
    return select(isFinite(shift), delta, 0);
  };
  auto spoil = [](Expr shift, Expr delta) {
    return select(isFinite(delta) | (shift == kInfinity), shift, NAN);
  };
  Fragment shift = map(toShift, load("lse"), queries.segments(rows));
  Fragment delta = load("delta");
  shift = map(spoil, shift, delta);
  return {shift, map(toDelta, delta, shift)};
}

Fragment BackwardHead::lseGrads(const Coordinates &rows) const {
  return config.dlse ? rows.load(statistic("dlse", queries), queries.count(), 0)
                     : Fragment::of(batch.emitter().f32(0));
}

Fragment BackwardHead::score(const Fragment &products, Weights &weights,
                             TagSource tags) const {
  Fragment scores;
  if (config.softcap) {
    Fragment saturated = saturations(products);
    scores = saturated * Fragment::of(cap);
    weights.capSlopes = map([](Expr t) { return fma(t, -t, 1); }, saturated);
  } else {
    scores = products * Fragment::of(scale);
  }
  if (config.scoresNeedTags()) {
    Pairs tokens = pairs(weights.rows, tags);
    scores = addTerms(scores, tokens);
    if (config.scoreFunction)
      std::tie(scores, weights.functionSlopes) =
          tokens.differentiate(*config.scoreFunction, scores);
  }
  return scores;
}

BackwardHead::Weights BackwardHead::weigh(const Fragment &products,
                                          const Fragment &shift,
                                          const Coordinates &rows,
                                          TagSource tags, Expr full) const {
  Weights weights;
  weights.rows = rows;
  weights.full = full;
  Fragment exponents;
  if (fusesScale()) {
    Expr factor = scale * std::numbers::log2e;
    exponents =
        map([&](Expr product, Expr by) { return fma(product, factor, -by); },
            products, shift);
  } else {
    // A score of -inf hides its key, even from a shift that is NaN.
    auto lower = [&](Expr score, Expr by) {
      return config.bias || config.scoreFunction
                 ? select(score == kMinusInfinity, score, score - by)
                 : score - by;
    };
    exponents = map(lower, score(products, weights, tags), shift);
  }
  auto power = [&](Expr exponent) {
    return layout.exp2(exponent, fusesScale() ? 1 : std::numbers::log2e);
  };
  weights.softmax = map(power, hide(exponents, rows, tags, full));
  weights.applied = drop(weights.softmax, tags);
  return weights;
}

BackwardHead::Weights BackwardHead::weigh(const Fragment &products,
                                          function_ref<Expr(Expr)> weight,
                                          const Coordinates &rows,
                                          TagSource tags) const {
  Expr full = batch.emitter().boolean(false);
  Weights weights;
  weights.rows = rows;
  weights.full = full;
  weights.softmax =
      map(weight, hide(score(products, weights, tags), rows, tags, full));
  weights.applied = drop(weights.softmax, tags);
  return weights;
}

// A lone key's gradient holds the difference of two equal sums. They were
// rounded differently, and delta's through the output's type, which leaves
// noise.
Fragment BackwardHead::settleLoneKeys(const Fragment &grads,
                                      const Weights &weights) const {
  // Allows for the rounding of the exponent, and stays below that of the type.
  double whole = 1 - (config.type.isF32() ? 0x1p-21 : 0x1p-14);
  auto settled = [&] {
    Fragment exact = lseGrads(weights.rows);
    auto settle = [&](Expr grad, Expr weight, Expr lone) {
      return select(weight >= whole, lone, grad);
    };
    return map(settle, grads, weights.softmax, exact).values();
  };
  // A full tile shows each query several keys, unless their scores are -inf.
  if (config.scoresNeedTags())
    return grads.with(settled());
  return grads.with(batch.emitter().choose(
      weights.full, [&] { return grads.values(); }, settled));
}

BackwardHead::Gradients
BackwardHead::differentiate(const Weights &weights, const Fragment &weightGrads,
                            const Fragment &delta) const {
  auto throughSoftmax = [&](Expr weight, Expr applied, Expr grad, Expr mean) {
    return config.dropout ? fma(applied, grad, weight * -mean)
                          : weight * (grad - mean);
  };
  Fragment terms =
      map(throughSoftmax, weights.softmax, weights.applied, weightGrads, delta);
  terms = settleLoneKeys(terms, weights);
  // A function's slope may be anything where it hides a pair, or the mask does.
  auto throughFunction = [](Expr grad, Expr slope) {
    return select(grad == 0, 0, grad * slope);
  };
  if (config.scoreFunction)
    terms = map(throughFunction, terms, weights.functionSlopes);
  return {config.softcap ? terms * weights.capSlopes : terms, terms};
}

Fragment BackwardHead::slopeGrads(const Gradients &grads,
                                  const Coordinates &rows,
                                  TagSource tags) const {
  return map([](Expr grad, Expr distance) { return grad * -distance; },
             grads.terms, distances(pairs(rows, tags)));
}

void BackwardHead::addBiasGrads(const Gradients &grads, const Coordinates &rows,
                                TagSource tags,
                                function_ref<void(Pointer, Expr)> add) const {
  Emitter &emit = batch.emitter();
  auto addOne = [&](unsigned row, unsigned column, int64_t lane, Pointer to) {
    Expr grad = grads.terms.at(row, column);
    grad = grad.lanes() == 1 ? grad : grad.lane(lane);
    emit.when(grad != 0, [&] { add(to, grad); });
  };
  pairs(rows, tags)
      .forEachElement("bias", arguments.buffer("dbias", emit.getF32Type()),
                      addOne);
}

Expr BackwardHead::sharesBias() const {
  auto repeats = [&](StringRef stride, StringRef size) {
    return (arguments[stride] == 0) & (arguments[size] > 1);
  };
  return repeats("bias_batch_stride", "batch") |
         repeats("bias_head_stride", "heads") |
         repeats("bias_query_stride", "queries") |
         repeats("bias_key_stride", "keys");
}

Rows BackwardHead::dq() const {
  return denseRows("dq", queries, arguments["heads"], head, config.headSize);
}

Rows BackwardHead::dk() const {
  return denseRows("dk", keys, arguments["kv_heads"], kvHead, config.headSize,
                   config.writes);
}

Rows BackwardHead::dv() const {
  return denseRows("dv", keys, arguments["kv_heads"], kvHead, config.valueSize,
                   config.writes);
}

Pointer BackwardHead::dslopes() const { return statistic("dslopes", keys); }

} // namespace meshattn::kernels
