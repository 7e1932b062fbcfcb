//===- RowGroup.h - Nests that go over the same rows, as one launch -------===//
//
// A norm, a softmax or the gradient of one is a few reductions along each row,
// and maps that read their totals. Apart, each would fetch the rows again.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_CONVERSION_ROWGROUP_H
#define MESHATTN_LIB_CONVERSION_ROWGROUP_H

#include "Conversion/Launch.h"
#include "meshattn/Loops/Nest.h"

namespace meshattn {

/// Replaces each such group within `root` by a launch of `kernel.rows`.
mlir::LogicalResult
convertRowGroups(KernelTable &table, mlir::Operation *root,
                 llvm::function_ref<bool(const loops::Nest &)> isApart);

} // namespace meshattn

#endif // MESHATTN_LIB_CONVERSION_ROWGROUP_H
