#include "Kernels/Attention/Forward.h"

#include <cmath>

using namespace mlir;

namespace meshattn::kernels {

ForwardHead::ForwardHead(const ForwardConfig &config,
                         const Arguments &arguments, const Layout &layout,
                         Expr batch, Expr head)
    : AttentionHead(config, arguments, layout, batch, head),
      softmax(layout, pendingScale()), config(config) {
  if (config.accumulates || !config.finalizes)
    acc = denseRows("acc", queries, arguments["heads"], head, config.valueSize);
  result = config.finalizes ? stridedRows("out", "out", head) : acc;
}

Expr ForwardHead::canDeferScale() const {
  return scale >= std::numeric_limits<float>::min();
}

std::optional<Expr> ForwardHead::pendingScale() const {
  if (!fusesScale())
    return std::nullopt;
  return select(canDeferScale(), scale, 1);
}

std::optional<double> ForwardHead::scoreLimit() const {
  if (!fusesScale())
    return std::nullopt;
  return config.type.isF16() ? 0x1p24 : 0x1p28;
}

SoftmaxState ForwardHead::start(const Coordinates &rows) const {
  Emitter &emit = batch.emitter();
  if (!config.accumulates) {
    auto filled = [&](double value) {
      return Fragment::filled(rows.indices.rows(), 1,
                              emit.f32(value).broadcast(rows.lanes));
    };
    return {filled(kMinusInfinity), filled(0)};
  }
  Expr leads = layout.leadsRow(emit);
  return {rows.load(statistic("max", queries), queries.count(), kMinusInfinity),
          map([&](Expr sum) { return select(leads, sum, 0); },
              rows.load(statistic("sum", queries), queries.count(), 0))};
}

TileClass ForwardHead::classify(const Bounds &queryBounds,
                                const Bounds &keyBounds) const {
  TileClass pair = AttentionHead::classify(queryBounds, keyBounds);
  if (fusesScale())
    pair.full = pair.full & canDeferScale();
  return pair;
}

Fragment ForwardHead::score(const Fragment &products, const Coordinates &rows,
                            const Coordinates &columns, Expr full) const {
  return score(products, rows, [&] { return tags(rows, columns); }, full);
}

Fragment ForwardHead::score(const Fragment &products, const Coordinates &rows,
                            TagSource tags, Expr full) const {
  if (fusesScale())
    return hide(products, rows, tags, full, [&] {
      return products.with(batch.emitter().choose(
          canDeferScale(), [&] { return products.values(); },
          [&] { return (products * Fragment::of(scale)).values(); }));
    });
  Fragment scores = config.softcap ? saturations(products) * Fragment::of(cap)
                                   : products * Fragment::of(scale);
  if (config.scoresNeedTags()) {
    Pairs tokens = pairs(rows, tags);
    scores = addTerms(scores, tokens);
    if (config.scoreFunction)
      scores = tokens.apply(*config.scoreFunction, scores);
  }
  return hide(scores, rows, tags, full);
}

SoftmaxState ForwardHead::finish(const SoftmaxState &state,
                                 const Coordinates &rows) const {
  Emitter &emit = batch.emitter();
  SoftmaxState total = softmax.total(state);
  // This NaN reaches the output and the log-sum-exp through any later merge.
  total.sum =
      map([](Expr sum,
             Expr index) { return select(index == kInvalidIndex, NAN, sum); },
          total.sum, queries.indices(rows));
  SoftmaxState withSink =
      config.sinks ? softmax.addSink(total, perHead(arguments, "sinks", head))
                   : total;
  emit.when(layout.leadsRow(emit), [&] {
    if (config.finalizes) {
      rows.store(statistic("lse", queries), queries.count(),
                 softmax.logSumExp(withSink));
    } else {
      rows.store(statistic("max", queries), queries.count(), total.max);
      rows.store(statistic("sum", queries), queries.count(), total.sum);
    }
  });
  return total;
}

Fragment ForwardHead::output(const SoftmaxState &total,
                             const Fragment &accumulator) const {
  return config.finalizes ? softmax.normalize(total, accumulator) : accumulator;
}

} // namespace meshattn::kernels
