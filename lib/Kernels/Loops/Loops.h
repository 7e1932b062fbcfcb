//===- Loops.h - Kernels that map and reduce ------------------------------===//
//
//   target[kept...] = combine over reduced... of function(in0[...], in1[...])
//
// Every place in memory is linear in the loops. One loop, the vector loop, goes
// across a CPU's lanes and a GPU's neighbouring threads:
//
//   map             the last kept loop, and nothing is reduced
//   column_reduce   the last kept loop, so each lane has a total of its own
//   row_reduce      the last reduced loop, so lanes are combined at the end
//
// The order of a reduction depends only on the sizes, so runs are bit-equal.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_LOOPS_LOOPS_H
#define MESHATTN_LIB_KERNELS_LOOPS_LOOPS_H

#include "Kernels/Descriptor.h"

namespace meshattn::kernels {

/// Returns null, after a diagnostic, if the descriptor is wrong.
std::unique_ptr<Kernel> getLoops(mlir::DictionaryAttr, ErrorEmitter);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_LOOPS_LOOPS_H
