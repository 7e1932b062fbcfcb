//===- Backend.h - Entry points and images for the CPU --------------------===//
//
// A CPU kernel is one function, called once for each task. Its image is a
// shared object that depends on nothing but the C library.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_CPU_BACKEND_H
#define MESHATTN_LIB_KERNELS_CPU_BACKEND_H

#include "Kernels/Common/Emit.h"
#include "meshattn/Kernels/Kernel.h"

namespace llvm {
class Target;
class Triple;
} // namespace llvm

namespace meshattn::kernels::cpu {

/// LLVM's code generator for `triple`, or null if kernels cannot run there.
const llvm::Target *findBackend(const llvm::Triple &triple);

struct Entry {
  Arguments arguments;
  /// An i64.
  Expr task;
  /// The address of the task's private memory, aligned to 64 bytes.
  Expr scratch;
};

/// Returns a module with the entry point of `kernel`, whose body is what `body`
/// emits. Conversions to and from f16 and bf16 may be written as `Expr::to`.
mlir::OwningOpRef<mlir::ModuleOp>
buildKernel(mlir::MLIRContext *context, const Kernel &kernel,
            llvm::function_ref<void(Emitter &, const Entry &)> body);

/// Lowers `code` in place and links it. It needs the arith, cf, func, llvm,
/// scf, ub and vector dialects loaded, and the translations to LLVM IR of the
/// builtin and llvm dialects.
mlir::FailureOr<std::string> compileImage(mlir::ModuleOp code,
                                          const Target &target);

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_KERNELS_CPU_BACKEND_H
