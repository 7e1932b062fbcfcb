//===- BackwardHead.h - The steps of attention's backward pass ------------===//
//
// The weights are recomputed from the log-sum-exp, so pairs may come in any
// order, as tiles or one at a time. A row with a large log-sum-exp is left out
// like padding: see LargeRows.cpp.
//
// Zero times NaN is NaN, so rows that must add nothing are loaded as zeros, and
// K and V as finite numbers. A query that saw an element which was not finite
// has a log-sum-exp or a delta that is not. Its weights are made NaN, which
// reaches its own gradient and those of the keys that it sees.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_BACKWARDHEAD_H
#define MESHATTN_LIB_KERNELS_ATTENTION_BACKWARDHEAD_H

#include "Kernels/Attention/Head.h"

namespace meshattn::kernels {

struct BackwardConfig : AttentionConfig {
  static BackwardConfig of(auto op) {
    return {AttentionConfig::of(op),
            op.getDeterministic(),
            op.getDlse(),
            op.getBiasGrad(),
            op.getAlibiGrad(),
            op.getWrites().value_or(nullptr)};
  }

  /// What follows the kind in a kernel's name, with its underscore.
  std::string suffix() const;
  /// The inputs and scalars of every kernel of the backward pass, and its
  /// `own` parameters, in calling order.
  std::vector<Parameter> parametersWith(llvm::ArrayRef<Parameter> own) const;

  bool deterministic = false;
  /// Whether the log-sum-exp has a cotangent.
  bool dlse = false;
  bool biasGrad = false;
  bool alibiGrad = false;
  /// If not null, dK and dV have this type, and are written and not added to.
  mlir::Type writes;
};

/// The local query heads, `[first, second)`, that read `kvHead` and are not
/// padding. There may be none, with `second` the lesser. All are i64.
std::pair<Expr, Expr> realGroup(const Arguments &arguments, Expr batch,
                                Expr kvHead);

/// The rows of some keys in the gradient "dk" or "dv".
Address keyGrads(const BackwardConfig &config, const Arguments &arguments,
                 llvm::StringRef name, Expr batch, Expr kvHead, Expr keys);

class BackwardHead : public Head {
public:
  /// If it `fuses`, weights take one FMA and `exp2`, and shifts are in base 2.
  BackwardHead(const BackwardConfig &config, const Slice &slice,
               bool fuses = false)
      : Head(config, slice), config(config), fuses(fuses) {}

  /// Whether a query's log-sum-exp is finite, but too large to give its weights
  /// the precision of the type.
  Expr isLarge(const TokenTile &query) const;

  /// What the steps need of each query's log-sum-exp and delta, as f32. They
  /// make all of its results 0 unless it `contributes`: it exists, is not
  /// padding, saw a key and is not large. It also `lendsRows` if its output and
  /// cotangents are finite.
  struct Terms {
    Expr shift, delta, lendsRows, contributes;
  };
  Terms terms(const TokenTile &queries) const;
  Expr ofQueries(llvm::StringRef name, Expr queries) const;
  /// The cotangents of the log-sum-exp, or 0 if there are none.
  Expr lseGrads(Expr queries) const;

  struct Weights {
    /// Before dropout, and what the forward pass multiplied V by.
    Expr softmax, applied;
    Scores scores;
  };
  /// From products of queries and keys. The i1 `full` says they need no mask.
  Weights weigh(const Pairs &pairs, Expr products, Expr shift, Expr full) const;
  /// Likewise, where `weight` turns each score, or -inf, into its weight.
  Weights weigh(const Pairs &pairs, Expr products,
                llvm::function_ref<Expr(Expr)> weight) const;

  struct Gradients {
    /// Of the products times `scale`, which they have yet to be multiplied by.
    Expr products;
    /// Of the bias, and of any other term added to the scores.
    Expr terms;
  };
  /// `weightGrads` are the products of dO and V.
  Gradients differentiate(const Pairs &pairs, const Weights &weights,
                          Expr weightGrads, Expr delta, Expr full) const;
  /// What each pair adds to the gradient of ALiBi's slope.
  Expr slopeGrads(const Pairs &pairs, const Gradients &grads) const;
  void addBiasGrads(const Pairs &pairs, Expr grads) const;

  Address q(Expr queries) const;
  Address dout(Expr queries) const;
  Address dq(Expr queries) const;

private:
  /// The greatest magnitude of a log-sum-exp that is not large.
  double lseLimit() const;

  const BackwardConfig &config;
  bool fuses;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_BACKWARDHEAD_H
