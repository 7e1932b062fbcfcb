//===- UnfusedBackward.h - Gradients, a pair at a time --------------------===//
//
// `score_grads` writes the weights and the gradients of the scores to memory,
// and `query_grads` and `key_grads` multiply them out, at any head size.
// `bias_grad` gives each element of the bias one owner, which adds up the pairs
// that share it in a fixed order.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_UNFUSEDBACKWARD_H
#define MESHATTN_LIB_KERNELS_ATTENTION_UNFUSEDBACKWARD_H

#include "Kernels/Descriptor.h"

namespace meshattn::kernels {

// Each returns null, after a diagnostic, if the descriptor is wrong.
std::unique_ptr<Kernel> getBiasGrad(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getScoreGrads(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getQueryGrads(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getKeyGrads(mlir::DictionaryAttr, ErrorEmitter);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_UNFUSEDBACKWARD_H
