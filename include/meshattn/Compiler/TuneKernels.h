//===- TuneKernels.h - Putting tuned kernels in plain ones' places --------===//

#ifndef MESHATTN_COMPILER_TUNEKERNELS_H
#define MESHATTN_COMPILER_TUNEKERNELS_H

#include "meshattn/Kernels/TuningTable.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace meshattn {

/// `exec-tune-kernels`, with a table that has been read.
std::unique_ptr<mlir::Pass> createTuneKernelsPass(kernels::Target target,
                                                  kernels::TuningTable table);

/// An entry for each tuning worth timing of each plain kernel in `module`.
kernels::TuningTable listTunings(mlir::ModuleOp module,
                                 const kernels::Target &target);

} // namespace meshattn

#endif // MESHATTN_COMPILER_TUNEKERNELS_H
