//===- Passes.h - Differentiation of programs -----------------------------===//

#ifndef MESHATTN_AUTODIFF_PASSES_H
#define MESHATTN_AUTODIFF_PASSES_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace meshattn {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "meshattn/Autodiff/Passes.h.inc"

} // namespace meshattn

#endif // MESHATTN_AUTODIFF_PASSES_H
