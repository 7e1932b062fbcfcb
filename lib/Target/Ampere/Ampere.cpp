#include "Target/Ampere/Ampere.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace meshattn::kernels::gpu::ampere {

static MaybeSchedule scheduleAttention(AttentionWorkAttr stated) {
  AttentionWork work(stated);
  bool isWide = work.widest() > kMaxHeadSize;
  if (work.has(Trait::Differentiates) && isWide)
    return llvm::createStringError("a GPU's tiles take head sizes up to %d",
                                   kMaxHeadSize);
  if (work.has(Trait::Differentiates))
    return scheduleBackward(work);
  if (isWide)
    return scheduleByWarp(work);
  return work.has(Trait::Decodes) ? scheduleDecode(work)
                                  : scheduleForward(work);
}

const Backend &backend() {
  struct Ampere final : NvptxBackend {
    Chip chipOf(const ScheduledKernel &) const override { return kChip; }

    MaybeSchedule schedule(Attribute work, const Target &) const override {
      return llvm::TypeSwitch<Attribute, MaybeSchedule>(work)
          .Case(scheduleAttention)
          .Case(scheduleMatmul)
          .Case(scheduleGrid)
          .Default([](Attribute) {
            return llvm::createStringError("no schedule is for its work");
          });
    }
  };
  static const Ampere instance;
  return instance;
}

} // namespace meshattn::kernels::gpu::ampere
