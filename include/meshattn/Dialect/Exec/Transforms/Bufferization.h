//===- Bufferization.h - Bufferization of the exec dialect ----------------===//

#ifndef MESHATTN_DIALECT_EXEC_TRANSFORMS_BUFFERIZATION_H
#define MESHATTN_DIALECT_EXEC_TRANSFORMS_BUFFERIZATION_H

#include "mlir/IR/DialectRegistry.h"

namespace meshattn::exec {

/// Adds the models that `--exec-bufferize` needs, ours and upstream's.
void registerBufferizationModels(mlir::DialectRegistry &registry);

} // namespace meshattn::exec

#endif // MESHATTN_DIALECT_EXEC_TRANSFORMS_BUFFERIZATION_H
