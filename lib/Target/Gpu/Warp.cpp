#include "Target/Gpu/Warp.h"

#include "Target/Gpu/Entry.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

static Expr shuffle(Expr value, Expr lane, mlir::gpu::ShuffleMode mode) {
  Emitter &emit = value.emitter();
  if (value.type().getIntOrFloatBitWidth() == 64) {
    Expr bits = value.bitcast(emit.getI64Type());
    auto word = [&](Expr part) {
      return shuffle(part.to(lane.type()), lane, mode).zeroExtend(bits.type());
    };
    Expr low = word(bits);
    return (low | word(bits >> 32) << 32).bitcast(value.type());
  }
  return emit.wrap(
      mlir::gpu::ShuffleOp::create(emit, value.value(), lane.value(),
                                   emit.i32(kWarpSize).value(), mode)
          .getShuffleResult());
}

Expr valueOfLane(Expr value, Expr lane) {
  return shuffle(value, lane, mlir::gpu::ShuffleMode::IDX);
}

Expr reduceAcrossLanes(Expr value, int64_t lanes, Combiner combine) {
  for (int64_t distance = 1; distance < lanes; distance *= 2)
    value = combine(value, shuffle(value, value.emitter().i32(distance),
                                   mlir::gpu::ShuffleMode::XOR));
  return value;
}

Expr ballot(Expr condition) {
  Emitter &emit = condition.emitter();
  return emit.make<NVVM::VoteSyncOp>(emit.getI32Type(), emit.i32(-1), condition,
                                     NVVM::VoteSyncKind::ballot);
}

Expr inAnyLane(Expr condition) {
  Emitter &emit = condition.emitter();
  return emit.make<NVVM::VoteSyncOp>(emit.getI1Type(), emit.i32(-1), condition,
                                     NVVM::VoteSyncKind::any);
}

Expr ThreadLayout::exp2(Expr x, double factor) const {
  return x.emitter().make<math::Exp2Op>((x * factor).value());
}

Expr ThreadLayout::log(Expr x) const {
  return x.emitter().make<math::LogOp>(x.value());
}

Expr ThreadLayout::reciprocal(Expr x) const {
  return x.emitter().make<NVVM::RcpApproxFtzF32Op>(x.type(), x.value());
}

void ThreadLayout::add(Pointer to, Expr value, Expr) const {
  reduceInto(to, value);
}

Warp::Warp(Expr thread, Type type) : lane(thread % kWarpSize), type(type) {}

Expr Warp::reduceAcrossThreads(Expr value, Combiner combine) const {
  return reduceAcrossLanes(value, 4, combine);
}

Fragment Warp::rescale(const Fragment &accumulator,
                       const Fragment &correction) const {
  Emitter &emit = lane.emitter();
  Expr changes = emit.boolean(false);
  for (Expr factor : correction.values())
    changes = changes | (factor != 1);
  return accumulator.with(emit.choose(
      inAnyLane(changes), [&] { return (accumulator * correction).values(); },
      [&] { return accumulator.values(); }));
}

} // namespace meshattn::kernels::gpu
