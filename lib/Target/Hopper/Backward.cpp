
#include "Target/Hopper/BackwardBlock.h"
#include "Target/Hopper/Hopper.h"
#include "Target/Hopper/Tma.h"
#include "Target/Hopper/Wgmma.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {
namespace {

class Backward final : public Schedule {
public:
  Backward(const AttentionWork &work, const BackwardTiling &tiling)
      : config(work), tiling(tiling), plan(work, tiling),
        grid{config, tiling.keys, tiling.queries} {}

  std::vector<TensorMap> tensorMaps(IntegerLookup integer) const override;

  Resources resources() const override {
    return {tiling.roles(config).threads(), plan.bytes};
  }

  Expr blockCount(const Arguments &sizes, ArrayRef<Expr>) const override {
    return grid.blockCount(sizes);
  }

  Expr phaseCount(const Arguments &sizes) const override {
    return grid.phaseCount(sizes);
  }

  LogicalResult assignLayouts(tile::KernelOp op) const override {
    // Consumers split a result's rows if each then has a multiple of 64.
    auto shared = [&](int64_t rows, bool transposed) {
      int64_t down =
          rows % (tiling.warpgroups * kGroupRows) ? 1 : tiling.warpgroups;
      return inWarps(op, down * kGroupWarps, tiling.warpgroups / down,
                     transposed);
    };
    auto ring = [&](int64_t stages) {
      return inShared(op, tile::Form::Panels, stages);
    };
    bool byKeys = tiling.keysAreRows();
    return BackwardProgram(op).assignLayouts(
        {tiling.queries, tiling.keys,
         shared(byKeys ? tiling.keys : tiling.queries, byKeys),
         shared(byKeys ? tiling.keys : plan.headWidth, !byKeys),
         shared(byKeys ? tiling.keys : plan.valueWidth, !byKeys),
         shared(plan.stagesQueryGrads ? plan.headWidth : tiling.queries,
                plan.stagesQueryGrads),
         ring(tiling.stages), ring(tiling.cotangentStages), ring(1),
         ring(tiling.scoreStages), byKeys});
  }

  void lower(tile::KernelOp op, const Entry &entry) const override {
    BackwardProgram program(op);
    BackwardBlock block(entry, program, tiling);
    Roles roles = tiling.roles(config);
    roles.run(
        entry, [&] { block.initialize(roles); },
        [&](const Producer &producer) { produceBackward(block, producer); },
        [&](const Consumer &consumer) { consumeBackward(block, consumer); });
  }

private:
  AttentionWork config;
  BackwardTiling tiling;
  BackwardPlan plan;
  BackwardGrid grid;
};

std::vector<TensorMap> Backward::tensorMaps(IntegerLookup integer) const {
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
                    kLineBytes});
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

} // namespace

std::vector<Tuning> backwardTunings(const AttentionWork &config) {
  // TMA moves rows of whole 16-byte chunks.
  if (config.headSize % 8 != 0 || config.valueSize % 8 != 0)
    return {};
  std::vector<Tuning> tunings;
  for (const BackwardTiling &tiling : BackwardTiling::candidates(config))
    tunings.push_back(tiling.tuning());
  return tunings;
}

MaybeSchedule tuneBackward(const AttentionWork &work, const Tuning &tuning) {
  BackwardTiling tiling = BackwardTiling::of(tuning);
  if (std::optional flaw = tiling.flaw(work))
    return llvm::createStringError(*flaw);
  return std::make_unique<Backward>(work, tiling);
}

} // namespace meshattn::kernels::gpu::hopper
