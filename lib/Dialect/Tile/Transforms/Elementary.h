//===- Elementary.h - Elementary functions, without a library -------------===//
//
// A kernel may call neither libm nor libdevice, so these are written out in
// operations that every target has. They take f32 scalars or vectors, never
// branch, follow C on infinities and NaN, and are within two or three units in
// the last place. Upstream's approximations lose more than that on large
// arguments, and positions are large.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_DIALECT_TILE_TRANSFORMS_ELEMENTARY_H
#define MESHATTN_LIB_DIALECT_TILE_TRANSFORMS_ELEMENTARY_H

#include "Dialect/Tile/Builder/Tiles.h"

namespace meshattn::kernels::elementary {

constexpr int64_t kMantissaBits = 23;
constexpr int64_t kExponentBias = 127;

/// Adding these to an f32 or an f64 rounds it to an integer, which is then in
/// the low bits of the sum.
constexpr double kRound = 0x1.8p23, kRoundWide = 0x1.8p52;

/// Between a float and the integer with its bits. These, and all down to
/// `powFrom`, take f64 too.
Expr bitsOf(Expr x);
Expr floatOf(Expr bits);

/// Coefficients run from the highest power down.
Expr polynomial(Expr x, llvm::ArrayRef<double> coefficients);

/// As `min` and `max`, for floats that were once f16. LLVM would narrow those
/// again, and then call libm.
Expr lesser(Expr x, Expr y);
Expr greater(Expr x, Expr y);
/// NaN stays NaN.
Expr clamp(Expr x, double limit);
Expr copySign(Expr size, Expr sign);
Expr floor(Expr x);
Expr trunc(Expr x);
/// Ties go away from zero.
Expr round(Expr x);
Expr roundEven(Expr x);
Expr sqrt(Expr x);
/// Given the logarithm of the rounded `x + 1`.
Expr log1pFrom(Expr x, Expr ofSum);
/// Given `e^(y log |x|)`.
Expr powFrom(Expr x, Expr y, Expr size);

Expr exp(Expr x);
Expr exp2(Expr x);
Expr expm1(Expr x);
Expr log(Expr x);
Expr log1p(Expr x);
Expr log2(Expr x);
Expr pow(Expr x, Expr y);
Expr erf(Expr x);
Expr sin(Expr x);
Expr cos(Expr x);
/// Softcap puts this in the main loop, so it takes the target's fast steps.
Expr tanh(Expr x);

} // namespace meshattn::kernels::elementary

#endif // MESHATTN_LIB_DIALECT_TILE_TRANSFORMS_ELEMENTARY_H
