//===- Strides.h - Tensors that kernels reach through strides -------------===//
//
// A strided argument or result is a flat buffer, and a nest that copies between
// that and the dense tensor. A launch that takes strides goes past the nest,
// which is left, as a kernel, only if something else needs it.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_CONVERSION_STRIDES_H
#define MESHATTN_LIB_CONVERSION_STRIDES_H

#include "Conversion/Launch.h"

namespace meshattn {

/// Where a tensor's elements are.
struct Strided {
  static Strided dense(mlir::Value tensor);
  /// The argument that `tensor` only rearranges, or else `tensor` itself.
  static Strided sourceOf(mlir::Value tensor);
  /// Likewise, if its rows are consecutive and as aligned as dense ones.
  static Strided sourceOfRows(mlir::Value tensor);
  /// The reordering of its rows that alone reads `tensor`, or else that itself.
  static Strided targetOfRows(mlir::Value tensor);

  /// Gives a launch the strides of `[batch, tokens, heads, dim]`.
  void describeRows(Launch &launch, llvm::StringRef name) const;

  mlir::Value buffer;
  llvm::SmallVector<int64_t, 4> strides;
};

} // namespace meshattn

#endif // MESHATTN_LIB_CONVERSION_STRIDES_H
