#include "Target/Ampere/Ampere.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace meshattn::kernels::gpu::ampere {

const Backend &backend() {
  struct Ampere final : NvptxBackend {
    MaybeSchedule schedule(Attribute work, const Target &) const override {
      return llvm::TypeSwitch<Attribute, MaybeSchedule>(work)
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
