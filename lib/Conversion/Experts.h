//===- Experts.h - The kernels of a mixture of experts --------------------===//

#ifndef MESHATTN_LIB_CONVERSION_EXPERTS_H
#define MESHATTN_LIB_CONVERSION_EXPERTS_H

#include "Conversion/Launch.h"

namespace meshattn {

/// Gives the uses of a per-device op of a mixture of experts the results of
/// launches. Nothing for any other op.
std::optional<mlir::LogicalResult> convertExpertOp(KernelTable &table,
                                                   mlir::Operation *op);

} // namespace meshattn

#endif // MESHATTN_LIB_CONVERSION_EXPERTS_H
