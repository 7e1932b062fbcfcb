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
Expr weightOf(Expr score, Expr max, Expr scale = {}, bool fused = false);

/// The maxima and sums of some rows, or of one.
struct Softmax {
  /// Takes in a tile of `scores`, which have yet to be multiplied by any
  /// positive `scale`. Returns their weights, and what to multiply each row's
  /// accumulator by.
  std::pair<Expr, Expr> update(Expr scores, Expr scale);

  /// Ends the rows, after a key that has no value if there is a `sink`. Returns
  /// their log-sum-exp, and leaves in `sum` what `normalize` divides by.
  Expr finish(Expr sink = {});
  /// An output of a 16-bit `type` is multiplied by the reciprocal.
  Expr normalize(Expr accumulator, mlir::Type type) const;

  Expr max, sum;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_SOFTMAX_H
