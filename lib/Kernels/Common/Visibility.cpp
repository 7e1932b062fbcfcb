#include "Kernels/Common/Visibility.h"

using namespace mlir;

namespace meshattn::kernels {

namespace {
enum TagPlane : uint8_t { kIndex, kPosition, kSegment, kPlaneCount };
constexpr int64_t kBoundsPerRun = 4;
} // namespace

Tokens::Tokens(const Arguments &arguments, StringRef side, Expr count,
               Expr batch)
    : tokenCount(count) {
  Type i32 = count.emitter().getI32Type();
  Expr row = min(batch, arguments[(side + "_tag_rows").str()] - 1);
  tagPlanes = arguments.buffer((side + "_tags").str(), i32) +
              row * count * int{kPlaneCount};
  runBounds = arguments.buffer((side + "_bounds").str(), i32) +
              row * ceilDiv(count, kRunLength) * kBoundsPerRun;
}

Tile Tokens::segments(const Coordinates &tokens) const {
  return tokens.load(tagPlanes + tokenCount * int{kSegment}, tokenCount, -1);
}

Expr Tokens::isReal(Expr token) const {
  return segments({Tile::filled(1, 1, token)}).at(0) >= 0;
}

Tags Tokens::tags(const Coordinates &tokens) const {
  return {tokens.load(tagPlanes + tokenCount * int{kPosition}, tokenCount, 0),
          segments(tokens)};
}

Bounds Tokens::bounds(Expr first, int64_t length) const {
  Emitter &emit = first.emitter();
  Expr firstRun = first >> llvm::ConstantLog2<kRunLength>();
  Expr runCount = ceilDiv(tokenCount, kRunLength).to(first.type());
  auto load = [&](Expr run) -> Exprs {
    Expr stored = runBounds.load(min(run, runCount - 1) * kBoundsPerRun,
                                 kBoundsPerRun, /*alignment=*/16);
    Expr exists = run < runCount;
    return {stored.lane(0), stored.lane(1), select(exists, stored.lane(2), -1),
            select(exists, stored.lane(3), -1)};
  };
  Exprs all = load(firstRun);
  if (length > kRunLength) {
    all = emit.loop(emit.constant(first.type(), 1), length / kRunLength, 1, all,
                    [&](Expr step, Exprs known) -> Exprs {
                      Exprs next = load(firstRun + step);
                      return {min(known[0], next[0]), max(known[1], next[1]),
                              min(known[2], next[2]), max(known[3], next[3])};
                    });
  }
  return {all[0], all[1], all[2], all[3]};
}

TileClass Visibility::classify(const Bounds &queries,
                               const Bounds &keys) const {
  Expr lowest = max(max(queries.minSegment, keys.minSegment), 0);
  Expr visible = lowest <= min(queries.maxSegment, keys.maxSegment);
  Expr full = visible & (min(queries.minSegment, keys.minSegment) ==
                         max(queries.maxSegment, keys.maxSegment));
  if (causal) {
    visible = visible & (keys.minPosition <= queries.maxPosition);
    full = full & (keys.maxPosition <= queries.minPosition);
  }
  return {visible, full};
}

Tile Visibility::mask(const Tags &queries, const Tags &keys) const {
  // Padded queries and padded keys get segments that cannot be equal, which
  // leaves one comparison for each pair.
  Tile querySegments =
      map([](Expr id) { return max(id, -1); }, queries.segment);
  Tile keySegments =
      map([](Expr id) { return select(id < 0, -2, id); }, keys.segment);
  auto sees = [&](Expr querySegment, Expr keySegment, Expr queryPosition,
                  Expr keyPosition) {
    Expr visible = querySegment == keySegment;
    if (causal)
      visible = visible & (keyPosition <= queryPosition);
    return visible;
  };
  return map(sees, querySegments, keySegments, queries.position, keys.position);
}

} // namespace meshattn::kernels
