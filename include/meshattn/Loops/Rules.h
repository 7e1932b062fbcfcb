//===- Rules.h - Nests and tensor ops on a mesh ---------------------------===//

#ifndef MESHATTN_LOOPS_RULES_H
#define MESHATTN_LOOPS_RULES_H

#include "meshattn/Dialect/Spmd/IR/Shardable.h"
#include "mlir/IR/DialectRegistry.h"

namespace meshattn::loops {

/// Each gives some upstream ops their sharding rules and per-device forms.
void registerNestModels(mlir::DialectRegistry &registry);
void registerTensorModels(mlir::DialectRegistry &registry);

/// The shard of operand `number` of `op`, with `element` as the padding of the
/// dimensions that the op sums over, and of any `factors`.
mlir::Value fillPadding(mlir::Operation *op, const spmd::PartitionSite &site,
                        unsigned number, mlir::TypedAttr element,
                        llvm::ArrayRef<unsigned> factors = {});

} // namespace meshattn::loops

#endif // MESHATTN_LOOPS_RULES_H
