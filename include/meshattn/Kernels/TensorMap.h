//===- TensorMap.h - A buffer as the tensor memory accelerator sees it ----===//
//
// A kernel says how it views a buffer, the artifact keeps the numbers, and the
// runtime has the driver encode them once it knows the buffer's address.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_KERNELS_TENSORMAP_H
#define MESHATTN_KERNELS_TENSORMAP_H

#include "mlir/IR/Types.h"

#include <string>

namespace meshattn::kernels {

/// A load gives zeros, and a store does nothing, outside the sizes.
struct TensorMap {
  struct Dimension {
    int64_t size;
    /// In elements. The first dimension's is 1.
    int64_t stride;
    /// How many items one copy moves.
    int64_t box;
  };

  /// Whether the hardware can take its sizes and strides.
  bool isAddressable() const;

  /// The name of the kernel's parameter that it views.
  std::string buffer;
  mlir::Type element;
  /// Innermost first, as a copy's coordinates are.
  llvm::SmallVector<Dimension, 5> dimensions;
  /// The span that shared memory is swizzled over: 0, 32, 64 or 128 bytes.
  unsigned swizzleBytes = 0;
};

} // namespace meshattn::kernels

#endif // MESHATTN_KERNELS_TENSORMAP_H
