//===- GenerateKernels.h - Giving declared kernels their code -------------===//

#ifndef MESHATTN_DIALECT_EXEC_TRANSFORMS_GENERATEKERNELS_H
#define MESHATTN_DIALECT_EXEC_TRANSFORMS_GENERATEKERNELS_H

#include "meshattn/Kernels/Target.h"
#include "mlir/Pass/Pass.h"

namespace meshattn::exec {

/// `exec-generate-kernels`, for exactly the features that `target` has.
std::unique_ptr<mlir::Pass> createGenerateKernelsPass(kernels::Target target);

} // namespace meshattn::exec

#endif // MESHATTN_DIALECT_EXEC_TRANSFORMS_GENERATEKERNELS_H
