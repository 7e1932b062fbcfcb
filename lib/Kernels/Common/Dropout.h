//===- Dropout.h - Which weights are dropped ------------------------------===//
//
// A pair's fate is a hash, Threefry-2x32 with 13 rounds, of the seed and of its
// global batch row, head, query and key. So every mesh, target and tiling drops
// the same weights, and the backward pass finds them again with no stored mask.
// Threefry needs no wide multiply, which vector units lack.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_COMMON_DROPOUT_H
#define MESHATTN_LIB_KERNELS_COMMON_DROPOUT_H

#include "Kernels/Common/Tile.h"

#include <array>

namespace meshattn::kernels {

/// For one query head of one batch row.
class Dropout {
public:
  /// `batch` and `head` are local indices, as i64.
  Dropout(const Arguments &arguments, Expr batch, Expr head);

  /// A tile of i1, from the tokens' index tags. Either may be the column.
  Tile keeps(const Tile &queryIndices, const Tile &keyIndices) const;
  /// What the weights that are kept must be multiplied by.
  Expr scale() const { return keptScale; }

  /// Zeros what is not kept.
  static Tile drop(const Tile &keeps, const Tile &values);
  /// Zeros what is not kept, and scales the rest.
  Tile apply(const Tile &keeps, const Tile &values) const;

private:
  std::array<Expr, 2> key;
  /// Hashes below this unsigned i32 are dropped.
  Expr threshold;
  Expr keptScale;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_COMMON_DROPOUT_H
