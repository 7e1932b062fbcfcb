//===- Traversal.h - From loops over flat buffers to launches -------------===//
//
// A nest, an insertion or a copy is a set of loops, with a stride in each for
// every buffer and counter. Here those loops are joined, ordered, tiled and
// split to suit the `map`, `column_reduce` and `row_reduce` kernels. The
// choices depend on sizes alone, and suit a CPU and a GPU alike.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_CONVERSION_TRAVERSAL_H
#define MESHATTN_LIB_CONVERSION_TRAVERSAL_H

#include "Conversion/Launch.h"
#include "meshattn/Loops/Nest.h"

namespace meshattn {

/// The place, in elements, that `map` names in a row-major tensor.
loops::LinearIndex flatten(mlir::AffineMap map, mlir::Type tensor);

struct Traversal {
  /// An argument of the function.
  struct Source {
    enum class Kind : uint8_t { Tensor, Counter, Parameter, Target };

    Kind kind;
    /// A tensor, or a parameter's index.
    mlir::Value value;
    /// An element's place, or a counter's value.
    loops::LinearIndex index;
  };

  /// Builds the launches in front of `origin`, and gives what `destination`
  /// has become. Null after a diagnostic. `function` ends in a `func.return`.
  mlir::Value launch(KernelTable &table, mlir::Operation *origin,
                     mlir::Block &function, mlir::Value destination) const;

  /// None is 0. The first `rank` are kept, and the rest reduced.
  llvm::SmallVector<int64_t> sizes;
  unsigned rank = 0;
  loops::Combiner combiner = loops::Combiner::None;
  llvm::SmallVector<Source> sources;
  loops::LinearIndex target;
};

/// Makes the empty `block` a function that returns its argument.
void buildIdentity(mlir::Block &block, mlir::Location location,
                   mlir::Type element);

} // namespace meshattn

#endif // MESHATTN_LIB_CONVERSION_TRAVERSAL_H
