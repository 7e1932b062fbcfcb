//===- ListMask.h - Lists that are faster as a mask tensor ----------------===//

#ifndef MESHATTN_LIB_CONVERSION_LISTMASK_H
#define MESHATTN_LIB_CONVERSION_LISTMASK_H

#include "Conversion/Launch.h"
#include "meshattn/Dialect/Attn/IR/Attn.h"

namespace meshattn {

/// 1 in the runs where `op` has lists that cover so much of the keys that tiles
/// of queries are the faster, and otherwise 0.
Size listsSuitMask(attn::PartialScoring op);

/// Gives `op` a mask in place of its lists, which takes no room in the runs
/// where `when` is 0. The op is then fit only to be converted.
mlir::LogicalResult turnListsIntoMask(KernelTable &table,
                                      attn::PartialScoring op, Size when);

} // namespace meshattn

#endif // MESHATTN_LIB_CONVERSION_LISTMASK_H
