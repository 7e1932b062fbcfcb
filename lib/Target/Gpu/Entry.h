//===- Entry.h - Entry points for GPUs ------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_GPU_ENTRY_H
#define MESHATTN_LIB_TARGET_GPU_ENTRY_H

#include "Target/Schedule.h"
#include "meshattn/Kernels/Kernel.h"

namespace meshattn::kernels::gpu {

constexpr unsigned kGlobalSpace = 1;
constexpr unsigned kSharedSpace = 3;

constexpr int64_t kWarpSize = 32;
constexpr int64_t kWordBytes = 4;
/// What a block may have on sm_86 and sm_89, the least of any supported GPU.
constexpr int64_t kMaxSharedBytes = 99 << 10;

/// Stops ptxas from spilling so that one more block fits on a multiprocessor.
/// `emit` is in the entry point.
void allowAllRegisters(Emitter &emit);

/// The layouts of a tile over a grid of warps, and of one in shared memory.
inline mlir::Attribute inWarps(mlir::Operation *op, int64_t rowWarps,
                               int64_t columnWarps = 1,
                               bool transposed = false) {
  return tile::MmaAttr::get(op->getContext(), rowWarps, columnWarps,
                            transposed);
}
inline mlir::Attribute inShared(mlir::Operation *op, tile::Form form,
                                int64_t stages = 1) {
  return tile::SharedAttr::get(op->getContext(), form, stages);
}

/// Waits for every thread of the block.
void barrier(Emitter &emit);

/// Adds an f32 to global memory atomically, and does not wait for that. On
/// sm_90 it may be a vector of two.
void reduceInto(Pointer target, Expr value);

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_GPU_ENTRY_H
