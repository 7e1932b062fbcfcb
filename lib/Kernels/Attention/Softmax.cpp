#include "Kernels/Attention/Softmax.h"

using namespace mlir;

namespace meshattn::kernels {

Expr weightOf(Expr score, Expr max, Expr scale, bool fused) {
  return score.emitter().make<tile::ExpOp>(score.type(), score, max, scale,
                                           fused);
}

static Expr greater(Expr left, Expr right) {
  return left.emitter().make<tile::MaxOp>(left, right);
}

// Other terms come after the scale. They also rule out a fused exponent, since
// a bias such as -1e30 is a common way to mask.
std::pair<Expr, Expr> Softmax::update(Expr scores, Expr scale) {
  using enum tile::Combiner;
  bool fused = bool(scale.value());
  auto raise = [&](Expr peak, Expr before) {
    return greater(fused ? peak * scale : peak, before);
  };
  auto shrink = [&](Expr before, Expr after) {
    return weightOf(before, after, {}, fused);
  };
  auto weigh = [&](Expr score, Expr by) {
    return weightOf(score, by, scale, fused);
  };
  Expr peaks = named("peaks", reduce(Max, scores, tile::Side::Rows));
  Expr raised = named("raised", map(raise, peaks, max));
  Expr decay = named("decay", map(shrink, max, raised));
  Expr weights = named("weights", map(weigh, scores, raised));
  *this = {raised, reduce(Sum, weights, tile::Side::Rows, sum, decay)};
  return {weights, decay};
}

Expr Softmax::finish(Expr sink) {
  Softmax all = *this;
  if (sink.value()) {
    Exprs joined = mapAll({max, sum, sink}, [](const Exprs &x) -> Exprs {
      Expr top = greater(x[2], x[0]), decay = weightOf(x[0], top);
      Expr total = x[1] * decay + weightOf(x[2], top);
      // The divisor grows, perhaps to infinity, to spare the accumulator.
      return {top, total, select(x[1] == 0, 0, total / decay)};
    });
    all = {joined[0], joined[1]};
    sum = joined[2];
  }
  auto combine = [](Expr top, Expr total) {
    return select(total == 0, -kInfinity,
                  top + top.emitter().make<tile::LogOp>(total));
  };
  return map(combine, all.max, all.sum);
}

Expr Softmax::normalize(Expr accumulator, Type type) const {
  // An empty row's accumulator is NaN if a key that it cannot see holds one.
  auto divide = [&](Expr value, Expr total) {
    return select(total == 0, 0,
                  type.isF32() ? value / total : value * (1 / total));
  };
  return map(divide, accumulator, sum);
}

} // namespace meshattn::kernels
