//===- Entry.h - Entry points for the CPU ---------------------------------===//
//
// A CPU kernel is one function, called once for each task.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_ENTRY_H
#define MESHATTN_LIB_TARGET_CPU_ENTRY_H

#include "Target/Schedule.h"
#include "meshattn/Kernels/Kernel.h"

namespace meshattn::kernels::cpu {

/// Returns a module with the entry point of `kernel`, whose body is what `body`
/// emits. Conversions to and from f16 and bf16 may be written as `Expr::to`.
mlir::OwningOpRef<mlir::ModuleOp>
buildKernel(mlir::MLIRContext *context, const Kernel &kernel,
            llvm::function_ref<void(Emitter &, const Entry &)> body);

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_ENTRY_H
