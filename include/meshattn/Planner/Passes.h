//===- Passes.h - The planner as a pass -----------------------------------===//

#ifndef MESHATTN_PLANNER_PASSES_H
#define MESHATTN_PLANNER_PASSES_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace meshattn {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "meshattn/Planner/Passes.h.inc"

} // namespace meshattn

#endif // MESHATTN_PLANNER_PASSES_H
