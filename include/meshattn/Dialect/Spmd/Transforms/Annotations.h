//===- Annotations.h - Reading the shardings written in a program ---------===//

#ifndef MESHATTN_DIALECT_SPMD_TRANSFORMS_ANNOTATIONS_H
#define MESHATTN_DIALECT_SPMD_TRANSFORMS_ANNOTATIONS_H

#include "meshattn/Dialect/Spmd/IR/Sharding.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace meshattn::spmd {

/// The sharding written on a function's argument, a constraint or an op's
/// result; null if there is none.
ShardingAttr writtenSharding(mlir::Value value);

/// The sharding written on a function's result; null if there is none.
ShardingAttr writtenSharding(mlir::func::FuncOp function, unsigned result);

/// The argument whose buffer a result is left in.
std::optional<unsigned> aliasedArgument(mlir::func::FuncOp function,
                                        unsigned result);

/// Sets an attribute of every argument, or of every result, at once. One at a
/// time would take quadratic time.
void setArgumentAttributes(mlir::func::FuncOp function, llvm::StringRef name,
                           llvm::ArrayRef<mlir::Attribute> values);
void setResultAttributes(mlir::func::FuncOp function, llvm::StringRef name,
                         llvm::ArrayRef<mlir::Attribute> values);

/// The written shardings of an op's operands, then of its results.
llvm::SmallVector<Sharding> writtenShardings(const Mesh &mesh,
                                             mlir::Operation *op);

/// The module's functions that have a body and are not yet per-device. Fails
/// if one of them has more than one block.
mlir::FailureOr<llvm::SmallVector<mlir::func::FuncOp>>
globalFunctions(mlir::ModuleOp module);

} // namespace meshattn::spmd

#endif // MESHATTN_DIALECT_SPMD_TRANSFORMS_ANNOTATIONS_H
