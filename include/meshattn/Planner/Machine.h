//===- Machine.h - What the cost model knows of the hardware --------------===//

#ifndef MESHATTN_PLANNER_MACHINE_H
#define MESHATTN_PLANNER_MACHINE_H

#include "meshattn/Dialect/Spmd/IR/Sharding.h"

namespace meshattn {

struct Link {
  /// What one device can send, in bytes a second.
  double bandwidth;
  /// Of one message, in seconds.
  double latency;
};

struct Machine {
  /// The defaults for a CPU or a GPU, amended by the module's `attn.machine`.
  static mlir::FailureOr<Machine> of(mlir::ModuleOp module, bool isGpu);

  /// The slowest along `axes`.
  Link link(const spmd::Axes &axes) const;

  /// What attention kernels sustain, in operations a second.
  double halfRate;
  double singleRate;
  /// In bytes a second.
  double memoryBandwidth;
  double launchSeconds;
  /// For each axis of the mesh.
  llvm::SmallVector<Link> links;
  int64_t memoryBudget = std::numeric_limits<int64_t>::max();
  bool isGpu = false;
};

} // namespace meshattn

#endif // MESHATTN_PLANNER_MACHINE_H
