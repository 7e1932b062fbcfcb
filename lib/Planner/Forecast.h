//===- Forecast.h - The time that a whole program should take -------------===//

#ifndef MESHATTN_LIB_PLANNER_FORECAST_H
#define MESHATTN_LIB_PLANNER_FORECAST_H

#include "meshattn/Dialect/Exec/IR/Exec.h"
#include "meshattn/Planner/Machine.h"
#include "meshattn/Planner/Plan.h"

namespace meshattn {

/// Of one collective, with nothing else on its links.
double transferSeconds(exec::CollectiveOp op, const spmd::Mesh &mesh,
                       const Machine &machine);

/// Prices the commands of a program on planned buffers. A launch does not show
/// which pairs of tokens are visible, so attention's come from its plans.
Forecast forecast(mlir::func::FuncOp planned, const Machine &machine,
                  llvm::ArrayRef<AttentionPlan> attention);

} // namespace meshattn

#endif // MESHATTN_LIB_PLANNER_FORECAST_H
