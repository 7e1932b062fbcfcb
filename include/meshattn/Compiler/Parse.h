//===- Parse.h - Reading a program that may be nested too deeply ----------===//
//
// MLIR's parser, verifier and printer recurse with no limit.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_COMPILER_PARSE_H
#define MESHATTN_COMPILER_PARSE_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"
#include "llvm/Support/SourceMgr.h"

namespace meshattn {

/// Reports the place where the source nests past the limit, without parsing it.
/// In bytecode it sees only affine maps and sets, which are kept as text.
mlir::LogicalResult verifyNesting(llvm::MemoryBufferRef source,
                                  mlir::MLIRContext *context);

/// The verified module of the main file, which is text or bytecode. Null after
/// a diagnostic.
mlir::OwningOpRef<mlir::ModuleOp> parseProgram(const llvm::SourceMgr &sources,
                                               mlir::MLIRContext *context);

} // namespace meshattn

#endif // MESHATTN_COMPILER_PARSE_H
