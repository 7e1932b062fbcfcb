#include "Target/Hopper/Barriers.h"

#include "Target/Gpu/InlinePtx.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {

Expr electLane(Emitter &emit) {
  return emit.make<NVVM::ElectSyncOp>(emit.getI1Type(), /*membermask=*/Value());
}

void syncWarp(Emitter &emit) { NVVM::SyncWarpOp::create(emit, emit.i32(-1)); }

void fenceAsyncProxy(Emitter &emit) {
  NVVM::FenceProxyOp::create(
      emit, NVVM::ProxyKind::async_shared,
      emit.getAttr<NVVM::SharedSpaceAttr>(NVVM::SharedSpace::shared_cta));
}

void Mbarrier::initialize(int64_t arrivals) const {
  Emitter &emit = word.address.emitter();
  NVVM::MBarrierInitOp::create(emit, word.address, emit.i32(arrivals),
                               /*predicate=*/Value());
}

void Mbarrier::arriveAlone() const {
  NVVM::MBarrierArriveOp::create(word.address.emitter(), /*res=*/Type(),
                                 word.address, /*count=*/Value());
}

void Mbarrier::arrive(int64_t blocks) const {
  Emitter &emit = word.address.emitter();
  syncWarp(emit);
  emit.when(electLane(emit), [&] {
    if (blocks == 1)
      return arriveAlone();
    Type i32 = emit.getI32Type();
    Expr own = emit.make<LLVM::PtrToIntOp>(i32, word.address.value());
    for (int64_t rank = 0; rank < blocks; ++rank)
      inlinePtx(emit, "mbarrier.arrive.shared::cluster.b64 _, [$0];", {},
                inlinePtx(emit, "mapa.shared::cluster.u32 $0, $1, $2;", i32,
                          {own, emit.i32(rank)}));
  });
}

void Mbarrier::wait(Expr parity) const {
  Emitter &emit = parity.emitter();
  emit.loopWhile(
      {},
      [&](const Exprs &) {
        return !emit.make<NVVM::MBarrierTryWaitOp>(
            emit.getI1Type(), word.address, parity, /*ticks=*/Value());
      },
      [](const Exprs &none) { return none; });
}

void Pipeline::initialize(int64_t writers, int64_t readers) const {
  for (int64_t index = 0; index < stages; ++index) {
    Expr cursor = start.address.emitter().i32(index);
    full(cursor).initialize(writers);
    empty(cursor).initialize(readers);
  }
}

// With a power of two, a cursor just counts. Otherwise it starts again after
// two laps, which saves dividing.

Expr Pipeline::next(Expr cursor) const {
  return llvm::isPowerOf2_64(stages)
             ? cursor + 1
             : select(cursor == 2 * stages - 1, 0, cursor + 1);
}

Expr Pipeline::stage(Expr cursor) const {
  return llvm::isPowerOf2_64(stages)
             ? cursor & (stages - 1)
             : select(cursor < stages, cursor, cursor - stages);
}

Expr Pipeline::lap(Expr cursor) const {
  return llvm::isPowerOf2_64(stages) ? (cursor >> llvm::Log2_64(stages)) & 1
                                     : (cursor >= stages).to(cursor.type());
}

Mbarrier Pipeline::full(Expr cursor) const {
  return {start + stage(cursor) * Mbarrier::kBytes};
}

Mbarrier Pipeline::empty(Expr cursor) const {
  return {full(cursor).word + stages * Mbarrier::kBytes};
}

// nvvm.barrier.arrive lowers only to inline PTX, in a pass of its own.
void NamedBarrier::arrive() const {
  Emitter &emit = id.emitter();
  LLVM::CallIntrinsicOp::create(
      emit, emit.getStringAttr("llvm.nvvm.barrier.cta.arrive.aligned.count"),
      ValueRange(unwrap({id, emit.i32(threads)})));
}

void NamedBarrier::arriveAndWait() const {
  Emitter &emit = id.emitter();
  NVVM::BarrierOp::create(emit, /*res=*/Type(), id, emit.i32(threads),
                          NVVM::BarrierReductionAttr(),
                          /*reductionPredicate=*/Value());
}

} // namespace meshattn::kernels::gpu::hopper
