#include "Target/Hopper/Backward.h"

#include "Target/Hopper/BackwardBlock.h"
#include "Target/Hopper/Tma.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {
namespace {

class BackwardKernel final : public Kernel {
public:
  BackwardKernel(const Kernel &plain, BackwardConfig config,
                 const BackwardTiling &tiling)
      : plainName(plain.name()), plainParameters(plain.parameters()),
        config(std::move(config)), tiling(tiling), plan(this->config, tiling) {}

  std::string name() const override {
    return plainName + "_sm90" + suffixOf(tiling.tuning());
  }

  std::vector<Parameter> parameters() const override {
    std::vector<Parameter> all = plainParameters;
    for (const TensorMap &map : tensorMaps([](StringRef) { return 1; }))
      all.push_back({map.buffer + "_map", Parameter::Kind::TensorMap});
    return all;
  }

  std::vector<TensorMap> tensorMaps(IntegerLookup integer) const override;

  Resources resources(const Target &) const override {
    return {static_cast<unsigned>(tiling.roles(config).threads()),
            static_cast<unsigned>(plan.bytes)};
  }

  int64_t blockCount(const Target &, IntegerLookup integer) const override {
    return grid().blockCount(integer);
  }

  int64_t phaseCount(const Target &, IntegerLookup integer) const override {
    return grid().phaseCount(integer);
  }

  OwningOpRef<ModuleOp> generate(MLIRContext *context,
                                 const Target &target) const override;

private:
  BackwardGrid grid() const { return {config, tiling.keys, tiling.queries}; }

  std::string plainName;
  std::vector<Parameter> plainParameters;
  BackwardConfig config;
  BackwardTiling tiling;
  BackwardPlan plan;
};

std::vector<TensorMap> BackwardKernel::tensorMaps(IntegerLookup integer) const {
  auto ofQueries = [&](StringRef name, StringRef strides, int64_t width) {
    return mapRows(integer, name, strides, "queries", "heads", config.type,
                   tiling.queries, width);
  };
  auto ofKeys = [&](StringRef name, int64_t width) {
    return mapRows(integer, name, name, "keys", "kv_heads", config.type,
                   tiling.keys, width);
  };
  std::vector<TensorMap> maps = {ofQueries("q", "q", config.headSize),
                                 ofKeys("k", config.headSize),
                                 ofKeys("v", config.valueSize),
                                 ofQueries("dout", "out", config.valueSize)};
  auto addDense = [&](StringRef name, StringRef tokens, StringRef heads,
                      Type element, int64_t rows, int64_t width) {
    int64_t tokenStride = integer(heads) * width;
    maps.push_back({name.str(),
                    element,
                    {{width, 1, panelWidth(element)},
                     {integer(tokens), tokenStride, rows},
                     {integer(heads), width, 1},
                     {integer("batch"), integer(tokens) * tokenStride, 1}},
                    kPanelPitch});
  };
  if (plan.stagesQueryGrads)
    addDense("dq", "queries", "heads",
             Float32Type::get(config.type.getContext()), plan.ownQueries,
             config.headSize);
  if (config.writes == config.type) {
    addDense("dk", "keys", "kv_heads", config.type, tiling.keys,
             config.headSize);
    addDense("dv", "keys", "kv_heads", config.type, tiling.keys,
             config.valueSize);
  }
  return maps;
}

OwningOpRef<ModuleOp> BackwardKernel::generate(MLIRContext *context,
                                               const Target &target) const {
  auto body = [&](Emitter &, const Entry &entry) {
    BackwardBlock block(entry, config, tiling);
    Roles roles = tiling.roles(config);
    roles.run(
        entry, [&] { block.initialize(roles); },
        [&](const Producer &producer) { produceBackward(block, producer); },
        [&](const Consumer &consumer) { consumeBackward(block, consumer); });
  };
  return buildKernel(context, *this, resources(target), body);
}

} // namespace

std::vector<Tuning> backwardTunings(const BackwardConfig &config,
                                    const Target &target) {
  // TMA moves rows of whole 16-byte chunks.
  if (target.kind != Target::Kind::Sm90 || config.type.isF32() ||
      config.headSize % 8 != 0 || config.valueSize % 8 != 0)
    return {};
  std::vector<Tuning> tunings;
  for (const BackwardTiling &tiling : BackwardTiling::candidates(config))
    tunings.push_back(tiling.tuning());
  return tunings;
}

std::unique_ptr<Kernel>
tuneBackward(const Kernel &plain, const BackwardConfig &config,
             const Tuning &tuning,
             function_ref<InFlightDiagnostic()> emitError) {
  BackwardTiling tiling = BackwardTiling::of(tuning);
  if (std::optional flaw = tiling.flaw(config)) {
    emitError() << plain.name() << " cannot take this tuning: " << *flaw;
    return nullptr;
  }
  return std::make_unique<BackwardKernel>(plain, config, tiling);
}

} // namespace meshattn::kernels::gpu::hopper
