//===- Rules.h - Sharding rules of upstream ops ---------------------------===//

#ifndef MESHATTN_DIALECT_SPMD_TRANSFORMS_RULES_H
#define MESHATTN_DIALECT_SPMD_TRANSFORMS_RULES_H

#include "mlir/IR/DialectRegistry.h"

namespace meshattn::spmd {

void registerShardingModels(mlir::DialectRegistry &registry);

} // namespace meshattn::spmd

#endif // MESHATTN_DIALECT_SPMD_TRANSFORMS_RULES_H
