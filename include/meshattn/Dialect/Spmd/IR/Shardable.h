//===- Shardable.h - Sharding rules in factors ----------------------------===//
//
// An op's dimensions map to factors, as an einsum's map to letters. Splitting a
// factor splits every dimension that maps to it, and the op then runs on the
// shards. For attention:
//
//   q [b, i, h, d]   k [b, j, h, d]   v [b, j, h, e]  ->  out [b, i, h, e]
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_DIALECT_SPMD_IR_SHARDABLE_H
#define MESHATTN_DIALECT_SPMD_IR_SHARDABLE_H

#include "meshattn/Dialect/Spmd/IR/Sharding.h"
#include "mlir/IR/Builders.h"

namespace meshattn::spmd {

struct Factor {
  enum class Kind : uint8_t {
    /// Splits in any order, and the op needs no communication for it.
    Parallel,
    /// Likewise, but the op needs each shard to be one run of items.
    Contiguous,
    /// Reduced by the op's own collectives. It may therefore share axes with a
    /// Parallel factor, as keys do with queries.
    Reduced,
    /// Never split.
    Whole,
  };
  Kind kind;
  /// A dimension may be smaller than its factor by a whole multiple. Each of
  /// its items then serves a run of the factor's, as a KV head serves a group
  /// of query heads, and it is split only as far as those runs allow.
  int64_t size;
};

struct ShardingRule {
  /// The factor of each dimension of a tensor.
  using Dims = llvm::SmallVector<unsigned, 4>;

  /// Picks a sharding for each factor from the shardings that the operands and
  /// then the results have. Where they disagree the larger tensor wins, as it
  /// would cost more to move, and then the earlier.
  Sharding assign(llvm::ArrayRef<Sharding> tensors) const;

  /// The sharding that `assigned` implies for tensor number `tensor`.
  Sharding project(const Sharding &assigned, unsigned tensor,
                   mlir::Type type) const;

  llvm::SmallVector<Factor> factors;
  /// Operands, then results.
  llvm::SmallVector<Dims> tensors;
};

/// Where and on what an op builds its per-device form.
struct PartitionSite {
  mlir::OpBuilder &builder;
  const Mesh &mesh;
  /// The sharding of each factor of the rule.
  const Sharding &factors;
  /// The operands' shards, and how they are sharded.
  mlir::ValueRange operands;
  llvm::ArrayRef<Sharding> operandShardings;
};

} // namespace meshattn::spmd

#include "meshattn/Dialect/Spmd/IR/Shardable.h.inc"

#endif // MESHATTN_DIALECT_SPMD_IR_SHARDABLE_H
