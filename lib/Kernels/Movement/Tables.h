//===- Tables.h - Kernels that make, read and add to tables ---------------===//
//
// `constant` writes out a tensor that its image holds, `lookup` copies the row
// that each id names, and `add_rows` is the transpose of that.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_MOVEMENT_TABLES_H
#define MESHATTN_LIB_KERNELS_MOVEMENT_TABLES_H

#include "Kernels/Descriptor.h"

namespace meshattn::kernels {

// Each returns null, after a diagnostic, if the descriptor is wrong.
std::unique_ptr<Kernel> getConstant(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getLookup(mlir::DictionaryAttr, ErrorEmitter);
std::unique_ptr<Kernel> getAddRows(mlir::DictionaryAttr, ErrorEmitter);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_MOVEMENT_TABLES_H
