#include "Target/Hopper/Forward.h"

#include "Target/Hopper/ForwardBuffers.h"
#include "Target/Hopper/Tma.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {
namespace {

class ForwardKernel final : public Kernel {
public:
  ForwardKernel(ForwardConfig config, const ForwardTiling &tiling)
      : config(std::move(config)), tiling(tiling) {}

  std::string name() const override {
    return "forward" + config.suffix() + "_sm90" + suffixOf(tiling.tuning());
  }

  std::vector<Parameter> parameters() const override {
    using Kind = Parameter::Kind;
    std::vector<Parameter> all = config.parameters();
    all.insert(llvm::partition_point(all,
                                     [](const Parameter &parameter) {
                                       return parameter.kind <= Kind::Output;
                                     }),
               {kCounters.str(), Kind::Output});
    for (const char *name : {"q_map", "k_map", "v_map"})
      all.push_back({name, Kind::TensorMap});
    if (config.finalizes)
      all.push_back({"out_map", Kind::TensorMap});
    return all;
  }

  std::vector<TensorMap> tensorMaps(IntegerLookup integer) const override {
    auto ofQueries = [&](StringRef name, int64_t width) {
      return mapRows(integer, name, name, "queries", "heads", config.type,
                     tiling.queries, width);
    };
    auto ofKeys = [&](StringRef name, int64_t width) {
      return mapRows(integer, name, name, "keys", "kv_heads", config.type,
                     tiling.keys, width);
    };
    std::vector<TensorMap> maps = {ofQueries("q", config.headSize),
                                   ofKeys("k", config.headSize),
                                   ofKeys("v", config.valueSize)};
    if (config.finalizes)
      maps.push_back(ofQueries("out", config.valueSize));
    return maps;
  }

  Resources resources(const Target &) const override {
    return {static_cast<unsigned>(tiling.roles().threads()),
            static_cast<unsigned>(ForwardPlan(config, tiling).bytes),
            /*blocksPerMultiprocessor=*/1};
  }

  int64_t blockCount(const Target &, IntegerLookup integer) const override {
    return integer("batch") * integer("heads") *
           llvm::divideCeilSigned(integer("queries"), tiling.queries);
  }

  OwningOpRef<ModuleOp> generate(MLIRContext *context,
                                 const Target &target) const override {
    auto body = [&](Emitter &, const Entry &entry) {
      ForwardBuffers buffers(config, tiling, entry.scratch);
      tiling.roles().run(
          entry, [&] { buffers.initialize(); },
          [&](const Producer &own) { produceForward(entry, buffers, own); },
          [&](const Consumer &own) { consumeForward(entry, buffers, own); });
    };
    return buildKernel(context, *this, resources(target), body);
  }

private:
  ForwardConfig config;
  ForwardTiling tiling;
};

} // namespace

std::unique_ptr<Kernel> getForward(const ForwardConfig &config,
                                   const Tuning &tuning,
                                   ErrorEmitter emitError) {
  std::optional tiling = ForwardTiling::parse(config, tuning, emitError);
  if (!tiling)
    return nullptr;
  return std::make_unique<ForwardKernel>(config, *tiling);
}

} // namespace meshattn::kernels::gpu::hopper
