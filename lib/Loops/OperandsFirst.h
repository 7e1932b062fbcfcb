//===- OperandsFirst.h - Copying a value with what it depends on ----------===//

#ifndef MESHATTN_LIB_LOOPS_OPERANDSFIRST_H
#define MESHATTN_LIB_LOOPS_OPERANDSFIRST_H

#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Operation.h"

namespace meshattn::loops {

/// Maps `root` to what `build` makes of it, or gives null as soon as `build`
/// does. A value that `isComputed` has its op's operands mapped first. A chain
/// of any length takes no stack.
inline mlir::Value
mapOperandsFirst(mlir::Value root, mlir::IRMapping &mapping,
                 llvm::function_ref<bool(mlir::Value)> isComputed,
                 llvm::function_ref<mlir::Value(mlir::Value)> build) {
  llvm::SmallVector<std::pair<mlir::Value, bool>> pending{{root, false}};
  while (!pending.empty()) {
    auto [value, hasOperands] = pending.pop_back_val();
    if (mapping.contains(value))
      continue;
    if (!hasOperands && isComputed(value)) {
      pending.emplace_back(value, true);
      for (mlir::Value operand :
           llvm::reverse(value.getDefiningOp()->getOperands()))
        pending.emplace_back(operand, false);
      continue;
    }
    mlir::Value built = build(value);
    if (!built)
      return {};
    mapping.map(value, built);
  }
  return mapping.lookup(root);
}

} // namespace meshattn::loops

#endif // MESHATTN_LIB_LOOPS_OPERANDSFIRST_H
