//===- Importer.h - Copying scalar code into a nest -----------------------===//

#ifndef MESHATTN_LIB_LOOPS_IMPORTER_H
#define MESHATTN_LIB_LOOPS_IMPORTER_H

#include "meshattn/Loops/Nest.h"
#include "mlir/IR/IRMapping.h"

namespace meshattn::loops {

/// It takes along the scalars that the code uses from outside.
class Importer {
public:
  /// `loops` gives the source's loops in terms of the nest's.
  Importer(NestBuilder &nest, mlir::AffineMap loops)
      : nest(nest), loops(loops) {}

  /// Null if it depends on something that a nest cannot hold.
  mlir::Value import(mlir::Value root);

  /// Whether the op that gives `value` is copied, and not read.
  static bool isComputed(mlir::Value value);

  mlir::IRMapping mapping;

private:
  NestBuilder &nest;
  mlir::AffineMap loops;
};

} // namespace meshattn::loops

#endif // MESHATTN_LIB_LOOPS_IMPORTER_H
