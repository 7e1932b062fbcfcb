//===- Doubles.h - Elementary functions of f64 ----------------------------===//
//
// As those of Elementary.h, on the same terms. Only a function that has asked
// for f64 gets them, so they are written to be plain and not to be short.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_DIALECT_TILE_TRANSFORMS_DOUBLES_H
#define MESHATTN_LIB_DIALECT_TILE_TRANSFORMS_DOUBLES_H

#include "Dialect/Tile/Builder/Tiles.h"

namespace meshattn::kernels::doubles {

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
Expr tanh(Expr x);

} // namespace meshattn::kernels::doubles

#endif // MESHATTN_LIB_DIALECT_TILE_TRANSFORMS_DOUBLES_H
