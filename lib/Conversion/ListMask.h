//===- ListMask.h - Lists that are faster as a mask tensor ----------------===//

#ifndef MESHATTN_LIB_CONVERSION_LISTMASK_H
#define MESHATTN_LIB_CONVERSION_LISTMASK_H

#include "Conversion/Launch.h"
#include "meshattn/Dialect/Attn/IR/Attn.h"

namespace meshattn {

/// 1 in the runs where `op` has lists that cover so much of the keys that tiles
/// of queries are the faster, and otherwise 0.
Size listsSuitMask(attn::PartialScoring op);

/// Writes masks from lists. The ops of one pass share theirs, but none is kept
/// from the forward pass for the backward one.
class ListMasks {
public:
  explicit ListMasks(KernelTable &table) : table(table) {}

  /// Gives `op` a mask in place of its lists. That is written before `place`,
  /// and takes no room or time in the runs where `when` is 0. The op is then
  /// fit only to be converted.
  mlir::LogicalResult give(attn::PartialScoring op, Size when,
                           mlir::Operation *place);

private:
  KernelTable &table;
  /// By lists, head offset, group, type and whether the pass is forward.
  llvm::DenseMap<
      std::tuple<mlir::Value, mlir::Value, mlir::Attribute, mlir::Type, int>,
      mlir::Value>
      written;
};

} // namespace meshattn

#endif // MESHATTN_LIB_CONVERSION_LISTMASK_H
