//===- Products.h - A warp's matrix products ------------------------------===//
//
// f16 and bf16 multiply with ldmatrix and mma.sync. f32 keeps that layout and
// multiplies with FMAs, as tensor cores would round its operands.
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

/// `patch` of `sum + left * right`, or without a sum of `left * right`.
Fragment multiply(const Patch &patch, const LeftFactor &left,
                  const Factor &right, const std::optional<Fragment> &sum = {});

/// A left factor of many products, whose right factors are transposed tiles of
/// `rightElement`. Tensor cores keep it in registers, and then need `tile` no
/// longer.
LeftFactor keep(const Patch &patch, const SharedTile &tile,
                mlir::Type rightElement);

/// How `multiply` wants `patch` held, if its right factor is a tile of
/// `element`, not transposed, that is multiplied as `type`.
Patch patchFor(const Patch &patch, mlir::Type element, mlir::Type type);

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_AMPERE_PRODUCTS_H
