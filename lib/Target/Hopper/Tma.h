//===- Tma.h - Copies by the tensor memory accelerator --------------------===//
//
// A tensor map describes `[batch, tokens, heads, width]` to the hardware as
// (width, tokens, heads, batch), innermost first, with a box of one panel. What
// lies outside the tensor is loaded as zero and is not stored.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_HOPPER_TMA_H
#define MESHATTN_LIB_TARGET_HOPPER_TMA_H

#include "Target/Gpu/SharedTile.h"
#include "Target/Hopper/Barriers.h"
#include "meshattn/Kernels/Kernel.h"

namespace meshattn::kernels::gpu::hopper {

/// The map of the parameter `buffer`, for tiles of `rows` tokens. `tokens` and
/// `heads` name its sizes, and its strides are those named for `strides`.
TensorMap mapRows(IntegerLookup integer, llvm::StringRef buffer,
                  llvm::StringRef strides, llvm::StringRef tokens,
                  llvm::StringRef heads, mlir::Type element, int64_t rows,
                  int64_t width);

/// Where a tile starts in a tensor, as i32.
struct Origin {
  Expr batch, head, token;
  Operand column = 0;
};

/// Tiles are panels with the rows of the map's box. Whole warps call the
/// members.
struct Tma {
  void prefetch() const;
  /// Starts a copy that `barrier`'s phase will wait for. The warp has yet to
  /// arrive there.
  /// In a cluster of several `blocks`, the box has only a block's share of the
  /// rows. The one of each i32 `rank` copies its share for them all.
  void load(const SharedTile &tile, Origin origin, Mbarrier barrier,
            int64_t blocks = 1, Expr rank = {}) const;
  /// Starts a copy, which reads the tile until `awaitStores`.
  /// With `adds`, it adds to what is there atomically.
  void store(const SharedTile &tile, Origin origin, bool adds = false) const;

  /// The kernel's parameter.
  Expr address;
};

/// Waits until the warp's stores, but for the `younger` last ones, have read
/// their shared memory. No block may end before they all have.
void awaitStores(Emitter &emit, int64_t younger = 0);
/// Waits until they have all written global memory too.
void completeStores(Emitter &emit);

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_TMA_H
