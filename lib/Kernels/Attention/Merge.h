//===- Merge.h - From partial results to attention's output ---------------===//
//
// Partials over disjoint keys add up once they share a maximum. Bringing one
// to the greatest of them is the step that the online softmax takes for each
// block of keys.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_MERGE_H
#define MESHATTN_LIB_KERNELS_ATTENTION_MERGE_H

#include "Kernels/Descriptor.h"

namespace meshattn::kernels {

/// Returns null, after a diagnostic, if the descriptor is wrong.
std::unique_ptr<Kernel> getMerge(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getPartialPack(mlir::DictionaryAttr, ErrorEmitter);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_MERGE_H
