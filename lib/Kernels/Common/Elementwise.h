//===- Elementwise.h - Kernels that treat each element alone --------------===//
//
// `combine` is the arithmetic of a reducing collective, and `elementwise`
// applies any function of floats.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_COMMON_ELEMENTWISE_H
#define MESHATTN_LIB_KERNELS_COMMON_ELEMENTWISE_H

#include "Kernels/Common/Descriptor.h"

namespace meshattn::kernels {

// Each returns null, after a diagnostic, if the descriptor is wrong.
std::unique_ptr<Kernel> getCombine(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getElementwise(mlir::DictionaryAttr, ErrorEmitter);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_COMMON_ELEMENTWISE_H
