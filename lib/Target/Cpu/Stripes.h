//===- Stripes.h - Backward tasks that never add to the same row ----------===//
//
// A KV head's keys are cut into n stripes, and so are its queries. In phase p,
// the task of key stripe s takes query stripe (s + p) mod n. Nothing else then
// adds to its rows of dQ, dK or dV, and each row's sum has a fixed order.
//
// A stripe is two chunks, mirrored about the middle. With three stripes:
//
//   tokens   0 ............................ count
//   stripe   | 0  | 1  | 2  | 2  | 1  | 0  |
//
// A causal mask thus leaves every task half of its pairs, in every phase.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_STRIPES_H
#define MESHATTN_LIB_TARGET_CPU_STRIPES_H

#include "Dialect/Tile/Builder/Emit.h"

namespace meshattn::kernels::cpu {

/// n, for a launch and in its kernel. It depends on the sizes alone, so results
/// do not depend on the number of threads.

Expr stripeCount(const Arguments &sizes);

/// One stripe, in pieces of consecutive tokens. Everything is an i64.
class Stripe {
public:
  /// Chunks are whole units, so the last may reach past the last token.
  /// `pieceLength` is whole units too.
  Stripe(Expr index, Expr stripes, Expr tokens, int64_t unit,
         int64_t pieceLength);

  struct Piece {
    /// The length is `pieceLength`, or less at the end of a chunk.
    Expr first, length;
  };
  Expr pieceCount() const { return pieces; }
  Piece operator[](Expr piece) const;

private:
  Piece early, late;
  int64_t pieceLength;
  Expr earlyPieces, pieces;
};

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_STRIPES_H
