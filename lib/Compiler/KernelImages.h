//===- KernelImages.h - Machine code for a module's kernels ---------------===//

#ifndef MESHATTN_LIB_COMPILER_KERNELIMAGES_H
#define MESHATTN_LIB_COMPILER_KERNELIMAGES_H

#include "meshattn/Kernels/Target.h"
#include "mlir/IR/BuiltinOps.h"
#include "llvm/ADT/StringMap.h"

namespace meshattn {

/// Builds the image of each `exec.kernel` in `module`, several at a time, and
/// returns them by symbol.
mlir::FailureOr<llvm::StringMap<std::string>>
buildKernelImages(mlir::ModuleOp module, const kernels::Target &target);

} // namespace meshattn

#endif // MESHATTN_LIB_COMPILER_KERNELIMAGES_H
