//===- Attn.h - The attn dialect ------------------------------------------===//

#ifndef MESHATTN_DIALECT_ATTN_IR_ATTN_H
#define MESHATTN_DIALECT_ATTN_IR_ATTN_H

#include "meshattn/Dialect/Spmd/IR/Sharding.h"

#include "meshattn/Dialect/Attn/IR/AttnDialect.h.inc"
#define GET_TYPEDEF_CLASSES
#include "meshattn/Dialect/Attn/IR/AttnTypes.h.inc"

#include "meshattn/Dialect/Attn/IR/AttnInterfaces.h.inc"
#define GET_OP_CLASSES
#include "meshattn/Dialect/Attn/IR/AttnOps.h.inc"

namespace meshattn::attn {

/// Tags are 32-bit, and differences of positions must fit too.
inline constexpr int64_t kMaxTokens = int64_t{1} << 30;

/// Larger heads have no fused kernel.
inline constexpr int64_t kMaxFusedHeadSize = 256;

enum class Strategy : uint8_t { AllGather, Ring, Ulysses, Hybrid, SplitKv };
inline constexpr std::array<llvm::StringLiteral, 5> kStrategyNames = {
    "all_gather", "ring", "ulysses", "hybrid", "split_kv"};

/// Nothing for "auto".
std::optional<Strategy> strategyOf(GlobalAttention op);

/// Its `scale`, or the default.
float scaleOf(GlobalAttention op);

/// The operands that have gradients, in the order of `attn.attention_grad`'s
/// results.
llvm::SmallVector<mlir::OpOperand *> differentiated(GlobalAttention op);

/// The dimensions of q, k, v and the output.
inline constexpr unsigned kBatchDim = 0;
inline constexpr unsigned kTokenDim = 1;
inline constexpr unsigned kHeadDim = 2;
inline constexpr unsigned kFeatureDim = 3;

/// The sizes of one attention, global or local.
struct Sizes {
  static Sizes of(mlir::Value q, mlir::Value k, mlir::Value v);
  static Sizes of(Scoring op) { return of(op.getQ(), op.getK(), op.getV()); }

  bool isFused() const {
    return std::max(headSize, valueSize) <= kMaxFusedHeadSize;
  }
  /// Query heads for each KV head.
  int64_t group() const { return heads == 0 ? 1 : heads / kvHeads; }
  llvm::SmallVector<int64_t> outputShape() const {
    return {batch, queries, heads, valueSize};
  }
  /// The shape of the log-sum-exp, and of a partial's `max` and `sum`.
  llvm::SmallVector<int64_t> rowShape() const {
    return {batch, heads, queries};
  }

  int64_t batch, queries, keys, heads, kvHeads, headSize, valueSize;
};

} // namespace meshattn::attn

#endif // MESHATTN_DIALECT_ATTN_IR_ATTN_H
