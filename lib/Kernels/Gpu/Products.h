//===- Products.h - A warp's matrix products ------------------------------===//
//
// f16 and bf16 multiply with ldmatrix and mma.sync. Its left operand has the
// layout of its accumulator, so one product's result can go into the next
// without leaving its registers. f32 keeps that layout and multiplies with
// FMAs, as tensor cores would round its operands.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_GPU_PRODUCTS_H
#define MESHATTN_LIB_KERNELS_GPU_PRODUCTS_H

#include "Kernels/Gpu/Patch.h"

namespace meshattn::kernels::gpu {

/// A matrix in shared memory, or its transpose.
struct Factor {
  Factor(const SharedTile &tile) : tile(tile) {}

  const SharedTile &tile;
  bool isTransposed = false;
};

Factor transposed(const SharedTile &tile);

// Each gives `patch` of its result.

/// `left * right`.
Tile multiply(const Patch &patch, Factor left, Factor right);
/// `sum + left * right`.
Tile accumulate(const Patch &patch, const Tile &sum, Factor left, Factor right);
/// Likewise, where `left` is the whole of the patch's rows, in registers.
Tile accumulate(const Patch &patch, const Tile &sum, const Tile &left,
                const SharedTile &right);

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_KERNELS_GPU_PRODUCTS_H
