//===- Combine.h - The arithmetic of a reducing collective ----------------===//

#ifndef MESHATTN_LIB_KERNELS_MOVEMENT_COMBINE_H
#define MESHATTN_LIB_KERNELS_MOVEMENT_COMBINE_H

#include "Kernels/Descriptor.h"

namespace meshattn::kernels {

/// Returns null, after a diagnostic, if the descriptor is wrong.
std::unique_ptr<Kernel> getCombine(mlir::DictionaryAttr, ErrorEmitter);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_MOVEMENT_COMBINE_H
