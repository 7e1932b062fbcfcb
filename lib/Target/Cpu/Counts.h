//===- Counts.h - Arithmetic for the compiler and the kernel alike --------===//
//
// A launch and its kernel must agree on how the work is cut into tasks. With
// these, one rule serves both: on integers, and on expressions.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_COUNTS_H
#define MESHATTN_LIB_TARGET_CPU_COUNTS_H

#include "Dialect/Tile/Builder/Emit.h"

namespace meshattn::kernels::cpu {

inline int64_t least(int64_t a, int64_t b) { return std::min(a, b); }
inline int64_t greatest(int64_t a, int64_t b) { return std::max(a, b); }
inline Expr least(Expr a, Operand b) { return min(a, b); }
inline Expr greatest(Expr a, Operand b) { return max(a, b); }

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_COUNTS_H
