#include "Target/Hopper/Roles.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {

constexpr int64_t kMultiprocessorRegisters = 1 << 16;
constexpr int64_t kThreadRegisters = 255;
/// Threads get registers so many at a time.
constexpr int64_t kRegisterUnit = 8;

Expr uniform(Expr value) { return valueOfLane(value, value.emitter().i32(0)); }

Expr pinned(Expr value, Expr lane) { return valueOfLane(value, lane); }

static Expr reduce(NVVM::ReduxKind how, Expr value) {
  Emitter &emit = value.emitter();
  return emit.make<NVVM::ReduxOp>(value.type(), value, how, emit.i32(-1));
}

Expr leastOfLanes(Expr value) { return reduce(NVVM::ReduxKind::MIN, value); }

Bounds Producer::commonBounds(const Tokens &tokens, Expr first,
                              int64_t count) const {
  Bounds own = tokens.bounds(first + min(lane * kRunLength, count - kRunLength),
                             kRunLength);
  using enum NVVM::ReduxKind;
  return {reduce(MIN, own.minPosition), reduce(MAX, own.maxPosition),
          reduce(MIN, own.minSegment), reduce(MAX, own.maxSegment)};
}

// The last few runs may overlap those before.
Bounds Producer::ownBounds(const Tokens &tokens, Expr first,
                           int64_t count) const {
  int64_t runsAtOnce = registers / kRegisterUnit - 2;
  Emitter &emit = first.emitter();
  int64_t piece = std::min(count, runsAtOnce * kRunLength);
  auto joinPiece = [&](Expr offset, const Exprs &known) {
    Bounds next = tokens.bounds(first + min(offset, count - piece), piece);
    return Bounds::of(known).join(next).values();
  };
  Expr least = emit.i32(INT32_MIN), greatest = emit.i32(INT32_MAX);
  Exprs all = emit.loop(emit.i32(0), count, piece,
                        {greatest, least, greatest, least}, joinPiece);
  keepLastLoopRolled(emit);
  return Bounds::of(all);
}

int64_t Roles::initialRegisters() const {
  return std::min(kThreadRegisters, kMultiprocessorRegisters / threads() /
                                        kRegisterUnit * kRegisterUnit);
}

int64_t Roles::consumerRegisters() const {
  if (consumers == 1)
    return kThreadRegisters;
  // There are only those that the block was launched with to share out.
  int64_t each = initialRegisters() / kRegisterUnit;
  int64_t left = each * (consumers + 1) - producerRegisters / kRegisterUnit;
  return left / consumers * kRegisterUnit;
}

void Roles::run(const Entry &entry, function_ref<void()> initialize,
                function_ref<void(const Producer &)> produce,
                function_ref<void(const Consumer &)> consume) const {
  Emitter &emit = entry.thread.emitter();
  // ptxas ignores setmaxnreg unless it knows a thread's share at the start.
  allowAllRegisters(emit);
  emit.when(entry.thread == 0, [&] {
    initialize();
    NVVM::FenceMbarrierInitOp::create(emit);
  });
  auto meetCluster = [&] {
    NVVM::ClusterArriveOp::create(emit, /*aligned=*/UnitAttr());
    NVVM::ClusterWaitOp::create(emit, /*aligned=*/UnitAttr());
  };
  if (cluster > 1) {
    emit.getBlock()->getParentOp()->setAttr(
        NVVM::NVVMDialect::getClusterDimAttrName(),
        emit.getDenseI32ArrayAttr({static_cast<int32_t>(cluster), 1, 1}));
    meetCluster();
  } else {
    barrier(emit);
  }

  auto setRegisters = [&](NVVM::SetMaxRegisterAction change, int64_t count) {
    // Two warpgroups have all that a thread can name from the start.
    if (consumers > 1)
      NVVM::SetMaxRegisterOp::create(emit, count, change);
  };
  Expr warp = uniform(entry.thread / kWarpSize);
  emit.when(
      warp < kGroupWarps,
      [&] {
        setRegisters(NVVM::SetMaxRegisterAction::decrease, producerRegisters);
        produce({warp, entry.thread % kWarpSize, producerRegisters});
      },
      [&] {
        setRegisters(NVVM::SetMaxRegisterAction::increase, consumerRegisters());
        consume({uniform(entry.thread / kGroupThreads - 1),
                 {entry.thread % kGroupThreads, kGroupThreads},
                 {max(entry.thread - kGroupThreads, 0),
                  consumers * kGroupThreads}});
      });
  // No block may end while another can still arrive at its mbarriers.
  if (cluster > 1)
    meetCluster();
}

} // namespace meshattn::kernels::gpu::hopper
