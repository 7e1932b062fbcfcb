//===- Unfused.h - Attention in two passes, for any head size -------------===//
//
// `scores` writes the whole matrix of scores to memory, and `mix` turns each of
// its rows into a partial. Neither holds a head's row in registers or shared
// memory, which is what limits the fused kernel. Both run ForwardHead's steps
// on tiles of one element, so they mean exactly what that kernel does.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_UNFUSED_H
#define MESHATTN_LIB_KERNELS_ATTENTION_UNFUSED_H

#include "Kernels/Descriptor.h"

namespace meshattn::kernels {

// Each returns null, after a diagnostic, if the descriptor is wrong.
std::unique_ptr<Kernel> getScores(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getMix(mlir::DictionaryAttr, ErrorEmitter);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_UNFUSED_H
