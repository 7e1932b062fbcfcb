//===- Ranges.h - Interval arithmetic on a mask function ------------------===//
//
// From the bounds of two tiles' positions, this finds whether a mask function
// must or may hold for their pairs. It errs wide, and knows nothing of floats
// or of integers' bits.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_RANGES_H
#define MESHATTN_LIB_KERNELS_ATTENTION_RANGES_H

#include "Dialect/Tile/Builder/Emit.h"

namespace meshattn::kernels {

/// Holds every value that an integer takes over a pair of tiles. For an i1,
/// `least` is whether it must hold and `greatest` whether it may.
struct Range {
  Expr least, greatest;
};

/// The range of a function's result, from those of its arguments.
Range rangeOf(mlir::Block &function, llvm::ArrayRef<Range> arguments);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_RANGES_H
