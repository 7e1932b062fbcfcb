//===- Term.h - A nest's term, as a kernel takes it -----------------------===//

#ifndef MESHATTN_LIB_CONVERSION_TERM_H
#define MESHATTN_LIB_CONVERSION_TERM_H

#include "Conversion/Traversal.h"

namespace meshattn {

/// A function in which an index is an i64, and the sources of its arguments.
struct Term {
  explicit Term(const loops::Nest &nest);

  mlir::Block function;
  llvm::SmallVector<Traversal::Source> sources;
};

mlir::Value beforeReshapes(mlir::Value tensor);

} // namespace meshattn

#endif // MESHATTN_LIB_CONVERSION_TERM_H
