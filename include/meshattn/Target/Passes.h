//===- Passes.h - Lowering kernels to the LLVM dialect --------------------===//

#ifndef MESHATTN_TARGET_PASSES_H
#define MESHATTN_TARGET_PASSES_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace meshattn::kernels {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "meshattn/Target/Passes.h.inc"

} // namespace meshattn::kernels

#endif // MESHATTN_TARGET_PASSES_H
