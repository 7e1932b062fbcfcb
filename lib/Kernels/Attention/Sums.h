//===- Sums.h - The sums around the backward pass -------------------------===//
//
// `delta` gives each query the term that the softmax's derivative takes from
// all of its scores, and `head_sums` finishes the gradients that have one
// element for each head. Both add in a fixed order.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_SUMS_H
#define MESHATTN_LIB_KERNELS_ATTENTION_SUMS_H

#include "Kernels/Descriptor.h"

namespace meshattn::kernels {

// Each returns null, after a diagnostic, if the descriptor is wrong.
std::unique_ptr<Kernel> getDelta(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getHeadSums(mlir::DictionaryAttr, ErrorEmitter);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_SUMS_H
