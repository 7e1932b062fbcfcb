//===- Declaration.h - The kernel dialect, without its ops ----------------===//

#ifndef MESHATTN_DIALECT_KERNEL_IR_DECLARATION_H
#define MESHATTN_DIALECT_KERNEL_IR_DECLARATION_H

#include "meshattn/Kernels/Kernel.h"

namespace meshattn::kernels {
mlir::LogicalResult verifyDeclaration(mlir::Operation *op);
mlir::LogicalResult verifyAttentionDeclaration(mlir::Operation *op);
} // namespace meshattn::kernels

#include "meshattn/Dialect/Kernel/IR/KernelDialect.h.inc"
#include "meshattn/Dialect/Kernel/IR/KernelEnums.h.inc"
#include "meshattn/Dialect/Kernel/IR/KernelInterfaces.h.inc"
#define GET_ATTRDEF_CLASSES
#include "meshattn/Dialect/Kernel/IR/KernelAttrs.h.inc"

#endif // MESHATTN_DIALECT_KERNEL_IR_DECLARATION_H
