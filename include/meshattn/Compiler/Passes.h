//===- Passes.h - What the compiler asks of a program ---------------------===//

#ifndef MESHATTN_COMPILER_PASSES_H
#define MESHATTN_COMPILER_PASSES_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace meshattn {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "meshattn/Compiler/Passes.h.inc"

} // namespace meshattn

#endif // MESHATTN_COMPILER_PASSES_H
