//===- Simple.h - Kernels that place, describe and fold tensors -----------===//
//
// docs/kernel-abi.md says what each computes. Each is written once, as a
// ParallelKernel, for every target.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_COMMON_SIMPLE_H
#define MESHATTN_LIB_KERNELS_COMMON_SIMPLE_H

#include "meshattn/Kernels/Kernel.h"

namespace meshattn::kernels {

using ErrorEmitter = llvm::function_ref<mlir::InFlightDiagnostic()>;

/// A boolean entry that is false if absent. Fails after a diagnostic.
std::optional<bool> readOption(mlir::DictionaryAttr descriptor,
                               llvm::StringRef name, ErrorEmitter emitError);

// Each returns null, after a diagnostic, if the descriptor is wrong.
std::unique_ptr<Kernel> getTags(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getBounds(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getPack(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getUnpack(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getSpread(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getCombine(mlir::DictionaryAttr, ErrorEmitter);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_COMMON_SIMPLE_H
