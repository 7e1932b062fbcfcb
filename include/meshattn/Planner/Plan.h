//===- Plan.h - What a compiled program will do ---------------------------===//

#ifndef MESHATTN_PLANNER_PLAN_H
#define MESHATTN_PLANNER_PLAN_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/Support/JSON.h"

#include <string>
#include <vector>

namespace meshattn {

struct AttentionPlan {
  std::string location;
  std::string strategy;
  std::string order;
  /// The axes that split batch, queries, keys and heads.
  std::string split;
  double flops = 0;
  /// The busiest device's work over the mean.
  double imbalance = 1;
};

struct CollectivePlan {
  std::string kind;
  std::string group;
  int64_t bytesSent = 0;
};

/// Bytes are those of the busiest device.
struct Plan {
  /// Reads the attention ops of a global program whose shardings are known.
  void describeAttention(mlir::func::FuncOp global);
  /// Reads the collectives and the workspace of a program on planned buffers.
  void describeCommands(mlir::func::FuncOp planned);

  double flops() const;
  /// That of the least balanced attention.
  double imbalance() const;
  int64_t bytesSent() const;
  std::string toText() const;
  llvm::json::Value toJson() const;

  std::string mesh;
  int64_t devices = 1;
  int64_t workspaceBytes = 0;
  std::vector<AttentionPlan> attention;
  std::vector<CollectivePlan> collectives;
};

} // namespace meshattn

#endif // MESHATTN_PLANNER_PLAN_H
