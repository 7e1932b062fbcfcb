//===- Experts.h - The attn dialect's mixture of experts ------------------===//

#ifndef MESHATTN_DIALECT_ATTN_IR_EXPERTS_H
#define MESHATTN_DIALECT_ATTN_IR_EXPERTS_H

#include "meshattn/Dialect/Attn/IR/Attn.h"

#define GET_OP_CLASSES
#include "meshattn/Dialect/Attn/IR/ExpertOps.h.inc"

namespace meshattn::attn {

/// The values of the attribute `dispatch`.
inline constexpr llvm::StringLiteral kAnyDispatch = "auto";
inline constexpr llvm::StringLiteral kAllToAllDispatch = "all_to_all";
inline constexpr llvm::StringLiteral kGatherDispatch = "gather";

/// The operands of `attn.experts` or of its gradient that have gradients, in
/// the order of the latter's results.
template <typename Op>
llvm::SmallVector<mlir::OpOperand *> differentiatedByExperts(Op op) {
  llvm::SmallVector<mlir::OpOperand *> operands{&op.getXMutable(),
                                                &op.getWeightsMutable()};
  for (mlir::OpOperand &scales : op.getScalesMutable())
    operands.push_back(&scales);
  if (op.getScales().empty())
    operands.append(
        {&op.getGateMutable(), &op.getUpMutable(), &op.getDownMutable()});
  return operands;
}

} // namespace meshattn::attn

#endif // MESHATTN_DIALECT_ATTN_IR_EXPERTS_H
