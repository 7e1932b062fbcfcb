//===- Products.h - A warp's matrix products ------------------------------===//
//
// f16 and bf16 multiply with ldmatrix and mma.sync. Its left operand has the
// layout of its accumulator, so one product's result can go into the next
// without leaving its registers. f32 keeps that layout and multiplies with
// FMAs, as tensor cores would round its operands.
//
// A right factor of i8 is widened exactly, in registers. ldmatrix moves it as
// pairs, so a thread gets 4 neighbours out of each 16 elements of a row where
// mma.sync expects two pairs. No value then changes threads: the left factor
// is loaded in that order too, or the result is held in it.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_AMPERE_PRODUCTS_H
#define MESHATTN_LIB_TARGET_AMPERE_PRODUCTS_H

#include "Target/Gpu/Patch.h"

namespace meshattn::kernels::gpu {

/// A matrix in shared memory, or its transpose.
struct Factor {
  Factor(const SharedTile &tile) : Factor(tile, tile.element()) {}
  /// Only a right factor's `type` may differ from its tile's, which is then i8.
  Factor(const SharedTile &tile, mlir::Type type) : tile(tile), type(type) {}

  const SharedTile &tile;
  mlir::Type type;
  bool isTransposed = false;
};

Factor transposed(Factor factor);

/// A left factor of many products, whose right factors are transposed tiles of
/// `rightElement`. Tensor cores keep it in registers, and then need `tile` no
/// longer.
struct KeptFactor {
  KeptFactor(const Patch &patch, const SharedTile &tile,
             mlir::Type rightElement);

  const SharedTile &tile;
  /// For each 16 of the patch's rows, one for each 16 of depth.
  llvm::SmallVector<llvm::SmallVector<mlir::Value>> operands;
};

/// How `accumulate` wants `patch` held, if its right factor is a tile of
/// `element`, not transposed, that is multiplied as `type`.
Patch patchFor(const Patch &patch, mlir::Type element, mlir::Type type);

// Each gives `patch` of its result.

/// `left * right`.
Fragment multiply(const Patch &patch, Factor left, Factor right);
Fragment multiply(const Patch &patch, const KeptFactor &left, Factor right);
/// `sum + left * right`.
Fragment accumulate(const Patch &patch, const Fragment &sum, Factor left,
                    Factor right);
/// Likewise, where `left` is the whole of the patch's rows, in registers.
Fragment accumulate(const Patch &patch, const Fragment &sum,
                    const Fragment &left, Factor right);

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_AMPERE_PRODUCTS_H
