#include "Kernels/Attention/Softmax.h"

#include <numbers>

using namespace mlir;

namespace meshattn::kernels {

static Expr add(Expr left, Expr right) { return left + right; }

Exprs SoftmaxState::values() const {
  Exprs all = max.values();
  all.append(sum.values());
  return all;
}

SoftmaxState SoftmaxState::with(ArrayRef<Expr> values) const {
  return {max.with(values), sum.with(values.drop_front(max.rows()))};
}

Expr Softmax::toExponent(Expr score) const {
  return pendingScale ? score * std::numbers::log2e : score;
}

Expr Softmax::power(Expr exponent) const {
  return layout.exp2(exponent, pendingScale ? 1 : std::numbers::log2e);
}

// An empty row's scores are all -inf, and must not have -inf taken from them.
// The selection also keeps a later subtraction from fusing with the product, so
// that a maximum has the same shift wherever it is used and its rounding
// cancels.
Expr Softmax::shift(Expr max) const {
  return select(max == kMinusInfinity, 0, toExponent(max));
}

Softmax::Update Softmax::update(SoftmaxState &state,
                                const Fragment &scores) const {
  Fragment correction = raise(state, peak(scores));
  return {weigh(state, scores), correction};
}

Fragment Softmax::peak(const Fragment &scores,
                       const std::optional<Fragment> &earlier) const {
  auto maximum = [&](Expr a, Expr b) { return layout.maximum(a, b); };
  Fragment greatest = reduceRows(scores, maximum);
  return earlier ? map(maximum, greatest, *earlier) : greatest;
}

Fragment Softmax::peak(Expr count, function_ref<Fragment(Expr)> score) const {
  Emitter &emit = count.emitter();
  return Fragment::of(emit.loop(
      0, count, 1, emit.f32(kMinusInfinity), [&](Expr index, Exprs earlier) {
        return peak(score(index), Fragment::of(earlier[0])).values();
      })[0]);
}

Fragment Softmax::raise(SoftmaxState &state, const Fragment &peak) const {
  auto maximum = [&](Expr a, Expr b) { return layout.maximum(a, b); };
  auto raised = [&](Expr max, Expr share) {
    Expr greatest = layout.reduceAcrossThreads(share, maximum);
    return maximum(pendingScale ? greatest * *pendingScale : greatest, max);
  };
  auto shrinkage = [&](Expr before, Expr after) {
    Expr from = select(before == kMinusInfinity, before, shift(before));
    return power(from - shift(after));
  };
  Fragment max = map(raised, state.max, peak);
  Fragment correction = map(shrinkage, state.max, max);
  state = {max, state.sum * correction};
  return correction;
}

Fragment Softmax::weigh(SoftmaxState &state, const Fragment &scores) const {
  Fragment shifts = map([&](Expr max) { return shift(max); }, state.max);
  auto weight = [&](Expr score, Expr by) {
    return power(pendingScale ? fma(score, toExponent(*pendingScale), -by)
                              : score - by);
  };
  Fragment weights = map(weight, scores, shifts);
  state.sum = state.sum + reduceRows(weights, add);
  return weights;
}

SoftmaxState Softmax::total(const SoftmaxState &state) const {
  auto whole = [&](Expr sum) { return layout.reduceAcrossThreads(sum, add); };
  return {state.max, map(whole, state.sum)};
}

SoftmaxState Softmax::addSink(SoftmaxState &total, Expr sink) const {
  SoftmaxState withSink = total;
  Fragment correction = Softmax(layout, std::nullopt)
                            .update(withSink, Fragment::of(sink))
                            .correction;
  // The divisor grows, perhaps to infinity, to spare the accumulator.
  auto restore = [](Expr before, Expr after, Expr by) {
    return select(before == 0, 0, after / by);
  };
  total.sum = map(restore, total.sum, withSink.sum, correction);
  return withSink;
}

Fragment Softmax::normalize(const SoftmaxState &total,
                            const Fragment &accumulator) const {
  // An empty row's accumulator is NaN if a key that it cannot see holds one.
  auto divide = [&](Expr value, Expr sum) {
    return select(sum == 0, 0,
                  layout.fusesScale() ? value * (1 / sum) : value / sum);
  };
  return map(divide, accumulator, total.sum);
}

Fragment Softmax::logSumExp(const SoftmaxState &total) const {
  auto combine = [&](Expr max, Expr sum) {
    return select(sum == 0, kMinusInfinity, max + layout.log(sum));
  };
  return map(combine, total.max, total.sum);
}

} // namespace meshattn::kernels
