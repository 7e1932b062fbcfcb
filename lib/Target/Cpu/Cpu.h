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

namespace llvm {
class Target;
class Triple;
} // namespace llvm

namespace meshattn::kernels::cpu {

const Backend &backend();
std::unique_ptr<Schedule> scheduleGrid(GridAttr work);

MaybeSchedule scheduleMatmul(MatmulWorkAttr work, const Target &target);
MaybeSchedule scheduleForward(mlir::Attribute work, const Target &target);
MaybeSchedule scheduleDecode(mlir::Attribute work, const Target &target);
MaybeSchedule scheduleBackward(mlir::Attribute work, const Target &target);

/// LLVM's code generator for `triple`, or null if kernels cannot run there.
const llvm::Target *findCodeGenerator(const llvm::Triple &triple);

/// The machine that `code` states, or null after a diagnostic.
mlir::LLVM::TargetAttr statedTarget(mlir::ModuleOp code);

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_CPU_H
