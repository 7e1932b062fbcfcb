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

#include "Target/Fragment.h"

#include <array>

namespace meshattn::kernels {

/// For one query head of one batch row.
class Dropout {
public:
  /// `batch` and `head` are local indices, as i64.
  Dropout(const Arguments &arguments, Expr batch, Expr head);

  /// A tile of i1, from the tokens' index tags. Either may be the column.
  Fragment keeps(const Fragment &queryIndices,
                 const Fragment &keyIndices) const;
  /// What the weights that are kept must be multiplied by.
  Expr scale() const { return keptScale; }

  /// Zeros what is not kept.
  static Fragment drop(const Fragment &keeps, const Fragment &values);
  /// Zeros what is not kept, and scales the rest.
  Fragment apply(const Fragment &keeps, const Fragment &values) const;

private:
  std::array<Expr, 2> key;
  /// Hashes below this unsigned i32 are dropped.
  Expr threshold;
  Expr keptScale;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_DROPOUT_H
