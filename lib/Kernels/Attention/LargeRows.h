//===- LargeRows.h - Gradients of rows with a large log-sum-exp -----------===//
//
// `exp(score - lse)` is off by the rounding of `lse`, which at -1e9 is all of
// the row's sum. So the fused kernels leave out the rows that are
// `BackwardHead::isLarge`. `row_totals` adds those up again, and
// `large_row_grads` adds their gradients to the others'.
//
// Both work a pair at a time with the same arithmetic, so a row's weights sum
// to 1 and its delta fits them, however its scores were rounded. Where no row
// is large, they only read the log-sum-exp.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_LARGEROWS_H
#define MESHATTN_LIB_KERNELS_ATTENTION_LARGEROWS_H

#include "Kernels/Descriptor.h"

namespace meshattn::kernels {

// Each returns null, after a diagnostic, if the descriptor is wrong.
std::unique_ptr<Kernel> getRowTotals(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getLargeRowGrads(mlir::DictionaryAttr, ErrorEmitter);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_LARGEROWS_H
