#include "Kernels/Attention/BackwardHead.h"

#include <numbers>

using namespace mlir;

namespace meshattn::kernels {

std::string BackwardConfig::suffix() const {
  return sharedSuffix() + (deterministic ? "_deterministic" : "") +
         (dlse ? "_dlse" : "") + (biasGrad ? "_dbias" : "") +
         (alibiGrad ? "_dslopes" : "") +
         (!writes          ? ""
          : writes.isF32() ? "_written"
                           : "_rounded");
}

std::vector<Parameter>
BackwardConfig::parametersWith(ArrayRef<Parameter> own) const {
  using enum Parameter::Kind;
  SmallVector<Parameter> all = {{"dout", Input},
                                {"lse", Input},
                                {"delta", Input},
                                {"real_batch", Integer},
                                {"real_heads", Integer}};
  if (dlse)
    all.push_back({"dlse", Input});
  llvm::append_range(all, own);
  return withShared(all);
}

std::pair<Expr, Expr> realGroup(const Arguments &arguments, Expr batch,
                                Expr kvHead) {
  Expr first = (arguments["kv_head_offset"] + kvHead) * arguments["group"] -
               arguments["head_offset"];
  Expr end = min(first + arguments["group"],
                 min(arguments["heads"], arguments["real_heads"]));
  return {max(first, 0), select(batch < arguments["real_batch"], end, 0)};
}

Address keyGrads(const BackwardConfig &config, const Arguments &arguments,
                 StringRef name, Expr batch, Expr kvHead, Expr keys) {
  Type type = config.writes ? config.writes : batch.emitter().getF32Type();
  return denseRows(arguments.buffer(name, type), {batch, kvHead, keys},
                   arguments["keys"], arguments["kv_heads"],
                   name == "dk" ? config.headSize : config.valueSize);
}

// Up to here its rounding is within the floor of the type's tolerance.
double BackwardHead::lseLimit() const {
  if (config.type.isF32())
    return 0x1p6;
  return config.type.isF16() ? 0x1p10 : 0x1p12;
}

Expr BackwardHead::ofQueries(StringRef name, Expr queries) const {
  Expr count = arguments["queries"];
  return statistic(name, queries, count).read(count, 0);
}

Expr BackwardHead::isLarge(const TokenTile &query) const {
  auto test = [&](Expr lse, Expr segment) {
    return (abs(lse) > lseLimit()) & isFinite(lse) & (segment >= 0);
  };
  return map(test, ofQueries("lse", query.indices), query.segment());
}

BackwardHead::Terms BackwardHead::terms(const TokenTile &queries) const {
  Exprs given = {ofQueries("lse", queries.indices), queries.segment(),
                 ofQueries("delta", queries.indices)};
  Exprs all = mapAll(given, [&](const Exprs &x) -> Exprs {
    Expr lse = x[0], delta = x[2];
    // With a sink, even padding has a finite log-sum-exp. An infinite shift
    // takes any weight to 0.
    Expr shift = select((x[1] >= 0) & !(abs(lse) > lseLimit()),
                        fuses ? lse * std::numbers::log2e : lse, kInfinity);
    shift = select(isFinite(delta) | (shift == kInfinity), shift, NAN);
    return {shift, select(isFinite(shift), delta, 0), isFinite(shift),
            shift != kInfinity};
  });
  return {named("terms", all[0]), all[1], all[2], all[3]};
}

Expr BackwardHead::lseGrads(Expr queries) const {
  return config.dlse ? ofQueries("dlse", queries) : batch.emitter().f32(0);
}

BackwardHead::Weights BackwardHead::weigh(const Pairs &pairs, Expr products,
                                          Expr shift, Expr full) const {
  using std::numbers::log2e;
  Scores scores =
      fuses ? Scores{products} : score(pairs, products, /*withSlopes=*/true);
  auto lower = [&](Expr score, Expr by) {
    if (fuses)
      return fma(score, scale * log2e, -by);
    // A score of -inf hides its key, even from a shift that is NaN.
    return config.bias || config.scoreFunction
               ? select(score == -kInfinity, score, score - by)
               : score - by;
  };
  Expr softmax = map([&](Expr x) { return fastExp2(x, fuses ? 1 : log2e); },
                     hide(pairs, map(lower, scores.values, shift), full));
  return {named("weights", softmax), drop(pairs, softmax), scores};
}

BackwardHead::Weights
BackwardHead::weigh(const Pairs &pairs, Expr products,
                    function_ref<Expr(Expr)> weight) const {
  Scores scores = score(pairs, products, /*withSlopes=*/true);
  Expr softmax = map(weight, config.visibility.hide(pairs, scores.values));
  return {softmax, drop(pairs, softmax), scores};
}

BackwardHead::Gradients
BackwardHead::differentiate(const Pairs &pairs, const Weights &weights,
                            Expr weightGrads, Expr delta, Expr full) const {
  auto throughSoftmax = [&](Expr weight, Expr applied, Expr grad, Expr mean) {
    return config.dropout ? fma(applied, grad, weight * -mean)
                          : weight * (grad - mean);
  };
  Expr terms =
      map(throughSoftmax, weights.softmax, weights.applied, weightGrads, delta);

  // A key that has all of its row's weight has that row's `dlse`, or 0, as its
  // gradient. Otherwise that would be the difference of two equal sums, which
  // were rounded differently, and delta's through the output's type. This
  // allows for the rounding of the exponent, and stays below that of the type.
  double whole = 1 - (config.type.isF32() ? 0x1p-21 : 0x1p-14);
  auto settleLoneKeys = [&] {
    auto settle = [&](Expr grad, Expr weight, Expr lone) {
      return select(weight >= whole, lone, grad);
    };
    return Exprs{
        map(settle, terms, weights.softmax, lseGrads(pairs.queries.indices))};
  };
  // A full tile shows each query several keys, unless their scores are -inf.
  terms = (config.scoresNeedTags()
               ? settleLoneKeys()
               : batch.emitter().choose(
                     full, [&] { return Exprs{terms}; }, settleLoneKeys))[0];

  // A function's slope may be anything where it hides a pair, or the mask does.
  auto throughFunction = [](Expr grad, Expr slope) {
    return select(grad == 0, 0, grad * slope);
  };
  if (config.scoreFunction)
    terms = map(throughFunction, terms, weights.scores.functionSlopes);
  return {config.softcap
              ? map(std::multiplies(), terms, weights.scores.capSlopes)
              : terms,
          terms};
}

Expr BackwardHead::slopeGrads(const Pairs &pairs,
                              const Gradients &grads) const {
  return map([](Expr grad, Expr distance) { return grad * -distance; },
             grads.terms, distances(pairs));
}

void BackwardHead::addBiasGrads(const Pairs &pairs, Expr grads) const {
  auto repeats = [&](StringRef stride, StringRef size) {
    return (arguments[stride] == 0) & (arguments[size] > 1);
  };
  // What is no token has a gradient of 0, and so adds nothing.
  pairs.elements("bias", arguments.buffer("dbias", scale.type()))
      .add(grads, repeats("bias_batch_stride", "batch") |
                      repeats("bias_head_stride", "heads") |
                      repeats("bias_query_stride", "queries") |
                      repeats("bias_key_stride", "keys"));
}

Address BackwardHead::q(Expr queries) const {
  return stridedRows(arguments, "q", "q", config.type, batch, head, queries);
}

Address BackwardHead::dout(Expr queries) const {
  return stridedRows(arguments, "dout", "out", config.type, batch, head,
                     queries);
}

Address BackwardHead::dq(Expr queries) const {
  return denseRows(arguments.buffer("dq", scale.type()), {batch, head, queries},
                   arguments["queries"], arguments["heads"], config.headSize);
}

} // namespace meshattn::kernels
