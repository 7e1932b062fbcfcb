//===- Append.h - Adding tokens to a cache --------------------------------===//
//
// `advance` decides for all the requests at once whether the new tokens fit,
// and gives the new lengths. `append` then writes those that fall here.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_CACHE_APPEND_H
#define MESHATTN_LIB_KERNELS_CACHE_APPEND_H

#include "Kernels/Descriptor.h"

namespace meshattn::kernels {

/// These return null, after a diagnostic, if the descriptor is wrong.
std::unique_ptr<Kernel> getAdvance(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getAppend(mlir::DictionaryAttr, ErrorEmitter);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_CACHE_APPEND_H
