//===- Scalar.h - Reverse-mode derivatives of scalar code -----------------===//
//
// Differentiates straight-line arith and math ops on floats of any type, such
// as a score function or the body of a linalg.generic. The derivative is more
// ops of those two dialects, which reuse the values that the code computed.
//
// Nothing comes back through the operand that a select, a maximum or a minimum
// did not take, not even NaN: `x > 0 ? sqrt(x) : 0` has slope 0 at -1. Equal
// operands of a maximum or minimum get half each, and `|x|` has slope 0 at 0.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_AUTODIFF_SCALAR_H
#define MESHATTN_AUTODIFF_SCALAR_H

#include "mlir/IR/Builders.h"

namespace meshattn::autodiff {

/// Builds the cotangent of each of `inputs` from those of `outputs`, which are
/// all floats. The code between them is what precedes the insertion point in
/// its block, and any other value is a constant.
///
/// Fails, with an error on the op, if one that has no rule lies on a path from
/// an input to an output. The block may then have gained unused ops.
mlir::FailureOr<llvm::SmallVector<mlir::Value>>
pullBack(mlir::OpBuilder &builder, mlir::ValueRange inputs,
         mlir::ValueRange outputs, mlir::ValueRange cotangents);

} // namespace meshattn::autodiff

#endif // MESHATTN_AUTODIFF_SCALAR_H
