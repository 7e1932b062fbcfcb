#include "Kernels/Attention/ForwardConfig.h"

#include "Target/Ampere/Forward.h"
#include "Target/Cpu/Forward.h"
#include "Target/Hopper/Forward.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"

using namespace mlir;

namespace meshattn::kernels {

namespace {

class ForwardKernel final : public Kernel {
public:
  explicit ForwardKernel(ForwardConfig config) : config(std::move(config)) {}

  std::string name() const override { return "forward" + config.suffix(); }

  std::vector<Parameter> parameters() const override {
    return config.parameters();
  }

  Resources resources(const Target &target) const override {
    return target.isGpu() ? gpu::forwardResources(config, target)
                          : cpu::forwardResources(config, target);
  }

  int64_t blockCount(const Target &target,
                     IntegerLookup integer) const override {
    return target.isGpu() ? gpu::forwardBlockCount(config, target, integer)
                          : cpu::forwardBlockCount(config, target, integer);
  }

  std::vector<Tuning> tunings(const Target &target) const override {
    if (target.kind != Target::Kind::Sm90)
      return {};
    return gpu::hopper::forwardTunings(config);
  }

  std::unique_ptr<Kernel> tuned(const Target &, const Tuning &tuning,
                                ErrorEmitter emitError) const override {
    return gpu::hopper::getForward(config, tuning, emitError);
  }

  OwningOpRef<ModuleOp> generate(MLIRContext *context,
                                 const Target &target) const override {
    return target.isGpu()
               ? gpu::generateForward(context, *this, config, target)
               : cpu::generateForward(context, *this, config, target);
  }

private:
  ForwardConfig config;
};

} // namespace

std::string ForwardConfig::suffix() const {
  return sharedSuffix() + (sinks ? "_sinks" : "") +
         (accumulates ? "_resumed" : "") + (finalizes ? "" : "_partial");
}

std::vector<Parameter> ForwardConfig::parameters() const {
  using enum Parameter::Kind;
  SmallVector<Parameter> own;
  if (sinks)
    own.push_back({"sinks", Input});
  if (sinks && !alibi)
    own.push_back({"total_heads", Integer});
  if (accumulates || !finalizes)
    for (const char *name : {"acc", "max", "sum"})
      own.push_back({name, finalizes ? Input : Output});
  if (finalizes)
    own.append({{"out", Output}, {"lse", Output}});
  return withShared(own);
}

std::unique_ptr<Kernel> ForwardOp::getKernel() {
  return std::make_unique<ForwardKernel>(
      ForwardConfig{AttentionConfig::of(*this), getSinks(), getAccumulates(),
                    getFinalizes()});
}

} // namespace meshattn::kernels
