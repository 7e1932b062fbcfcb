//===- Copies.h - Kernels that move tokens and heads ----------------------===//
//
// These put tensors in the form that a collective sends, and back. `unpack` is
// the inverse of `pack`, and `fold` the transpose of `spread`.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_MOVEMENT_COPIES_H
#define MESHATTN_LIB_KERNELS_MOVEMENT_COPIES_H

#include "Kernels/Descriptor.h"

namespace meshattn::kernels {

// Each returns null, after a diagnostic, if the descriptor is wrong.
std::unique_ptr<Kernel> getPack(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getUnpack(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getSpread(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getFold(mlir::DictionaryAttr, ErrorEmitter);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_MOVEMENT_COPIES_H
