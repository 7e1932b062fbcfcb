#include "Target/Cpu/Stripes.h"

using namespace mlir;

namespace meshattn::kernels::cpu {
namespace {

/// Every phase copies its tokens again, so stripes are no shorter than `length`
/// and no more than a phase needs to have `tasks` tasks.
struct Aim {
  int64_t length, tasks;
};
/// Enough for a large machine where that is cheap, and for a small one anyway.
constexpr Aim kAims[] = {{1024, 256}, {128, 16}};
/// A run of bounds for each chunk.
constexpr int64_t kLeastQueries = 32;

} // namespace

Expr stripeCount(const Arguments &sizes) {
  Expr kvHeads = max(sizes["kv_heads"], 1);
  Expr slices = max(sizes["batch"], 1) * kvHeads;
  // A key is used by the queries of its whole group.
  Expr tokens = min(sizes["keys"], sizes["queries"] * sizes["heads"] / kvHeads);
  auto toMeet = [&](const Aim &aim) {
    return min(tokens / aim.length, (slices + (aim.tasks - 1)) / slices);
  };
  return max(min(max(toMeet(kAims[0]), toMeet(kAims[1])),
                 sizes["queries"] / kLeastQueries),
             1);
}

Stripe::Stripe(Expr index, Expr stripes, Expr tokens, int64_t unit,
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

Stripe::Piece Stripe::operator[](Expr piece) const {
  Expr isEarly = piece < earlyPieces;
  Expr offset = select(isEarly, piece, piece - earlyPieces) * pieceLength;
  return {
      select(isEarly, early.first, late.first) + offset,
      min(select(isEarly, early.length, late.length) - offset, pieceLength)};
}

} // namespace meshattn::kernels::cpu
