//===- Entry.h - What the compiler asks of a program ----------------------===//

#ifndef MESHATTN_LIB_COMPILER_ENTRY_H
#define MESHATTN_LIB_COMPILER_ENTRY_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"

namespace meshattn {

/// Returns `@main`, once its signature is one that an artifact can hold.
mlir::FailureOr<mlir::func::FuncOp> findEntry(mlir::ModuleOp module);

/// Checks that every op of `entry`, with its calls inlined, can be compiled,
/// and that every tensor is within the limits.
mlir::LogicalResult verifyCompilable(mlir::func::FuncOp entry);

} // namespace meshattn

#endif // MESHATTN_LIB_COMPILER_ENTRY_H
