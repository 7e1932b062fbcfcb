//===- Scheduler.h - Work for blocks that stay ----------------------------===//
//
// A launch has a block for each multiprocessor that it may use. A block starts
// with the item of its own number, and takes each further one from a counter in
// global memory. Items are thus started in order, so the longest go first.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_HOPPER_SCHEDULER_H
#define MESHATTN_LIB_TARGET_HOPPER_SCHEDULER_H

#include "Target/Gpu/Entry.h"

namespace meshattn::kernels::gpu::hopper {

/// One warp of each block calls this. It runs `body` for each item that falls
/// to the block, of the i32 `count`, and carries values as a loop does.
/// `counter` is an i32 that is 0 at launch.
Exprs forEachItem(const Entry &entry, Pointer counter, Expr count,
                  llvm::ArrayRef<Expr> initial,
                  llvm::function_ref<Exprs(Expr, Exprs)> body);

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_SCHEDULER_H
