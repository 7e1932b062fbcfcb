#include "Target/Tokens.h"

using namespace mlir;

namespace meshattn::kernels {

using tile::Plane;

constexpr int64_t kPlanes = 3, kBoundsPerRun = 4;

Tokens Tokens::of(Expr tags, Expr bounds, Expr row, Expr count) {
  Type i32 = count.emitter().getI32Type();
  // On a GPU, dividing an i64 is a call.
  Expr runs = ceilDiv(count.to(i32), kRunLength).to(row.type());
  return {count, Pointer{tags, i32} + row * count * kPlanes,
          Pointer{bounds, i32} + row * runs * kBoundsPerRun};
}

Fragment Tokens::tag(Plane plane, const Coordinates &tokens) const {
  return tokens.load(planes + size * static_cast<int>(plane), size,
                     plane == Plane::Position ? 0 : -1);
}

Expr Tokens::isReal(Expr token) const {
  return tag(Plane::Segment, {Fragment::of(token)}).at(0) >= 0;
}

Bounds Tokens::bounds(Expr first, int64_t length) const {
  Emitter &emit = first.emitter();
  Expr firstRun = first >> llvm::ConstantLog2<kRunLength>();
  Expr runCount = ceilDiv(size.to(first.type()), kRunLength);
  auto load = [&](Expr run) -> Bounds {
    Expr stored = runs.load(min(run, runCount - 1) * kBoundsPerRun,
                            kBoundsPerRun, /*alignment=*/16);
    Expr exists = run < runCount;
    return {stored.lane(0), stored.lane(1), select(exists, stored.lane(2), -1),
            select(exists, stored.lane(3), -1)};
  };
  Bounds initial = load(firstRun);
  if (length <= kRunLength)
    return initial;
  auto joinRun = [&](Expr step, const Exprs &known) {
    return Bounds::of(known).join(load(firstRun + step)).values();
  };
  return Bounds::of(emit.loop(emit.constant(first.type(), 1),
                              length / kRunLength, 1, initial.values(),
                              joinRun));
}

Bounds Tokens::boundsOf(Expr token) const {
  Coordinates one{Fragment::of(token)};
  Expr position = tag(Plane::Position, one).at(0);
  Expr segment = max(tag(Plane::Segment, one).at(0), -1);
  return {position, position, segment, segment};
}

} // namespace meshattn::kernels
