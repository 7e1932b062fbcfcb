//===- UserFunction.h - A score, a mask or a loop's term ------------------===//
//
// Each is a region of a declaration, with one block of scalar ops.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_USERFUNCTION_H
#define MESHATTN_LIB_KERNELS_USERFUNCTION_H

#include "Dialect/Tile/Builder/Emit.h"

namespace meshattn::kernels {

/// As printed without locations, whatever the command line's flags are.
std::string canonicalText(mlir::Operation *op);

/// Checks the region of this `name`. Without a `type`, it may have any.
mlir::LogicalResult verifyFunction(mlir::Region &function, llvm::StringRef name,
                                   mlir::FunctionType type = {},
                                   bool needsDerivative = false);

/// Of its text as a `func.func`, which this prints.
uint64_t hashFunction(mlir::Region &function);

/// A `tile.apply` of it. A score function may also give its derivative by the
/// first argument, which may be anything where the value is infinite or NaN.
Exprs inlineFunction(Emitter &emit, mlir::Region &function,
                     llvm::ArrayRef<Expr> arguments, bool withSlope = false);

/// Holds every value that an integer takes over a pair of tiles. For an i1,
/// `least` is whether it must hold and `greatest` whether it may.
struct Range {
  Expr least, greatest;
};

/// The range of a function's result, from those of its arguments. It errs wide,
/// and knows nothing of floats or of integers' bits.
Range rangeOf(mlir::Region &function, llvm::ArrayRef<Range> arguments);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_USERFUNCTION_H
