//===- UserFunction.h - A score or mask function, inlined -----------------===//
//
// A descriptor holds the user's function as the text of one `func.func` over
// scalars. Inlining replays its ops on a kernel's values. A result is a vector
// only if an operand is, so what depends on the key alone stays scalar.
//
// The function also runs on padding and on hidden pairs, so every op is total:
// dividing by 0 gives 0, long shifts shift everything out, and conversions to
// integers saturate.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_COMMON_USERFUNCTION_H
#define MESHATTN_LIB_KERNELS_COMMON_USERFUNCTION_H

#include "Kernels/Common/Tile.h"
#include "llvm/Support/Error.h"

#include <memory>

namespace meshattn::kernels {

/// Holds every value that an integer takes over a pair of tiles. For an i1,
/// `least` is whether it must hold and `greatest` whether it may.
struct Range {
  Expr least, greatest;
};

class UserFunction {
public:
  /// `type` is what the function's must be.
  static llvm::Expected<UserFunction> parse(llvm::StringRef text,
                                            mlir::FunctionType type);

  /// Of the text.
  uint64_t hash() const;
  Expr operator()(const Layout &layout, llvm::ArrayRef<Expr> arguments) const;
  /// For a mask function: the range of its result, by interval arithmetic. It
  /// errs wide, and knows nothing of floats or of integers' bits.
  Range range(const Layout &layout, llvm::ArrayRef<Range> arguments) const;

private:
  struct Parsed;
  std::shared_ptr<const Parsed> parsed;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_COMMON_USERFUNCTION_H
