#include "Kernels/Common/Forward.h"

#include "Kernels/Common/Elementary.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace meshattn::kernels {

static Expr real(const Arguments &arguments, StringRef name) {
  Expr value = arguments[name];
  return value.to(value.emitter().getF32Type());
}

static Expr scaleOf(const Arguments &arguments) {
  return real(arguments, "scale");
}

/// Other terms come after the scale. They also rule out a fused exponent, since
/// a bias such as -1e30 is a common way to mask.
static bool fusesScale(const ForwardConfig &config, const Layout &layout) {
  return layout.fusesScale() && !config.altersScores();
}

/// The softmax can apply the scale only if it keeps the order of scores, and
/// keeps -inf. Any other is applied along with the mask.
static Expr canDeferScale(const Arguments &arguments) {
  return scaleOf(arguments) >= std::numeric_limits<float>::min();
}

static std::optional<Expr> pendingScale(const ForwardConfig &config,
                                        const Arguments &arguments,
                                        const Layout &layout) {
  if (!fusesScale(config, layout))
    return std::nullopt;
  return select(canDeferScale(arguments), scaleOf(arguments), 1);
}

ForwardHead::ForwardHead(const ForwardConfig &config,
                         const Arguments &arguments, const Layout &layout,
                         Expr batch, Expr head)
    : queries(arguments, "q", arguments["queries"], batch),
      keys(arguments, "kv", arguments["keys"], batch),
      softmax(layout, pendingScale(config, arguments, layout)), config(config),
      arguments(arguments), layout(layout), batch(batch), head(head) {
  auto rowsOf = [&](const std::string &name, Expr which) -> Rows {
    return {arguments.buffer(name, config.type) +
                (batch * arguments[name + "_batch_stride"] +
                 which * arguments[name + "_head_stride"]),
            arguments[name + "_token_stride"]};
  };
  // A padded query head maps past the last KV head, and may read any.
  Expr kvHead = (arguments["head_offset"] + head) / arguments["group"] -
                arguments["kv_head_offset"];
  kvHead = max(min(kvHead, arguments["kv_heads"] - 1), 0);
  q = rowsOf("q", head);
  k = rowsOf("k", kvHead);
  v = rowsOf("v", kvHead);
  if (config.accumulates || !config.finalizes) {
    Expr heads = arguments["heads"];
    acc = {arguments.buffer("acc", batch.emitter().getF32Type()) +
               (batch * queries.count() * heads + head) * config.valueSize,
           heads * config.valueSize};
  }
  result = config.finalizes ? rowsOf("out", head) : acc;
  if (config.alibi)
    slope = perHead(arguments, "alibi_slopes", head);
  if (config.softcap)
    capScale = scaleOf(arguments) / real(arguments, "softcap");
}

Expr perHead(const Arguments &arguments, StringRef name, Expr head) {
  Expr global = max(arguments["head_offset"] + head, 0);
  return arguments.buffer(name, head.emitter().getF32Type())
      .load(min(global, arguments["total_heads"] - 1));
}

Pointer ForwardHead::statistic(StringRef name) const {
  return arguments.buffer(name, batch.emitter().getF32Type()) +
         (batch * arguments["heads"] + head) * queries.count();
}

SoftmaxState ForwardHead::start(const Coordinates &rows) const {
  Emitter &emit = batch.emitter();
  if (!config.accumulates) {
    auto filled = [&](double value) {
      return Tile::filled(rows.indices.rows(), 1,
                          emit.f32(value).broadcast(rows.lanes));
    };
    return {filled(kMinusInfinity), filled(0)};
  }
  Expr leads = layout.leadsRow(emit);
  return {rows.load(statistic("max"), queries.count(), kMinusInfinity),
          map([&](Expr sum) { return select(leads, sum, 0); },
              rows.load(statistic("sum"), queries.count(), 0))};
}

TileClass ForwardHead::classify(const Bounds &queryBounds,
                                const Bounds &keyBounds) const {
  TileClass pair = config.visibility.classify({arguments, layout, batch, head},
                                              queryBounds, keyBounds);
  if (fusesScale(config, layout))
    pair.full = pair.full & canDeferScale(arguments);
  return pair;
}

Tile ForwardHead::score(const Tile &products, const Coordinates &rows,
                        const Coordinates &columns, Expr full) const {
  auto tags = [&] {
    return std::pair{queries.tags(rows),
                     keys.tags(columns, config.needsKeyIndices())};
  };
  return score(products, rows, tags, full);
}

Tile ForwardHead::alter(Tile scores, const Pairs &pairs) const {
  Type f32 = batch.emitter().getF32Type();
  if (config.bias)
    scores = map([&](Expr score, Expr bias) { return score + bias.to(f32); },
                 scores, pairs.read("bias", config.bias));
  // The one difference that overflows, 2^31, keeps its size.
  auto penalize = [&](Expr score, Expr query, Expr key) {
    return fma(elementary::abs((query - key).to(f32)), -slope, score);
  };
  if (config.alibi)
    scores = map(penalize, scores, pairs.queries.position, pairs.keys.position);
  return config.scoreFunction ? pairs.apply(*config.scoreFunction, scores)
                              : scores;
}

Tile ForwardHead::score(const Tile &products, const Coordinates &rows,
                        function_ref<std::pair<Tags, Tags>()> tags,
                        Expr full) const {
  auto pairs = [&]() -> Pairs {
    auto [queryTags, keyTags] = tags();
    return {{arguments, layout, batch, head}, rows, queryTags, keyTags};
  };
  auto scaled = [&](Expr by) { return products * Tile::of(by); };
  auto capped = [&](Expr product) {
    return elementary::tanh(product * capScale, layout) *
           real(arguments, "softcap");
  };
  Expr scale = scaleOf(arguments);
  bool isFused = fusesScale(config, layout);
  Tile scores = products;
  if (!isFused)
    scores = config.softcap ? map(capped, products) : scaled(scale);
  if (config.scoresNeedTags())
    scores = alter(scores, pairs());

  auto masked = [&] {
    Tile unmasked =
        isFused ? scaled(select(canDeferScale(arguments), 1, scale)) : scores;
    Tile mask = config.visibility.mask(pairs());
    auto hide = [](Expr visible, Expr score) {
      return select(visible, score, kMinusInfinity);
    };
    return map(hide, mask, unmasked).values();
  };
  if (matchPattern(full.value(), m_One()))
    return scores;
  if (matchPattern(full.value(), m_Zero()))
    return products.with(masked());
  return products.with(
      batch.emitter().choose(full, [&] { return scores.values(); }, masked));
}

SoftmaxState ForwardHead::finish(const SoftmaxState &state,
                                 const Coordinates &rows) const {
  Emitter &emit = batch.emitter();
  SoftmaxState total = softmax.total(state);
  SoftmaxState withSink =
      config.sinks ? softmax.addSink(total, perHead(arguments, "sinks", head))
                   : total;
  emit.when(layout.leadsRow(emit), [&] {
    if (config.finalizes) {
      rows.store(statistic("lse"), queries.count(),
                 softmax.logSumExp(withSink));
    } else {
      rows.store(statistic("max"), queries.count(), total.max);
      rows.store(statistic("sum"), queries.count(), total.sum);
    }
  });
  return total;
}

Tile ForwardHead::output(const SoftmaxState &total,
                         const Tile &accumulator) const {
  return config.finalizes ? softmax.normalize(total, accumulator) : accumulator;
}

} // namespace meshattn::kernels
