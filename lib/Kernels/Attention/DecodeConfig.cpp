#include "Kernels/Attention/DecodeConfig.h"

#include "Target/Ampere/Decode.h"
#include "Target/Cpu/Decode.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "meshattn/Kernels/Splits.h"

using namespace mlir;

namespace meshattn::kernels {

namespace {

class DecodeKernel final : public Kernel {
public:
  explicit DecodeKernel(DecodeConfig config) : config(std::move(config)) {}

  std::string name() const override {
    return "decode" + config.suffix() + config.formatSuffix();
  }

  std::vector<Parameter> parameters() const override {
    return config.cacheParameters();
  }

  Resources resources(const Target &target) const override {
    return target.isGpu() ? gpu::decodeResources(config, target)
                          : cpu::decodeResources(config, target);
  }

  int64_t blockCount(const Target &target,
                     IntegerLookup integer) const override {
    return target.isGpu() ? gpu::decodeBlockCount(config, target, integer)
                          : cpu::decodeBlockCount(integer);
  }

  OwningOpRef<ModuleOp> generate(MLIRContext *context,
                                 const Target &target) const override {
    return target.isGpu() ? gpu::generateDecode(context, *this, config, target)
                          : cpu::generateDecode(context, *this, config, target);
  }

private:
  DecodeConfig config;
};

} // namespace

std::vector<Parameter> DecodeConfig::cacheParameters() const {
  return withShared(withFormat(signature({}, {"acc", "max", "sum"}, {"splits"}),
                               Parameter::Kind::Input));
}

Type DecodeConfig::storedType() const {
  return quantized ? IntegerType::get(type.getContext(), 8) : type;
}

std::unique_ptr<Kernel> DecodeOp::getKernel() {
  return std::make_unique<DecodeKernel>(
      DecodeConfig{{AttentionConfig::of(*this)}, CacheFormat::of(*this)});
}

int64_t decodeSplits(int64_t batch, int64_t queries, int64_t heads,
                     int64_t kvHeads, int64_t keys) {
  // Enough blocks to fill the largest GPU a few times over, unless a split's
  // keys would no longer pay for writing its partial and merging it.
  constexpr int64_t kBlocks = 512, kBlockRows = 64;
  constexpr int64_t kLeastKeys = 256, kMostSplits = 128;
  int64_t blocks =
      batch *
      std::max(kvHeads, llvm::divideCeilSigned(queries * heads, kBlockRows));
  int64_t wanted = kBlocks / std::max<int64_t>(blocks, 1);
  return std::clamp<int64_t>(std::min(wanted, keys / kLeastKeys), 1,
                             kMostSplits);
}

} // namespace meshattn::kernels
