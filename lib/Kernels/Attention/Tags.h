//===- Tags.h - Kernels that describe tokens ------------------------------===//
//
// `tags` says what each token of a piece is, and `bounds` sums that up for each
// run of tokens. Visibility reads both.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_TAGS_H
#define MESHATTN_LIB_KERNELS_ATTENTION_TAGS_H

#include "Kernels/Descriptor.h"

namespace meshattn::kernels {

// Each returns null, after a diagnostic, if the descriptor is wrong.
std::unique_ptr<Kernel> getTags(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getBounds(mlir::DictionaryAttr, ErrorEmitter);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_TAGS_H
