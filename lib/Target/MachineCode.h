//===- MachineCode.h - From LLVM IR to an object file or to PTX -----------===//

#ifndef MESHATTN_LIB_TARGET_MACHINECODE_H
#define MESHATTN_LIB_TARGET_MACHINECODE_H

#include "llvm/IR/Module.h"
#include "llvm/Target/TargetMachine.h"

#include <string>

namespace meshattn::kernels {

/// Runs `pipeline`, in the syntax of `opt -passes`, then `prepare`, and then
/// the code generator.
std::string
emitMachineCode(llvm::Module &module, llvm::TargetMachine &machine,
                llvm::StringRef pipeline, llvm::CodeGenFileType fileType,
                llvm::function_ref<void(llvm::Module &)> prepare = nullptr);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_TARGET_MACHINECODE_H
