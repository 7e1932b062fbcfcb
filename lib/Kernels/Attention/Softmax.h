//===- Softmax.h - The online softmax -------------------------------------===//
//
// Each row keeps the greatest score so far, and the sums of exp(score - max)
// and of exp(score - max) * v. A block of keys raises the maximum, which
// shrinks both sums by one factor, and then adds its own terms. A row that has
// seen no key has a maximum of -inf, and no finite number ever stands for it.
//
// A target whose block of scores fits in registers calls `update`. One that
// passes over it in pieces calls the three steps that `update` is made of.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_SOFTMAX_H
#define MESHATTN_LIB_KERNELS_ATTENTION_SOFTMAX_H

#include "Target/Fragment.h"

#include <limits>
#include <optional>

namespace meshattn::kernels {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

/// A value for each row. Until `Softmax::total`, `sum` is this thread's share.
struct SoftmaxState {
  Fragment max, sum;

  /// To carry the state through a loop or a branch, as for a Fragment.
  Exprs values() const;
  SoftmaxState with(llvm::ArrayRef<Expr> values) const;
};

class Softmax {
public:
  /// `pendingScale` is a positive f32 that scores have yet to be multiplied by.
  /// There can be one only if the layout fuses the scale.
  Softmax(const Layout &layout, std::optional<Expr> pendingScale)
      : layout(layout), pendingScale(pendingScale) {}

  struct Update {
    /// exp(score - max), to multiply the values by.
    Fragment weights;
    /// For each row, what to multiply its accumulator by first.
    Fragment correction;
  };
  Update update(SoftmaxState &state, const Fragment &scores) const;

  /// The greatest score of each row that this thread holds, or `earlier`.
  Fragment peak(const Fragment &scores,
                const std::optional<Fragment> &earlier = {}) const;
  /// The greatest of `count` scores of one row, which `score` gives in turn.
  Fragment peak(Expr count, llvm::function_ref<Fragment(Expr)> score) const;
  /// Raises the maximum to a block's peak, and returns the correction.
  Fragment raise(SoftmaxState &state, const Fragment &peak) const;
  /// Returns the weights of some of the block's scores, and adds them to `sum`.
  Fragment weigh(SoftmaxState &state, const Fragment &scores) const;

  /// Adds up the threads' shares. What follows takes the result.
  SoftmaxState total(const SoftmaxState &state) const;
  /// Adds a key that has no value. Returns the state for `logSumExp`, and
  /// leaves in `total` that for `normalize`.
  SoftmaxState addSink(SoftmaxState &total, Expr sink) const;
  Fragment normalize(const SoftmaxState &total,
                     const Fragment &accumulator) const;
  Fragment logSumExp(const SoftmaxState &total) const;

private:
  /// Exponents are in base 2 if a scale is pending, and otherwise natural.
  Expr toExponent(Expr score) const;
  Expr power(Expr exponent) const;
  /// What is subtracted from a row's exponents.
  Expr shift(Expr max) const;

  const Layout &layout;
  std::optional<Expr> pendingScale;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_SOFTMAX_H
