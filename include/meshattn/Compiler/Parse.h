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

/// What of a file the parser may see, which leaves out a byte order mark. Null
/// after a diagnostic if it is not MLIR, or nests past the limit. In bytecode
/// that shows only for affine maps and sets, which are kept as text.
std::unique_ptr<llvm::MemoryBuffer> checkSource(llvm::MemoryBufferRef source,
                                                mlir::MLIRContext *context);

/// The verified module of the main file, which is text or bytecode. Null after
/// a diagnostic.
mlir::OwningOpRef<mlir::ModuleOp> parseProgram(const llvm::SourceMgr &sources,
                                               mlir::MLIRContext *context);

} // namespace meshattn

#endif // MESHATTN_COMPILER_PARSE_H
