//===- UserFunction.h - A function from a descriptor, inlined -------------===//
//
// A descriptor holds a score, a mask or a loop's term as the text of one
// `func.func` over scalars. Inlining replays its ops on a kernel's values. A
// result is a vector only if an operand is, so what depends on the key alone
// stays scalar.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_USERFUNCTION_H
#define MESHATTN_LIB_KERNELS_USERFUNCTION_H

#include "Kernels/Attention/Ranges.h"
#include "llvm/Support/Error.h"

#include <memory>

namespace meshattn::kernels {

class UserFunction {
public:
  /// `type` is what the function's must be. Without it, any with one result
  /// will do.
  static llvm::Expected<UserFunction> parse(llvm::StringRef text,
                                            mlir::FunctionType type = {});

  /// Of the text.
  uint64_t hash() const;
  mlir::FunctionType type(mlir::MLIRContext *context) const;

  Expr evaluate(Emitter &emit, const Layout &layout,
                llvm::ArrayRef<Expr> arguments) const;
  /// For a function that has arguments.
  Expr operator()(const Layout &layout, llvm::ArrayRef<Expr> arguments) const {
    return evaluate(arguments.front().emitter(), layout, arguments);
  }

  /// Both have the lanes of the widest argument.
  struct Differential {
    Expr value, derivative;
  };
  /// For a score function: also its derivative by the first argument. That may
  /// be anything where the value is infinite or NaN.
  Differential differentiate(const Layout &layout,
                             llvm::ArrayRef<Expr> arguments) const;

  /// For a mask function: the range of its result.
  Range range(const Layout &layout, llvm::ArrayRef<Range> arguments) const;

private:
  struct Parsed;
  static llvm::Expected<UserFunction> parseAnew(llvm::StringRef text,
                                                mlir::FunctionType type);

  std::shared_ptr<const Parsed> parsed;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_USERFUNCTION_H
