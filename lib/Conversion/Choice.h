//===- Choice.h - Choosing between two kernels at run time ----------------===//

#ifndef MESHATTN_LIB_CONVERSION_CHOICE_H
#define MESHATTN_LIB_CONVERSION_CHOICE_H

#include "meshattn/Dialect/Attn/IR/Attn.h"

namespace meshattn {

/// 1 in the runs where that holds, and otherwise 0.
inline Size flagAtMost(Size size, Size limit) {
  return max(min(limit + 1 - size, 1), 0);
}

/// The op of this type that takes the whole of a partial, and alone uses it.
template <typename Merge>
Merge onlyMerge(attn::PartialAttentionOp op) {
  if (!llvm::all_of(op.getResults(),
                    [](mlir::Value v) { return v.hasOneUse(); }))
    return {};
  auto merge = mlir::dyn_cast<Merge>(*op->user_begin());
  if (!merge || merge.getParts() != 1 ||
      !llvm::equal(merge->getOperands().take_front(3), op.getResults()))
    return {};
  return merge;
}

/// Whether `op` is one of the steps of a ring or a fetch, which add to one dQ.
bool isStep(attn::PartialGradOp op);

/// The copies of an op in the arms of a condition.
struct Arms {
  attn::PartialScoring chosen, other;
};

/// Puts `op`, and what follows that its launches can take on, in both arms of a
/// condition that `when` is not 0. It leaves a step of a ring alone.
std::optional<Arms> branchOn(Size when, attn::PartialScoring op);

} // namespace meshattn

#endif // MESHATTN_LIB_CONVERSION_CHOICE_H
