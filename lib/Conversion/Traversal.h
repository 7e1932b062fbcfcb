//===- Traversal.h - From loops over flat buffers to launches -------------===//
//
// A nest, an insertion or a copy is a set of loops, with a stride in each for
// every buffer and counter. Here those loops are joined, ordered, tiled and
// split to suit the `map`, `column_reduce` and `row_reduce` kernels. The
// choices depend on the typical sizes alone, and suit a CPU and a GPU alike.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_CONVERSION_TRAVERSAL_H
#define MESHATTN_LIB_CONVERSION_TRAVERSAL_H

#include "Conversion/Strides.h"
#include "meshattn/Loops/Nest.h"

namespace meshattn {

struct Traversal {
  /// An argument of the function.
  struct Source {
    enum class Kind : uint8_t { Tensor, Counter, Parameter, Target };

    Kind kind;
    /// Of a tensor's elements. A counter is the place in no buffer, and a
    /// parameter is the buffer alone.
    Strided place;
  };

  /// Builds the launches in front of `origin`, and gives what the target's
  /// buffer has become. Null after a diagnostic. `function` ends in a
  /// `func.return`.
  mlir::Value launch(KernelTable &table, mlir::Operation *origin,
                     mlir::Block &function) const;
  /// Likewise for one `kernel.rows` along the last loop, which alone is
  /// reduced. It writes `targets`, in place of `target`.
  mlir::FailureOr<mlir::ValueRange>
  launchRows(KernelTable &table, mlir::Operation *origin,
             llvm::StringRef stages, llvm::ArrayRef<mlir::Block *> functions,
             llvm::ArrayRef<Strided> targets) const;
  /// Whether so many rows of this length are too few to share out whole.
  static bool splitsRows(int64_t rows, int64_t length);

  /// The first `rank` are kept, and the rest reduced.
  Shape sizes;
  unsigned rank = 0;
  loops::Combiner combiner = loops::Combiner::None;
  llvm::SmallVector<Source> sources;
  Strided target;
};

/// Makes the empty `block` a function that returns its argument.
void buildIdentity(mlir::Block &block, mlir::Location location,
                   mlir::Type element);

} // namespace meshattn

#endif // MESHATTN_LIB_CONVERSION_TRAVERSAL_H
