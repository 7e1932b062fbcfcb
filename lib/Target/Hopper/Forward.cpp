
#include "Target/Hopper/ForwardBuffers.h"
#include "Target/Hopper/Hopper.h"
#include "Target/Hopper/Tma.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {
namespace {

class Forward final : public Schedule {
public:
  Forward(const AttentionWork &config, const ForwardTiling &tiling)
      : config(config), tiling(tiling) {}

  bool takesCounters() const override { return true; }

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

  Resources resources() const override {
    return {tiling.roles().threads(), ForwardPlan(config, tiling).bytes,
            /*blocksPerMultiprocessor=*/1};
  }

  Expr blockCount(const Arguments &sizes,
                  ArrayRef<Expr> extents) const override {
    return extents[0] * extents[1] * ceilDiv(sizes["queries"], tiling.queries);
  }

  LogicalResult assignLayouts(tile::KernelOp op) const override {
    Attribute ring = inShared(op, tile::Form::Panels, tiling.stages);
    return ForwardProgram(op).assignLayouts(
        {tiling.queries, tiling.keys,
         inWarps(op, tiling.roles().consumerWarps()),
         inShared(op, tile::Form::Panels, tiling.queryStages), ring, ring});
  }

  void lower(tile::KernelOp op, const Entry &entry) const override {
    ForwardProgram program(op);
    ForwardBuffers buffers(program, tiling, entry.scratch);
    tiling.roles().run(
        entry, [&] { buffers.initialize(); },
        [&](const Producer &own) { produceForward(entry, buffers, own); },
        [&](const Consumer &own) { consumeForward(entry, buffers, own); });
  }

private:
  AttentionWork config;
  ForwardTiling tiling;
};

} // namespace

MaybeSchedule tuneForward(const AttentionWork &work, const Tuning &tuning) {
  llvm::Expected<ForwardTiling> tiling = ForwardTiling::of(work, tuning);
  if (!tiling)
    return tiling.takeError();
  return std::make_unique<Forward>(work, *tiling);
}

} // namespace meshattn::kernels::gpu::hopper
