//===- LocalAttention.h - One device's share of an attention --------------===//

#ifndef MESHATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOCALATTENTION_H
#define MESHATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOCALATTENTION_H

#include "meshattn/Dialect/Attn/IR/Attn.h"
#include "meshattn/Dialect/Spmd/IR/Shardable.h"

namespace meshattn::attn {

/// These build the per-device ops of `op` under its strategy, and return the
/// shards of its results.
llvm::SmallVector<mlir::Value> buildLocal(AttentionOp op,
                                          const spmd::PartitionSite &site);
llvm::SmallVector<mlir::Value> buildLocal(AttentionGradOp op,
                                          const spmd::PartitionSite &site);
llvm::SmallVector<mlir::Value> buildLocal(CacheAttendOp op,
                                          const spmd::PartitionSite &site);

} // namespace meshattn::attn

#endif // MESHATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOCALATTENTION_H
