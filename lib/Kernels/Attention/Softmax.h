//===- Softmax.h - The online softmax -------------------------------------===//
//
// Each row keeps the greatest score so far, and the sums of exp(score - max)
// and of exp(score - max) * v. A block of keys raises the maximum, which
// shrinks both sums by one factor, and then adds its own terms. A row that has
// seen no key has a maximum of -inf, and no finite number ever stands for it.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_SOFTMAX_H
#define MESHATTN_LIB_KERNELS_ATTENTION_SOFTMAX_H

#include "Dialect/Tile/Builder/Tiles.h"

namespace meshattn::kernels {

/// `exp(score * scale - max)`, for scalars. See `tile.exp`.
inline Expr weightOf(Expr score, Expr max, Expr scale = {},
                     bool fused = false) {
  return score.emitter().make<tile::ExpOp>(score, max, scale, fused);
}

/// The maxima and sums of some rows, or of one.
struct Softmax {
  /// Takes in a tile of `scores`, which have yet to be multiplied by any
  /// positive `scale`. Returns their weights, and what to multiply each row's
  /// accumulator by.
  std::pair<Expr, Expr> update(Expr scores, Expr scale) {
    using enum tile::Combiner;
    // Other terms come after the scale. They also rule out a fused exponent,
    // since a bias such as -1e30 is a common way to mask.
    bool fused = bool(scale.value());
    auto raise = [&](Expr peak, Expr before) {
      return peak.emitter().make<tile::MaxOp>(fused ? peak * scale : peak,
                                              before);
    };
    auto shrink = [&](Expr x, Expr by) { return weightOf(x, by, {}, fused); };
    auto weigh = [&](Expr x, Expr by) { return weightOf(x, by, scale, fused); };
    Expr peaks = named("peaks", reduce(Max, scores, tile::Side::Rows));
    Expr raised = named("raised", map(raise, peaks, max));
    Expr decay = named("decay", map(shrink, max, raised));
    Expr weights = named("weights", map(weigh, scores, raised));
    *this = {raised, reduce(Sum, weights, tile::Side::Rows, sum, decay)};
    return {weights, decay};
  }

  /// Ends the rows, after a key that has no value if there is a `sink`. Returns
  /// their log-sum-exp, and leaves in `sum` what `normalize` divides by.
  Expr finish(Expr sink) {
    Emitter &emit = max.emitter();
    auto logSumExp = [&](Expr top, Expr total) {
      return select(total == 0, -kInfinity,
                    top + emit.make<tile::LogOp>(total));
    };
    if (!sink.value())
      return map(logSumExp, max, sum);
    Exprs joined = mapAll({max, sum, sink}, [&](const Exprs &x) -> Exprs {
      Expr top = emit.make<tile::MaxOp>(x[2], x[0]);
      Expr decay = weightOf(x[0], top);
      Expr total = x[1] * decay + weightOf(x[2], top);
      // The divisor grows, perhaps to infinity, to spare the accumulator.
      return {top, total, select(x[1] == 0, 0, total / decay)};
    });
    sum = joined[2];
    return map(logSumExp, joined[0], joined[1]);
  }

  /// An output of a 16-bit `type` is multiplied by the reciprocal.
  Expr normalize(Expr accumulator, mlir::Type type) const {
    // An empty row's accumulator is NaN if a key that it cannot see holds one.
    auto divide = [&](Expr value, Expr total) {
      return select(total == 0, 0,
                    type.isF32() ? value / total : value * (1 / total));
    };
    return map(divide, accumulator, sum);
  }

  Expr max, sum;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_SOFTMAX_H
