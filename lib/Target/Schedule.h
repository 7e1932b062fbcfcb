//===- Schedule.h - How a target runs a kind of tile program --------------===//
//
// A schedule is stated, not discovered. It follows from the program's `work`
// and from any tuning, so that a launch can be sized with no program at hand.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_SCHEDULE_H
#define MESHATTN_LIB_TARGET_SCHEDULE_H

#include "Target/Scope.h"
#include "meshattn/Dialect/Tile/Transforms/Passes.h"
#include "meshattn/Kernels/Kernel.h"

namespace meshattn::kernels {

/// What a kernel's code starts with.
struct Entry {
  Emitter &emit;
  /// On a GPU, buffers are addresses in global memory, and tensor maps generic
  /// ones.
  Arguments arguments;
  /// On the CPU, the task as an i64. On a GPU, the block, how many there are
  /// and the thread in it, as i32.
  Expr block, blocks, thread;
  /// The bytes of `Resources::scratchBytes`. They are aligned to 64 on the CPU,
  /// and on a GPU to 128, or with tensor maps to 1,024.
  Pointer scratch;
};

class Schedule {
public:
  virtual ~Schedule() = default;

  virtual Resources resources() const = 0;
  /// These read only sizes. The compiler folds them for a launch, and the
  /// kernel can compute them too. `extents` are those of the program's grid.
  virtual Expr blockCount(const Arguments &sizes,
                          llvm::ArrayRef<Expr> extents) const = 0;
  /// How many launches in a row do the work, with `kPhase` at 0, 1 and so on.
  virtual Expr phaseCount(const Arguments &sizes) const {
    return sizes.emitter().i64(1);
  }
  /// Each becomes a last parameter, named for its buffer with `_map` added. It
  /// need not be one that the hardware can take.
  virtual std::vector<TensorMap> tensorMaps(IntegerLookup) const { return {}; }
  /// Whether the kernel has `kCounters` as its last buffer.
  virtual bool takesCounters() const { return false; }

  /// Gives the program's tiles their sides and layouts. It fails, after a
  /// diagnostic, if the program is not of the kind that this is for.
  virtual mlir::LogicalResult assignLayouts(tile::KernelOp program) const = 0;
  /// Emits a program that has been through `assignLayouts`.
  virtual void lower(tile::KernelOp program, const Entry &entry) const = 0;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_TARGET_SCHEDULE_H
