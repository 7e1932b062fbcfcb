//===- NonFinite.h - Finding NaN and infinities, and replacing them -------===//

#ifndef MESHATTN_LIB_TARGET_NONFINITE_H
#define MESHATTN_LIB_TARGET_NONFINITE_H

#include "Dialect/Tile/Builder/Tiles.h"

namespace meshattn::kernels {

/// Replaces each NaN and infinity in `bytes` of floats by a large number of its
/// sign, whose products do not overflow in f32. The memory is whole, aligned
/// vectors of `vectorBytes`, which `threads` share out. This is the i32
/// `thread`.
void capNonFinite(Pointer floats, int64_t bytes, int64_t vectorBytes,
                  Expr thread, int64_t threads);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_TARGET_NONFINITE_H
