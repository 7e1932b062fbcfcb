//===- UserFunction.h - A declaration's function, inlined -----------------===//
//
// A view of a score, a mask or a loop's term: one block of scalar ops. Inlining
// replays them on a kernel's values. A result is a vector only if an operand
// is, so what depends on the key alone stays scalar.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_USERFUNCTION_H
#define MESHATTN_LIB_KERNELS_USERFUNCTION_H

#include "Kernels/Attention/Ranges.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace meshattn::kernels {

/// As printed without locations, whatever the command line's flags are.
std::string canonicalText(mlir::Operation *op);

class UserFunction {
public:
  UserFunction() = default;
  explicit UserFunction(mlir::Region &region) : block(&region.front()) {}

  /// Checks the declaration's region of this `name`. Without a `type`, it may
  /// have any.
  static mlir::LogicalResult verify(mlir::Region &region, llvm::StringRef name,
                                    mlir::FunctionType type = {},
                                    bool needsDerivative = false);

  mlir::Block &body() const { return *block; }
  mlir::Value result() const { return block->back().getOperand(0); }
  /// Of its text as a `func.func`, which this prints.
  uint64_t hash() const;
  /// A copy that returns the result, and its derivative by the first argument.
  /// Null after a diagnostic.
  mlir::OwningOpRef<mlir::func::FuncOp> withDerivative() const;

  /// A `tile.apply` of it. A score function may also give its derivative by the
  /// first argument, which may be anything where the value is infinite or NaN.
  Exprs apply(llvm::ArrayRef<Expr> arguments, bool withSlope = false) const;
  Expr operator()(llvm::ArrayRef<Expr> arguments) const {
    return apply(arguments).front();
  }

private:
  mlir::OwningOpRef<mlir::func::FuncOp> copy() const;

  mlir::Block *block = nullptr;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_USERFUNCTION_H
