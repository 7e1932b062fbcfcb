//===- Contraction.h - Contractions as launches of `matmul` ---------------===//

#ifndef MESHATTN_LIB_CONVERSION_CONTRACTION_H
#define MESHATTN_LIB_CONVERSION_CONTRACTION_H

#include "Conversion/Launch.h"
#include "meshattn/Loops/Nest.h"

namespace meshattn {

/// Replaces and erases the op, if it is a contraction on the kernel's types,
/// and says whether it did. It may leave nests in front of it that copy an
/// operand, for the caller to convert.
mlir::FailureOr<bool> convertContraction(KernelTable &table,
                                         const loops::Nest &nest);

} // namespace meshattn

#endif // MESHATTN_LIB_CONVERSION_CONTRACTION_H
