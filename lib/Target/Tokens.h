//===- Tokens.h - Tags and their bounds in memory -------------------------===//

#ifndef MESHATTN_LIB_TARGET_TOKENS_H
#define MESHATTN_LIB_TARGET_TOKENS_H

#include "Dialect/Tile/Builder/Tiles.h"
#include "Target/Fragment.h"

namespace meshattn::kernels {

/// A `!tile.tokens`. Its members read memory, so they may only run where there
/// are some.
struct Tokens {
  /// As `tile.tokens` takes them.
  static Tokens of(Expr tags, Expr bounds, Expr row, Expr count);

  /// An i64.
  Expr count() const { return size; }
  Fragment tag(tile::Plane plane, const Coordinates &tokens) const;
  /// Whether `token` is neither padding nor past the end.
  Expr isReal(Expr token) const;
  /// Covers `length` tokens from `first` on, which are whole runs or lie within
  /// one. They may reach past the end.
  Bounds bounds(Expr first, int64_t length) const;
  /// Of one token alone, where its run's would count what follows as padding.
  Bounds boundsOf(Expr token) const;

  Expr size;
  Pointer planes, runs;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_TARGET_TOKENS_H
