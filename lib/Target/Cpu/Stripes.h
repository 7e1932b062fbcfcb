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
inline Expr stripeCount(const Arguments &sizes) {
  // A run of bounds for each chunk.
  constexpr int64_t kLeastQueries = 32;
  Expr kvHeads = max(sizes["kv_heads"], 1);
  Expr slices = max(sizes["batch"], 1) * kvHeads;
  // A key is used by the queries of its whole group.
  Expr tokens = min(sizes["keys"], sizes["queries"] * sizes["heads"] / kvHeads);
  // Every phase copies its tokens again, so stripes are no shorter than
  // `length` and no more than a phase needs to have `tasks` tasks.
  auto toMeet = [&](int64_t length, int64_t tasks) {
    return min(tokens / length, (slices + (tasks - 1)) / slices);
  };
  // Enough for a large machine where that is cheap, and for a small one anyway.
  Expr wanted = max(toMeet(1024, 256), toMeet(128, 16));
  return max(min(wanted, sizes["queries"] / kLeastQueries), 1);
}

/// One stripe, in pieces of consecutive tokens. Everything is an i64.
struct Stripe {
  /// Chunks are whole units, so the last may reach past the last token.
  /// `pieceLength` is whole units too.
  Stripe(Expr index, Expr stripes, Expr tokens, int64_t unit,
         int64_t pieceLength)
      : pieceLength(pieceLength) {
    Expr units = ceilDiv(tokens, unit), chunks = stripes * 2;
    auto chunk = [&](Expr which) -> Piece {
      Expr first = which * units / chunks;
      return {first * unit, ((which + 1) * units / chunks - first) * unit};
    };
    early = chunk(index);
    late = chunk(chunks - 1 - index);
    earlyPieces = ceilDiv(early.length, pieceLength);
    pieces = earlyPieces + ceilDiv(late.length, pieceLength);
  }

  struct Piece {
    Expr first, length;
  };
  /// Its length is `pieceLength`, or less at the end of a chunk.
  Piece operator[](Expr piece) const {
    Expr isEarly = piece < earlyPieces;
    Expr offset = select(isEarly, piece, piece - earlyPieces) * pieceLength;
    return {
        select(isEarly, early.first, late.first) + offset,
        min(select(isEarly, early.length, late.length) - offset, pieceLength)};
  }

  Piece early, late;
  int64_t pieceLength;
  Expr earlyPieces, pieces;
};

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_STRIPES_H
