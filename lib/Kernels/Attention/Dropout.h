//===- Dropout.h - Which weights are dropped ------------------------------===//
//
// A pair's fate is a hash, Threefry-2x32 with 13 rounds, of the seed and of its
// global batch row, head, query and key. So every mesh, target and tiling drops
// the same weights, and the backward pass finds them again with no stored mask.
// Threefry needs no wide multiply, which vector units lack.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_DROPOUT_H
#define MESHATTN_LIB_KERNELS_ATTENTION_DROPOUT_H

#include "Kernels/Attention/Visibility.h"

namespace meshattn::kernels {

class Dropout {
public:
  explicit Dropout(const Slice &slice);

  /// Zeros the weights that are dropped, and scales the rest.
  Expr apply(const Pairs &pairs, Expr weights) const;

private:
  Exprs key;
  /// Hashes below this unsigned i32 are dropped.
  Expr threshold;
  Expr keptScale;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_DROPOUT_H
