//===- Head.h - One head's tokens, rows and scores ------------------------===//
//
// What the forward and the backward pass share: where a head's rows are, which
// tiles it skips, and the terms of a score. The backward pass thus recomputes
// exactly the scores that the forward pass saw.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_HEAD_H
#define MESHATTN_LIB_KERNELS_ATTENTION_HEAD_H

#include "Kernels/Attention/AttentionConfig.h"
#include "Kernels/Attention/Dropout.h"

namespace meshattn::kernels {

/// The element of `alibi_slopes` or `sinks` for local query heads.
Expr perHead(const Arguments &arguments, llvm::StringRef name, Expr head);

/// The tokens of a batch row. `side` is "q" or "kv".
Expr tokensOf(const Arguments &arguments, llvm::StringRef side, Expr batch);

/// The local KV head that a local query head reads. Both are i64.
Expr kvHeadOf(const Arguments &arguments, Expr head);

/// The rows of `tokens` in one head of the tensor `name`, whose strides are
/// named for `strides`.
Address stridedRows(const Arguments &arguments, llvm::StringRef name,
                    const std::string &strides, mlir::Type element, Expr batch,
                    Expr head, Expr tokens);
/// Likewise in a dense `[batch, count, heads, size]`.
Address denseRows(Pointer tensor, std::array<Expr, 3> place, Expr count,
                  Expr heads, int64_t size);

class Head : public Slice {
public:
  Head(const AttentionConfig &config, const Slice &slice);

  TileClass classify(const Bounds &queryBounds, const Bounds &keyBounds) const {
    return shared.visibility.classify(*this, queryBounds, keyBounds);
  }
  /// Some tokens' elements of an `f32[batch, heads, count]`.
  Address statistic(llvm::StringRef name, Expr tokens, Expr count) const;

  /// Scores, and where asked for and there are such, the derivatives of the
  /// softcap and of the score function.
  struct Scores {
    Expr values, capSlopes = {}, functionSlopes = {};
  };
  /// From products of queries and keys, before the mask.
  Scores score(const Pairs &pairs, Expr products,
               bool withSlopes = false) const;
  /// What ALiBi's slope multiplies.
  Expr distances(const Pairs &pairs) const;
  /// `scores` if the i1 `full` holds. Otherwise what `unmasked` gives, or
  /// `scores` if it is null, with -inf for hidden pairs.
  Expr hide(const Pairs &pairs, Expr scores, Expr full,
            llvm::function_ref<Expr()> unmasked = nullptr) const;
  /// The weights after any dropout.
  Expr drop(const Pairs &pairs, Expr weights) const {
    return dropout ? dropout->apply(pairs, weights) : weights;
  }

  /// An f32.
  Expr scale;

private:
  const AttentionConfig &shared;
  /// The softcap, the scale over it and ALiBi's slope, where there are such.
  Expr cap, capScale, slope;
  std::optional<Dropout> dropout;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_HEAD_H
