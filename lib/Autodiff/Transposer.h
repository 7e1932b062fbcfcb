//===- Transposer.h - Reverse mode on straight-line tensor code -----------===//

#ifndef MESHATTN_LIB_AUTODIFF_TRANSPOSER_H
#define MESHATTN_LIB_AUTODIFF_TRANSPOSER_H

#include "mlir/IR/Builders.h"

namespace meshattn::autodiff {

bool isFloat(mlir::Value value);

/// Builds the gradients of `inputs` in front of the terminator of `block`, from
/// a cotangent for each float value that it returns. Fails after a diagnostic.
mlir::FailureOr<llvm::SmallVector<mlir::Value>>
transpose(mlir::Block &block, mlir::ValueRange inputs,
          mlir::ValueRange cotangents);

} // namespace meshattn::autodiff

#endif // MESHATTN_LIB_AUTODIFF_TRANSPOSER_H
