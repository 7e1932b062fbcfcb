//===- Reshard.h - Moving a tensor between shardings ----------------------===//

#ifndef MESHATTN_DIALECT_SPMD_TRANSFORMS_RESHARD_H
#define MESHATTN_DIALECT_SPMD_TRANSFORMS_RESHARD_H

#include "meshattn/Dialect/Spmd/IR/Sharding.h"
#include "mlir/IR/Builders.h"

namespace meshattn::spmd {

/// The devices along `axes` each hold a part of every element of their shard.
struct Pending {
  bool operator==(const Pending &) const = default;

  Axes axes;
  Reduction reduction = Reduction::Sum;
};

/// Builds the per-device ops that turn `shard`, a shard under `from` of a
/// tensor of type `global`, into its whole shard under `to`.
mlir::Value reshard(mlir::OpBuilder &builder, mlir::Location location,
                    const Mesh &mesh, mlir::Value shard, mlir::Type global,
                    const Sharding &from, const Sharding &to,
                    const Pending &pending = {});

} // namespace meshattn::spmd

#endif // MESHATTN_DIALECT_SPMD_TRANSFORMS_RESHARD_H
