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

#include "Kernels/UserFunction.h"
#include "Target/Scope.h"

#include <optional>

namespace meshattn::kernels {

/// The index tag of a query whose results are NaN, because its position or its
/// request's length is out of range.
constexpr int32_t kInvalidIndex = -2;

struct Tags {
  Fragment position, segment;
  /// Only where dropout or a tensor depends on it.
  Fragment index;
};

/// The queries or the keys of one batch row. Its members read memory, so they
/// may only run where `count` is not 0.
class OldTokens {
public:
  /// `side` is "q" or "kv", and `count` and `batch` are i64.
  OldTokens(const Arguments &arguments, llvm::StringRef side, Expr count,
            Expr batch);

  Expr count() const { return tokenCount; }
  /// Whether `token` is neither padding nor past the end.
  Expr isReal(Expr token) const;
  Fragment indices(const Coordinates &tokens) const;
  Fragment segments(const Coordinates &tokens) const;
  Tags tags(const Coordinates &tokens, bool withIndex = false) const;
  /// Covers `length` tokens from `first` on, which are whole runs or lie within
  /// one. They may reach past the end.
  Bounds bounds(Expr first, int64_t length) const;

private:
  Expr tokenCount;
  Pointer tagPlanes;
  Pointer runBounds;
};

/// One query head of one batch row.
struct Slice {
  /// Its global batch row and head, as i32.
  std::pair<Expr, Expr> global() const;

  const Arguments &arguments;
  const Layout &layout;
  /// Local indices, as i64.
  Expr batch, head;
};

/// A tile of a slice's queries, each paired with each of a tile of keys. One
/// side or the other may have several lanes.
struct Pairs : Slice {
  int64_t lanes() const;
  /// Visits each pair's element of `tensor`, which has the strides of the
  /// parameter `name` for batch, head, query and key. What is no token gets
  /// some other pair's element.
  void forEachElement(const std::string &name, Pointer tensor,
                      llvm::function_ref<void(unsigned row, unsigned column,
                                              int64_t lane, Pointer)>
                          visit) const;
  /// Reads those elements of the parameter `name`.
  Fragment read(const std::string &name, mlir::Type element) const;
  /// A function of (batch, head, query position, key position), after the score
  /// if there are `scores`.
  Fragment apply(const UserFunction &function,
                 const std::optional<Fragment> &scores = {}) const;
  /// A score function's results, and their derivatives by the scores.
  std::pair<Fragment, Fragment> differentiate(const UserFunction &function,
                                              const Fragment &scores) const;

  Coordinates rows;
  Tags queries, keys;
};

struct Visibility {
  bool causal = false;
  bool window = false;
  /// Whether there is a mask tensor.
  bool tensor = false;
  std::optional<UserFunction> function;

  TileClass classify(const Slice &slice, const Bounds &queries,
                     const Bounds &keys) const;
  /// A tile of i1.
  Fragment mask(const Pairs &pairs) const;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_VISIBILITY_H
