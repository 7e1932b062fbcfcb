#include "Target/Hopper/Forward.h"

#include "Target/Hopper/Hopper.h"
#include "Target/Hopper/Knobs.h"
#include "Target/Hopper/Tma.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {
namespace {

/// f16 ends at 2^16, and below `scoreLimit` a fused exponent errs by under 4.
constexpr int64_t kMostThreshold = 8;

constexpr Knob<ForwardTiling> kKnobs[] = {
    {"queries", &ForwardTiling::queries, 64, 192, kGroupRows},
    {"keys", &ForwardTiling::keys, 16, 256, kStep},
    {"stages", &ForwardTiling::stages, 1, 4},
    {"overlap", &ForwardTiling::overlap, 0, 1},
    {"pingpong", &ForwardTiling::pingpong, 0, 1},
    {"query_stages", &ForwardTiling::queryStages, 1, 2},
    {"threshold", &ForwardTiling::threshold, 0, kMostThreshold},
    {"bit_masks", &ForwardTiling::bitMasks, 0, 1},
    {"tanh_cap", &ForwardTiling::tanhCap, 0, 1024},
    {"heads", &ForwardTiling::heads, 1, 12},
    {"cluster", &ForwardTiling::cluster, 1, 2}};

struct Published {
  int64_t headSize, valueSize;
  int64_t queries, keys, causalKeys, windowKeys;
};

// FlashAttention-3's tiles, by the greatest sizes that they are for. It has
// 192 keys at size 64, and 80 causal ones at 256, with which this kernel
// spills.
constexpr Published kPublished[] = {{64, 64, 192, 176, 128, 128},
                                    {128, 128, 128, 176, 128, 128},
                                    {192, 128, 128, 128, 128, 96},
                                    {192, 192, 128, 112, 112, 96},
                                    {256, 256, 128, 80, 64, 64}};

/// ptxas refuses a product unless its result and so many more fit the registers
/// that a thread starts with, whatever setmaxnreg adds.
constexpr int64_t kProductRegisters = 26;

/// Those of the output and the scores. The weights take the scores' place,
/// unless the next scores are already on their way.
int64_t tileRegisters(const AttentionWork &config,
                      const ForwardTiling &tiling) {
  return (paddedWidth(config.type, config.valueSize) + tiling.keys) / 2 +
         (tiling.overlap ? tiling.keys / 4 : 0);
}

Flaw flawOf(const AttentionWork &config, const ForwardTiling &tiling) {
  if (Flaw flaw = outOfRange(tiling, kKnobs))
    return flaw;
  if (tiling.pingpong && tiling.queries == kGroupRows)
    return "'pingpong' is 1, but must be 0 with 64 queries";
  if (tiling.queries % (tiling.heads * kStep) != 0)
    return llvm::formatv("{0} heads cannot share {1} queries: each needs a "
                         "multiple of 16",
                         tiling.heads, tiling.queries);
  // A tile is classed once for all its heads.
  if (tiling.heads > 1 && config.has(Trait::MaskReads | Trait::LongMask))
    return "'heads' must be 1 with a mask tensor or a mask function";
  if (tiling.heads > 1 && tiling.cluster > 1)
    return "'heads' must be 1 in a cluster";
  Roles roles = tiling.roles();
  int64_t widest =
      std::max(tiling.keys, paddedWidth(config.type, config.valueSize));
  return firstUnmet({{ForwardBuffers{config, tiling}.memory.bytes,
                      "bytes of shared memory", kSharedCapacity},
                     {tileRegisters(config, tiling) + kWorkingRegisters,
                      "registers a thread", roles.consumerRegisters()},
                     {widest / 2 + kProductRegisters,
                      "registers for one product", roles.initialRegisters()}});
}

/// Registers that the mask and the score's terms want for themselves. ptxas
/// reads the tags of most of a tile's keys at once.
int64_t featureRegisters(const AttentionWork &config, int64_t keys) {
  using enum Trait;
  if (config.has(Banded | MaskReads))
    return keys / 2;
  return config.has(AlwaysTags | LongScore | LongMask) ? keys * 3 / 8 : 0;
}

ForwardTiling defaultTiling(const AttentionWork &config) {
  const Published &row = *llvm::find_if(kPublished, [&](const Published &row) {
    return config.headSize <= row.headSize && config.valueSize <= row.valueSize;
  });
  ForwardTiling tiling{row.queries,
                       config.has(Trait::Banded)       ? row.windowKeys
                       : config.has(Trait::Triangular) ? row.causalKeys
                                                       : row.keys,
                       /*stages=*/2,
                       /*overlap=*/1,
                       /*pingpong=*/row.headSize <= 128,
                       /*queryStages=*/1,
                       kMostThreshold,
                       /*bitMasks=*/1,
                       /*tanhCap=*/0,
                       /*heads=*/1,
                       /*cluster=*/1};
  if (featureRegisters(config, tiling.keys))
    tiling.queries = 2 * kGroupRows;
  auto fits = [&] {
    return !flawOf(config, tiling) &&
           tileRegisters(config, tiling) + kWorkingRegisters +
                   featureRegisters(config, tiling.keys) <=
               tiling.roles().consumerRegisters();
  };
  // For so large a tile, FlashAttention-3 passes the weights through shared
  // memory. They stay in registers here, and three consumers overlap each
  // other.
  if (tiling.queries == 3 * kGroupRows && !fits())
    tiling.overlap = tiling.pingpong = 0;
  while (!fits())
    tiling.keys -= kStep;
  tiling.queryStages = 2;
  if (!fits())
    tiling.queryStages = 1;
  return tiling;
}

/// `tanh.approx.f32` errs by up to 2^-11 of its value, and so a score by that
/// much of the cap. Up to this cap, that is half of the type's epsilon.
int64_t safeTanhCap(Type type) { return type.isBF16() ? 8 : 1; }

/// Gives the map that has the softcap's tanh a second form, for caps up to
/// `greatest`. Users' functions are still in regions of their own.
void approximateSoftcap(tile::KernelOp program, int64_t greatest) {
  auto names = program.getNames().getAsValueRange<StringAttr>();
  auto cap = llvm::find(names, "softcap");
  math::TanhOp exact;
  bool isDone = false;
  program.walk([&](math::TanhOp tanh) {
    isDone |= tanh.getFastmath() == arith::FastMathFlags::afn;
    if (isa<tile::MapOp>(tanh->getParentOp()))
      exact = tanh;
  });
  if (cap == names.end() || !exact || isDone)
    return;
  Operation *map = exact->getParentOp();
  Emitter emit(program.getContext());
  emit.setLoc(map->getLoc());
  emit.setInsertionPoint(map);
  auto copy = [&](arith::FastMathFlags flags) {
    exact.setFastmath(flags);
    return emit.wrapAll(emit.clone(*map)->getResults());
  };
  Expr own = emit.wrap(
      program.getBody()->getArgument(std::distance(names.begin(), cap)));
  map->replaceAllUsesWith(unwrap(emit.choose(
      abs(own.to(emit.getF32Type())) <= static_cast<double>(greatest),
      [&] { return copy(arith::FastMathFlags::afn); },
      [&] { return copy(arith::FastMathFlags::none); })));
  map->erase();
}

class Forward final : public Schedule {
public:
  Forward(const AttentionWork &config, const ForwardTiling &tiling)
      : config(config), tiling(tiling) {}

  bool takesCounters() const override { return tiling.cluster == 1; }

  std::vector<TensorMap> tensorMaps(IntegerLookup integer) const override {
    auto maps = mapOperands(integer, config, tiling.tokens(),
                            tiling.keys / tiling.cluster);
    if (config.finalizes)
      maps.push_back(mapRows(integer, "out", "out", "queries", "heads",
                             config.type, tiling.tokens(), config.valueSize));
    return maps;
  }

  Resources resources() const override {
    return {tiling.roles().threads(),
            ForwardBuffers{config, tiling}.memory.bytes,
            /*blocksPerMultiprocessor=*/1};
  }

  Expr blockCount(const Arguments &sizes,
                  ArrayRef<Expr> extents) const override {
    return extents[0] * ceilDiv(extents[1], tiling.heads) *
           ceilDiv(sizes["queries"], tiling.tokens() * tiling.cluster) *
           tiling.cluster;
  }

  LogicalResult assignLayouts(tile::KernelOp op) const override {
    if (tiling.tanhCap)
      approximateSoftcap(op, tiling.tanhCap);
    Attribute ring = inShared(op, tile::Form::Panels, tiling.stages);
    return ForwardProgram(op).assignLayouts(
        {tiling.queries, tiling.keys,
         inWarps(op, tiling.roles().consumerWarps()),
         inShared(op, tile::Form::Panels, tiling.queryStages), ring, ring});
  }

  void lower(tile::KernelOp op, const Entry &entry) const override {
    ForwardProgram program(op);
    ForwardBlock block{{entry}, {config, tiling, {entry.scratch}}, program};
    auto initialize = [&] {
      constexpr int64_t kLoaders = 3;
      int64_t consumers = tiling.roles().consumerWarps();
      block.items.initialize(1, kLoaders + consumers);
      block.steps.initialize(1, 2);
      block.queries.initialize(1, consumers);
      for (const Pipeline &tiles : {block.keys, block.values})
        tiles.initialize(1, consumers * tiling.cluster);
      for (int64_t index = 0; index < block.landingCount; ++index)
        Mbarrier{block.landings + index * Mbarrier::kBytes}.initialize(1);
    };
    tiling.roles().run(
        entry, initialize, [&](const Producer &own) { block.produce(own); },
        [&](const Consumer &own) { block.consume(own); });
  }

private:
  AttentionWork config;
  ForwardTiling tiling;
};

} // namespace

std::vector<Tuning> forwardTunings(const AttentionWork &config) {
  const ForwardTiling base = defaultTiling(config);
  std::vector<Tuning> tunings = {tuningOf(base, kKnobs)};
  // Each variant changes one thing, and then gives up a stage of Q, and keys,
  // until it fits. A lone consumer has none to take turns with.
  auto offer = [&](int64_t ForwardTiling::*member, int64_t value) {
    ForwardTiling tiling = base;
    tiling.*member = value;
    if (tiling.queries == kGroupRows)
      tiling.pingpong = 0;
    if (base.queryStages > 1 && flawOf(config, tiling))
      tiling.queryStages = 1;
    while (tiling.keys > kGroupRows && flawOf(config, tiling))
      tiling.keys -= kStep;
    Tuning tuning = tuningOf(tiling, kKnobs);
    if (!flawOf(config, tiling) && !llvm::is_contained(tunings, tuning))
      tunings.push_back(tuning);
  };
  offer(&ForwardTiling::pingpong, 1 - base.pingpong);
  offer(&ForwardTiling::overlap, 1 - base.overlap);
  offer(&ForwardTiling::queryStages, 3 - base.queryStages);
  offer(&ForwardTiling::threshold, 0);
  if (ForwardBuffers{config, base}.cutsSteps())
    offer(&ForwardTiling::bitMasks, 0);
  if (config.has(Trait::LongScore))
    offer(&ForwardTiling::tanhCap, safeTanhCap(config.type));
  // Blocks of a cluster take their work in turn, which suits equal items.
  if (config.headSize >= 128 && !config.has(Trait::Triangular | Trait::Banded))
    offer(&ForwardTiling::cluster, 2);
  for (int64_t tokens : {64, 32, 16})
    offer(&ForwardTiling::heads, base.queries / tokens);
  offer(&ForwardTiling::stages, 3);
  offer(&ForwardTiling::keys, 128);
  offer(&ForwardTiling::keys, base.keys + 2 * kStep);
  offer(&ForwardTiling::keys, base.keys - 2 * kStep);
  offer(&ForwardTiling::queries, base.queries == 128 ? 192 : 128);
  offer(&ForwardTiling::queries, kGroupRows);
  return tunings;
}

MaybeSchedule tuneForward(const AttentionWork &work, const Tuning &tuning) {
  ForwardTiling tiling = tilingOf(tuning, kKnobs);
  if (Flaw flaw = flawOf(work, tiling))
    return llvm::createStringError(*flaw);
  return std::make_unique<Forward>(work, tiling);
}

} // namespace meshattn::kernels::gpu::hopper
