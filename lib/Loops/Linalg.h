//===- Linalg.h - A linalg op as nests ------------------------------------===//

#ifndef MESHATTN_LIB_LOOPS_LINALG_H
#define MESHATTN_LIB_LOOPS_LINALG_H

#include "meshattn/Loops/Nest.h"

namespace meshattn::loops {

/// Builds result `number` of `op`. Gives null, and leaves at most unused ops,
/// if no nests compute it.
mlir::Value rewriteLinalg(mlir::OpBuilder &builder, mlir::linalg::LinalgOp op,
                          unsigned number);

} // namespace meshattn::loops

#endif // MESHATTN_LIB_LOOPS_LINALG_H
