//===- Visibility.h - Which keys a query sees -----------------------------===//
//
// Visibility is a function of the tags that travel with the tokens, so it is
// the same under every sharding and token order. Each rule is stated twice,
// side by side: on single tokens, for the mask, and on the bounds of many, so
// that most pairs of tiles need no mask at all.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_VISIBILITY_H
#define MESHATTN_LIB_KERNELS_ATTENTION_VISIBILITY_H

#include "Dialect/Tile/Builder/Tiles.h"
#include "Kernels/UserFunction.h"

namespace meshattn::kernels {

/// The index tag of a query whose results are NaN, because its position or its
/// request's length is out of range.
constexpr int32_t kInvalidIndex = -2;

/// A batch row, and a query head or one for each row of a tile.
struct Slice {
  /// As i32.
  Expr globalBatch() const;
  Expr globalHead() const;

  const Arguments &arguments;
  /// Local indices, as i64.
  Expr batch, head;
};

/// Some of a slice's queries, each paired with each of some keys.
struct Pairs : Slice {
  /// Each pair's element of `tensor`, which has the strides of the parameter
  /// `name`. What is no token gets some other pair's element.
  Address elements(const std::string &name, Pointer tensor) const;

  TokenTile queries, keys;
  /// Whether the keys stay while tiles of queries pass, or the reverse.
  bool holdsKeys = false;
};

struct Visibility {
  TileClass classify(const Slice &slice, const Bounds &queries,
                     const Bounds &keys) const;
  /// `scores`, with -inf for the pairs that are hidden.
  Expr hide(const Pairs &pairs, Expr scores) const;

  bool causal = false;
  bool window = false;
  /// Whether there is a mask tensor.
  bool tensor = false;
  std::optional<UserFunction> function;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_VISIBILITY_H
