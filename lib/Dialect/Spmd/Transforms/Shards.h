//===- Shards.h - What a device holds of each global value ----------------===//

#ifndef MESHATTN_LIB_DIALECT_SPMD_TRANSFORMS_SHARDS_H
#define MESHATTN_LIB_DIALECT_SPMD_TRANSFORMS_SHARDS_H

#include "meshattn/Dialect/Spmd/Transforms/Reshard.h"

namespace meshattn::spmd {

struct Shard {
  mlir::Value local;
  Sharding sharding;
  Pending pending;
};

class Shards {
public:
  Shards(mlir::OpBuilder &builder, const Mesh &mesh)
      : builder(builder), mesh(mesh) {}

  /// With `isRefetched`, gathers from it are marked `again`.
  void define(mlir::Value value, const Shard &shard, bool isRefetched = false);
  /// The shard that it was defined with, or that its pending one became.
  const Shard &origin(mlir::Value value) const {
    return held.at(value).shards.front();
  }
  /// This device's whole shard of `value` under `sharding`. Each is made once.
  mlir::Value get(mlir::Value value, const Sharding &sharding,
                  mlir::Location location);

private:
  struct Held {
    llvm::SmallVector<Shard, 1> shards;
    bool isRefetched;
  };

  mlir::OpBuilder &builder;
  const Mesh &mesh;
  llvm::DenseMap<mlir::Value, Held> held;
};

/// Whether slices alone lead from one sharding to the other.
bool isCoarser(const Sharding &from, const Sharding &to);

} // namespace meshattn::spmd

#endif // MESHATTN_LIB_DIALECT_SPMD_TRANSFORMS_SHARDS_H
