//===- Nests.h - The gradients of a loop nest -----------------------------===//

#ifndef MESHATTN_LIB_AUTODIFF_NESTS_H
#define MESHATTN_LIB_AUTODIFF_NESTS_H

#include "meshattn/Loops/Nest.h"

namespace meshattn::autodiff {

/// The cotangent of each of `inputs`, from that of the nest's result; null
/// where it is zero. `primal` gives the value by which the new ops read a
/// tensor. Fails after a diagnostic.
mlir::FailureOr<llvm::SmallVector<mlir::Value>>
pullBack(mlir::OpBuilder &builder, const loops::Nest &nest,
         llvm::ArrayRef<loops::Nest::Input> inputs, mlir::Value cotangent,
         llvm::function_ref<mlir::Value(mlir::Value)> primal);

} // namespace meshattn::autodiff

#endif // MESHATTN_LIB_AUTODIFF_NESTS_H
