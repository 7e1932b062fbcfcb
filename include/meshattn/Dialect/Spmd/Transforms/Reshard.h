//===- Reshard.h - Moving a tensor between shardings ----------------------===//

#ifndef MESHATTN_DIALECT_SPMD_TRANSFORMS_RESHARD_H
#define MESHATTN_DIALECT_SPMD_TRANSFORMS_RESHARD_H

#include "meshattn/Dialect/Spmd/IR/Sharding.h"
#include "mlir/IR/Builders.h"

namespace meshattn::spmd {

/// Builds the per-device ops that turn `shard`, a shard under `from` of a
/// tensor of type `global`, into its shard under `to`.
mlir::Value reshard(mlir::OpBuilder &builder, mlir::Location location,
                    const Mesh &mesh, mlir::Value shard, mlir::Type global,
                    const Sharding &from, const Sharding &to);

} // namespace meshattn::spmd

#endif // MESHATTN_DIALECT_SPMD_TRANSFORMS_RESHARD_H
