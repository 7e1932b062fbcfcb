#include "Kernels/Attention/Head.h"

#include "Dialect/Tile/Transforms/Elementary.h"
#include "Kernels/Attention/Softmax.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace meshattn::kernels {

Expr perHead(const Arguments &arguments, StringRef name, Expr head) {
  Expr global = max(arguments["head_offset"] + head, 0);
  return arguments.buffer(name, head.emitter().getF32Type())
      .load(min(global, arguments["total_heads"] - 1));
}

AttentionHead::AttentionHead(const AttentionConfig &config,
                             const Arguments &arguments, const Layout &layout,
                             Expr batch, Expr head)
    : Slice{arguments, layout, batch, head},
      queries(arguments, "q", arguments["queries"], batch),
      keys(arguments, "kv", arguments["keys"], batch), shared(config) {
  // On a GPU, dividing an i64 is a call.
  Expr globalHead = global().second;
  Expr globalKvHead = globalHead / arguments["group"].to(globalHead.type());
  // A padded query head maps past the last KV head, and may read any.
  kvHead = globalKvHead.to(head.type()) - arguments["kv_head_offset"];
  kvHead = max(min(kvHead, arguments["kv_heads"] - 1), 0);
  q = stridedRows("q", "q", head);
  k = stridedRows("k", "k", kvHead);
  v = stridedRows("v", "v", kvHead);
  Type f32 = batch.emitter().getF32Type();
  scale = arguments["scale"].to(f32);
  if (config.alibi)
    slope = perHead(arguments, "alibi_slopes", head);
  if (config.softcap) {
    cap = arguments["softcap"].to(f32);
    capScale = scale / cap;
  }
  if (config.dropout)
    dropout.emplace(arguments, batch, head);
}

// Other terms come after the scale. They also rule out a fused exponent, since
// a bias such as -1e30 is a common way to mask.
bool AttentionHead::fusesScale() const {
  return layout.fusesScale() && !shared.altersScores();
}

Rows AttentionHead::stridedRows(StringRef name, const std::string &strides,
                                Expr which) const {
  return {arguments.buffer(name, shared.type) +
              (batch * arguments[strides + "_batch_stride"] +
               which * arguments[strides + "_head_stride"]),
          arguments[strides + "_token_stride"]};
}

Rows AttentionHead::denseRows(StringRef name, const OldTokens &tokens,
                              Expr heads, Expr which, int64_t size,
                              Type element) const {
  return {
      arguments.buffer(name, element ? element : batch.emitter().getF32Type()) +
          (batch * tokens.count() * heads + which) * size,
      heads * size};
}

Pointer AttentionHead::statistic(StringRef name,
                                 const OldTokens &tokens) const {
  return arguments.buffer(name, batch.emitter().getF32Type()) +
         (batch * arguments["heads"] + head) * tokens.count();
}

TileClass AttentionHead::classify(const Bounds &queryBounds,
                                  const Bounds &keyBounds) const {
  return shared.visibility.classify(*this, queryBounds, keyBounds);
}

std::pair<Tags, Tags> AttentionHead::tags(const Coordinates &rows,
                                          const Coordinates &columns) const {
  return {queries.tags(rows, shared.needsQueryIndices()),
          keys.tags(columns, shared.needsKeyIndices())};
}

Pairs AttentionHead::pairs(const Coordinates &rows, TagSource tags) const {
  auto [queryTags, keyTags] = tags();
  return {*this, rows, queryTags, keyTags};
}

Fragment AttentionHead::saturations(const Fragment &products) const {
  return map([&](Expr product) { return elementary::tanh(product * capScale); },
             products);
}

Fragment AttentionHead::distances(const Pairs &pairs) const {
  // The one difference that overflows, 2^31, keeps its size.
  auto distance = [&](Expr query, Expr key) {
    return abs((query - key).to(scale.type()));
  };
  return map(distance, pairs.queries.position, pairs.keys.position);
}

Fragment AttentionHead::addTerms(Fragment scores, const Pairs &pairs) const {
  auto addBias = [&](Expr score, Expr bias) {
    bias = bias.to(scale.type());
    // A bias of -inf hides even a key whose product is NaN.
    return select(bias == kMinusInfinity, 0, score) + bias;
  };
  auto penalize = [&](Expr score, Expr distance) {
    return fma(distance, -slope, score);
  };
  if (shared.bias)
    scores = map(addBias, scores, pairs.read("bias", shared.bias));
  return shared.alibi ? map(penalize, scores, distances(pairs)) : scores;
}

Fragment AttentionHead::hide(const Fragment &scores, const Coordinates &rows,
                             TagSource tags, Expr full,
                             function_ref<Fragment()> unmasked) const {
  auto masked = [&] {
    Fragment shown = unmasked ? unmasked() : scores;
    auto hideOne = [](Expr visible, Expr score) {
      return select(visible, score, kMinusInfinity);
    };
    return map(hideOne, shared.visibility.mask(pairs(rows, tags)), shown)
        .values();
  };
  if (matchPattern(full.value(), m_One()))
    return scores;
  if (matchPattern(full.value(), m_Zero()))
    return scores.with(masked());
  return scores.with(
      batch.emitter().choose(full, [&] { return scores.values(); }, masked));
}

Fragment AttentionHead::drop(const Fragment &weights, TagSource tags) const {
  if (!dropout)
    return weights;
  auto [queryTags, keyTags] = tags();
  return dropout->apply(dropout->keeps(queryTags.index, keyTags.index),
                        weights);
}

} // namespace meshattn::kernels
