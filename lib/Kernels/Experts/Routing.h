//===- Routing.h - Kernels that route tokens to experts -------------------===//
//
// `top_k` makes each token's choices, and `admit` drops those over an expert's
// capacity. `count_choices` and `place_choices` are a stable counting sort of
// them into rows, and `sum_rows` adds a token's rows up again. Every output has
// one owner and nothing is atomic, so runs are bit-equal.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_EXPERTS_ROUTING_H
#define MESHATTN_LIB_KERNELS_EXPERTS_ROUTING_H

#include "Kernels/Descriptor.h"

namespace meshattn::kernels {

// Each returns null, after a diagnostic, if the descriptor is wrong.
std::unique_ptr<Kernel> getTopK(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getAdmit(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getCountChoices(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getPlaceChoices(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getSumRows(mlir::DictionaryAttr, ErrorEmitter);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_EXPERTS_ROUTING_H
