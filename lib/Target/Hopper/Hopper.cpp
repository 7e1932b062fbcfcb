#include "Target/Hopper/Hopper.h"

#include "Target/Ampere/Ampere.h"
#include "Target/Hopper/Tma.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {

std::vector<TensorMap> mapOperands(IntegerLookup integer,
                                   const AttentionWork &work, int64_t queries,
                                   int64_t keys) {
  auto ofKeys = [&](StringRef name, int64_t width) {
    return mapRows(integer, name, name, "keys", "kv_heads", work.type, keys,
                   width);
  };
  return {mapRows(integer, "q", "q", "queries", "heads", work.type, queries,
                  work.headSize),
          ofKeys("k", work.headSize), ofKeys("v", work.valueSize)};
}

static std::vector<Tuning> attentionTunings(AttentionWorkAttr work) {
  AttentionWork own(work);
  if (own.type.isF32() || own.has(Trait::Decodes) ||
      own.widest() > ampere::kMaxHeadSize)
    return {};
  return own.has(Trait::Differentiates) ? backwardTunings(own)
                                        : forwardTunings(own);
}

const Backend &backend() {
  struct Hopper final : NvptxBackend {
    Chip chipOf(const ScheduledKernel &kernel) const override {
      return kernel.tuning ? Chip{"sm_90a", "+ptx81"} : ampere::kChip;
    }

    MaybeSchedule schedule(Attribute work,
                           const Target &target) const override {
      return ampere::backend().schedule(work, target);
    }

    std::vector<Tuning> tunings(Attribute work) const override {
      return llvm::TypeSwitch<Attribute, std::vector<Tuning>>(work)
          .Case(attentionTunings)
          .Case(matmulTunings)
          .Default(std::vector<Tuning>());
    }

    MaybeSchedule tuned(Attribute work, const Tuning &tuning) const override {
      if (auto matmul = dyn_cast<MatmulWorkAttr>(work))
        return scheduleMatmul(matmul, tuning);
      AttentionWork own(work);
      return own.has(Trait::Differentiates) ? tuneBackward(own, tuning)
                                            : tuneForward(own, tuning);
    }
  };
  static const Hopper instance;
  return instance;
}

} // namespace meshattn::kernels::gpu::hopper
