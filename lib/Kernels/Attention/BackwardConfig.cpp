#include "Kernels/Attention/BackwardConfig.h"

#include "Target/Ampere/Backward.h"
#include "Target/Cpu/Backward.h"
#include "Target/Hopper/Backward.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "meshattn/Kernels/Splits.h"

using namespace mlir;

namespace meshattn::kernels {

namespace {

class BackwardKernel final : public Kernel {
public:
  explicit BackwardKernel(BackwardConfig config) : config(std::move(config)) {}

  std::string name() const override { return "backward" + config.suffix(); }

  std::vector<Parameter> parameters() const override {
    using enum Parameter::Kind;
    SmallVector<Parameter> own = {{"dq", Output},
                                  {"dk", Output},
                                  {"dv", Output},
                                  {kPhase.str(), Integer}};
    if (config.biasGrad)
      own.push_back({"dbias", Output});
    if (config.alibiGrad)
      own.push_back({"dslopes", Output});
    return config.parametersWith(own);
  }

  Resources resources(const Target &target) const override {
    return target.isGpu() ? gpu::backwardResources(config, target)
                          : cpu::backwardResources(config, target);
  }

  int64_t blockCount(const Target &target,
                     IntegerLookup integer) const override {
    return target.isGpu() ? gpu::backwardBlockCount(config, target, integer)
                          : cpu::backwardBlockCount(config, target, integer);
  }

  int64_t phaseCount(const Target &target,
                     IntegerLookup integer) const override {
    return target.isGpu() ? gpu::backwardPhaseCount(config, target, integer)
                          : cpu::backwardPhaseCount(config, target, integer);
  }

  std::vector<Tuning> tunings(const Target &target) const override {
    return gpu::hopper::backwardTunings(config, target);
  }

  std::unique_ptr<Kernel>
  tuned(const Target &, const Tuning &tuning,
        function_ref<InFlightDiagnostic()> emitError) const override {
    return gpu::hopper::tuneBackward(*this, config, tuning, emitError);
  }

  OwningOpRef<ModuleOp> generate(MLIRContext *context,
                                 const Target &target) const override {
    if (config.writes && !target.isGpu()) {
      emitError(UnknownLoc::get(context))
          << "kernel " << name() << " has 'writes', which only a GPU takes";
      return nullptr;
    }
    return target.isGpu()
               ? gpu::generateBackward(context, *this, config, target)
               : cpu::generateBackward(context, *this, config, target);
  }

private:
  BackwardConfig config;
};

} // namespace

bool keysFillGpu(int64_t batch, int64_t keys, int64_t kvHeads) {
  // Four waves on an H100, so that the longest block is not the last to end.
  constexpr int64_t kBlocks = 512, kTileKeys = 128;
  return batch * kvHeads * llvm::divideCeilSigned(keys, kTileKeys) >= kBlocks;
}

std::string BackwardConfig::suffix() const {
  return sharedSuffix() + (deterministic ? "_deterministic" : "") +
         (dlse ? "_dlse" : "") + (biasGrad ? "_dbias" : "") +
         (alibiGrad ? "_dslopes" : "") +
         (!writes          ? ""
          : writes.isF32() ? "_written"
                           : "_rounded");
}

std::vector<Parameter>
BackwardConfig::parametersWith(ArrayRef<Parameter> own) const {
  using enum Parameter::Kind;
  SmallVector<Parameter> all = {{"dout", Input},
                                {"lse", Input},
                                {"delta", Input},
                                {"real_batch", Integer},
                                {"real_heads", Integer}};
  if (dlse)
    all.push_back({"dlse", Input});
  llvm::append_range(all, own);
  return withShared(all);
}

std::unique_ptr<Kernel> BackwardOp::getKernel() {
  return std::make_unique<BackwardKernel>(BackwardConfig::of(*this));
}

} // namespace meshattn::kernels
