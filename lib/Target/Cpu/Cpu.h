//===- Cpu.h - Kernels as shared objects ----------------------------------===//
//
// A kernel's module states its processor as `llvm.target`. Its image depends on
// nothing but the C library.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_CPU_H
#define MESHATTN_LIB_TARGET_CPU_CPU_H

#include "Target/Target.h"
#include "mlir/Dialect/LLVMIR/LLVMAttrs.h"

namespace meshattn::kernels::cpu {

const Backend &backend();
std::unique_ptr<Schedule> scheduleGrid(GridAttr work, const Target &target);
MaybeSchedule scheduleMatmul(MatmulWorkAttr work, const Target &target);

/// `Target::get` for a processor's name, or with none for the host.
llvm::Expected<Target> describe(llvm::StringRef processor);
/// Fails if the code calls anything that the C library may lack. It may be
/// called from several threads at once.
llvm::Expected<std::string> buildSharedObject(llvm::Module &module,
                                              mlir::LLVM::TargetAttr target);

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_CPU_H
