//===- Tokens.h - Tags and their bounds in memory -------------------------===//

#ifndef MESHATTN_LIB_TARGET_TOKENS_H
#define MESHATTN_LIB_TARGET_TOKENS_H

#include "Dialect/Tile/Builder/Tiles.h"
#include "Target/Fragment.h"

namespace meshattn::kernels {

/// A `!tile.tokens`. Its members read memory, so they may only run where there
/// are some.
struct Tokens {
  static constexpr int64_t kPlanes = 3, kBoundsPerRun = 4;

  /// As `tile.tokens` takes them.
  static Tokens of(Expr tags, Expr bounds, Expr row, Expr count) {
    mlir::Type i32 = count.emitter().getI32Type();
    // On a GPU, dividing an i64 is a call.
    Expr runs = ceilDiv(count.to(i32), kRunLength).to(row.type());
    return {count, Pointer{tags, i32} + row * count * kPlanes,
            Pointer{bounds, i32} + row * runs * kBoundsPerRun};
  }

  /// An i64.
  Expr count() const { return size; }
  Fragment tag(tile::Plane plane, const Coordinates &tokens) const {
    return tokens.load(planes + size * static_cast<int>(plane), size,
                       plane == tile::Plane::Position ? 0 : -1);
  }
  /// Whether `token` is neither padding nor past the end.
  Expr isReal(Expr token) const {
    return tag(tile::Plane::Segment, {Fragment::of(token)}).at(0) >= 0;
  }
  /// Covers `length` tokens from `first` on, which are whole runs or lie within
  /// one. They may reach past the end.
  Bounds bounds(Expr first, int64_t length) const {
    Expr firstRun = first >> llvm::ConstantLog2<kRunLength>();
    Expr runCount = ceilDiv(size.to(first.type()), kRunLength);
    auto load = [&](Expr run) -> Bounds {
      Expr stored = runs.load(min(run, runCount - 1) * kBoundsPerRun,
                              kBoundsPerRun, /*alignment=*/16);
      Expr exists = run < runCount;
      return {stored.lane(0), stored.lane(1),
              select(exists, stored.lane(2), -1),
              select(exists, stored.lane(3), -1)};
    };
    Bounds initial = load(firstRun);
    if (length <= kRunLength)
      return initial;
    return fold(first.emitter().constant(first.type(), 1), length / kRunLength,
                1, initial, [&](Expr step, const Bounds &known) {
                  return known.join(load(firstRun + step));
                });
  }
  /// Of one token alone, where its run's would count what follows as padding.
  Bounds boundsOf(Expr token) const {
    Coordinates one{Fragment::of(token)};
    Expr position = tag(tile::Plane::Position, one).at(0);
    Expr segment = max(tag(tile::Plane::Segment, one).at(0), -1);
    return {position, position, segment, segment};
  }

  Expr size;
  Pointer planes, runs;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_TARGET_TOKENS_H
