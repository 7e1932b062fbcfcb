#include "Target/Hopper/Hopper.h"

#include "Target/Ampere/Ampere.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {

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
      return llvm::TypeSwitch<Attribute, MaybeSchedule>(work)
          .Case([&](AttentionWorkAttr attention) {
            AttentionWork own(attention);
            return own.has(Trait::Differentiates) ? tuneBackward(own, tuning)
                                                  : tuneForward(own, tuning);
          })
          .Case(
              [&](MatmulWorkAttr own) { return scheduleMatmul(own, tuning); });
    }
  };
  static const Hopper instance;
  return instance;
}

} // namespace meshattn::kernels::gpu::hopper
