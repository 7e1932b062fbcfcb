//===- KernelImages.h - Machine code for a module's kernels ---------------===//

#ifndef MESHATTN_LIB_COMPILER_KERNELIMAGES_H
#define MESHATTN_LIB_COMPILER_KERNELIMAGES_H

#include "meshattn/Compiler/Compile.h"
#include "mlir/IR/BuiltinOps.h"
#include "llvm/ADT/StringMap.h"

namespace meshattn {

/// The image of each kernel in `module`, by symbol. Those that the
/// cache, if any, lacks are built, several at a time.
mlir::FailureOr<llvm::StringMap<std::string>>
buildKernelImages(mlir::ModuleOp module, const CompileOptions &options);

} // namespace meshattn

#endif // MESHATTN_LIB_COMPILER_KERNELIMAGES_H
