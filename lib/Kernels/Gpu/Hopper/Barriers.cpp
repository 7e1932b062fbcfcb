#include "Kernels/Gpu/Hopper/Barriers.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {

Expr electLane(Emitter &emit) {
  return inlinePtx(emit, "elect.sync _|$0, -1;", {emit.getI1Type()})[0];
}

void fenceAsyncProxy(Emitter &emit) {
  inlinePtx(emit, "fence.proxy.async.shared::cta;");
}

void Mbarrier::initialize(int64_t arrivals) const {
  inlinePtx(word.address.emitter(),
            "mbarrier.init.shared::cta.b64 [$0], " + Twine(arrivals) + ";", {},
            {word.address});
}

void Mbarrier::arriveAlone() const {
  inlinePtx(word.address.emitter(), "mbarrier.arrive.shared::cta.b64 _, [$0];",
            {}, {word.address});
}

void Mbarrier::arrive() const {
  Emitter &emit = word.address.emitter();
  // An election orders no memory.
  inlinePtx(emit, "bar.warp.sync -1;");
  inlinePtx(emit, "@$0 mbarrier.arrive.shared::cta.b64 _, [$1];", {},
            {electLane(emit), word.address});
}

void Mbarrier::wait(Expr parity) const {
  inlinePtx(parity.emitter(),
            "{\n"
            "\t.reg .pred ended;\n"
            "retry${:uid}:\n"
            "\tmbarrier.try_wait.parity.shared::cta.b64 ended, [$0], $1;\n"
            "\t@!ended bra retry${:uid};\n"
            "\t}",
            {}, {word.address, parity});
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

void NamedBarrier::arrive() const {
  inlinePtx(id.emitter(), "bar.arrive $0, " + Twine(threads) + ";", {}, {id});
}

void NamedBarrier::arriveAndWait() const {
  inlinePtx(id.emitter(), "bar.sync $0, " + Twine(threads) + ";", {}, {id});
}

} // namespace meshattn::kernels::gpu::hopper
