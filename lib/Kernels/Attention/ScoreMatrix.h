//===- ScoreMatrix.h - A head's scores, stored in memory ------------------===//
//
// The unfused kernels pass f32[batch, heads, queries, keys] to one another, and
// sum along its rows or its columns.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_SCOREMATRIX_H
#define MESHATTN_LIB_KERNELS_ATTENTION_SCOREMATRIX_H

#include "Target/Fragment.h"

namespace meshattn::kernels {

/// Terms are added in f32 over this many tokens, and those sums in f64, so that
/// the error does not grow with the length.
constexpr int64_t kBlockTokens = 64;

class ScoreMatrix {
public:
  /// The part of the parameter `name` for a local batch row and head.
  ScoreMatrix(const Arguments &arguments, llvm::StringRef name, Expr batch,
              Expr head);

  Pointer at(Expr query, Expr key) const {
    return first + (query * keys + key);
  }

  using Term =
      llvm::function_ref<Fragment(Expr token, const Fragment &element)>;
  /// These add up `term`, which has the shape of `zeros`, along a row or a
  /// column. It does not run where the element is `absent`, so it never has to
  /// read padding.
  Fragment sumOverKeys(Expr query, double absent, const Fragment &zeros,
                       Term term) const;
  Fragment sumOverQueries(Expr key, double absent, const Fragment &zeros,
                          Term term) const;

private:
  Expr queries, keys;
  Pointer first;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_SCOREMATRIX_H
