//===- Backward.h - Attention's backward pass, less its schedule ----------===//
//
// The weights are recomputed from the log-sum-exp, so pairs of tiles may come
// in any order. A target owns the loops, the five matrix products and the
// movement of rows, and runs:
//
//   for each head h in BackwardHead::group(arguments, batch, kvHead):
//     BackwardHead head(config, arguments, layout, batch, h);
//     for each pair of tiles that head.classify finds visible:
//       terms = head.terms(rows);
//       weights = head.weigh(dot(q, k), terms.shift, rows, tags, pair.full);
//       dv += dot(transpose(weights.applied), dout);
//       grads = head.differentiate(weights, dot(dout, v), terms.delta);
//       dk += dot(transpose(grads.products), q) * head.scale;
//       dq += dot(grads.products, k) * head.scale;
//
// A Fragment's rows are always queries. A target that computes the transposed
// scores passes `Fragment::transposed`, which emits nothing, and vector lanes
// may run along either side.
//
// A row with a large log-sum-exp is left out like padding: see LargeRows.h.
//
// Zero times NaN is NaN, so the target must zero each row of K and V that is
// not `keys.isReal`, and each row of Q and dO that is not `lendsRows`. It must
// also `capNonFinite` in its copy of K and V. A query that saw such an element
// has a log-sum-exp or a delta that is not finite. Its weights are made NaN,
// which reaches its own gradient and those of the keys that it sees.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_BACKWARD_H
#define MESHATTN_LIB_KERNELS_ATTENTION_BACKWARD_H

#include "Kernels/Attention/BackwardConfig.h"
#include "Kernels/Attention/Head.h"

namespace meshattn::kernels {

/// The steps for one query head of one batch row.
class BackwardHead : public AttentionHead {
public:
  /// `batch` and `head` are local indices, as i64.
  BackwardHead(const BackwardConfig &config, const Arguments &arguments,
               const Layout &layout, Expr batch, Expr head);

  /// The local query heads, `[first, second)`, that read `kvHead` and are not
  /// padding. There may be none, with `second` the lesser. All are i64.
  static std::pair<Expr, Expr> group(const Arguments &arguments, Expr batch,
                                     Expr kvHead);
  /// Whether neither the head nor its batch row is padding.
  Expr isReal() const;
  /// Whether a query exists, is not padding, saw a key and is not large.
  Expr contributes(Expr query) const;
  /// Whether it contributes, and its output and cotangents are finite.
  Expr lendsRows(Expr query) const;
  /// Whether a query's log-sum-exp is finite, but too large to give its weights
  /// the precision of the type.
  Expr isLarge(Expr query) const;

  /// What the steps need of each query's log-sum-exp and delta, as f32. They
  /// make all of a query's results 0 unless it `contributes`.
  struct Terms {
    Fragment shift, delta;
  };
  Terms terms(const Coordinates &rows) const;
  /// The cotangents of the log-sum-exp, or 0 if there are none.
  Fragment lseGrads(const Coordinates &rows) const;
  using AttentionHead::statistic;

  struct Weights {
    /// What the forward pass multiplied V by, after any dropout.
    Fragment applied;
    /// For `differentiate`: the weights before dropout, and the derivatives of
    /// the score function and of the softcap, where there are such.
    Fragment softmax, functionSlopes, capSlopes;
    /// As given to `weigh`.
    Coordinates rows;
    Expr full;
  };
  /// From products of queries and keys. `full` is an i1 that holds only if
  /// `classify` said so of tiles that contain this one.
  Weights weigh(const Fragment &products, const Fragment &shift,
                const Coordinates &rows, TagSource tags, Expr full) const;
  /// Likewise, where `weight` turns each score, or -inf, into its weight.
  Weights weigh(const Fragment &products, llvm::function_ref<Expr(Expr)> weight,
                const Coordinates &rows, TagSource tags) const;

  struct Gradients {
    /// Of the products times `scale`, which the target has yet to multiply by.
    Fragment products;
    /// Of the bias, and of any other term added to the scores.
    Fragment terms;
  };
  /// `weightGrads` are the products of dO and V.
  Gradients differentiate(const Weights &weights, const Fragment &weightGrads,
                          const Fragment &delta) const;

  /// What each pair adds to the gradient of ALiBi's slope.
  Fragment slopeGrads(const Gradients &grads, const Coordinates &rows,
                      TagSource tags) const;
  /// Calls `add(element of dbias, f32)` for each pair whose gradient is not 0,
  /// which leaves out all that is no token.
  void addBiasGrads(const Gradients &grads, const Coordinates &rows,
                    TagSource tags,
                    llvm::function_ref<void(Pointer, Expr)> add) const;
  /// An i1: whether several pairs of a launch have one element of the bias.
  Expr sharesBias() const;

  Rows dout;
  /// These look up their parameter when called. `dslopes` has an element for
  /// each key.
  Rows dq() const;
  Rows dk() const;
  Rows dv() const;
  Pointer dslopes() const;

private:
  /// The greatest magnitude of a log-sum-exp that is not large.
  double lseLimit() const;
  /// The scores before the mask. Leaves their derivatives in `weights`.
  Fragment score(const Fragment &products, Weights &weights,
                 TagSource tags) const;
  /// A score that has all of its row's weight has that row's `dlse`, or 0, as
  /// its gradient.
  Fragment settleLoneKeys(const Fragment &grads, const Weights &weights) const;

  const BackwardConfig &config;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_BACKWARD_H
