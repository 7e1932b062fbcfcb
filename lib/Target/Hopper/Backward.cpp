#include "Target/Hopper/Backward.h"

#include "Target/Hopper/Hopper.h"
#include "Target/Hopper/Knobs.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {
namespace {

// The producer has a thread for each token of a tile.
constexpr Knob<BackwardTiling> kKnobs[] = {
    {"queries", &BackwardTiling::queries, kStep, kGroupThreads, kStep},
    {"keys", &BackwardTiling::keys, kStep, kGroupThreads, kStep},
    {"warpgroups", &BackwardTiling::warpgroups, 2, 3},
    {"stages", &BackwardTiling::stages, 2, 8},
    {"cotangent_stages", &BackwardTiling::cotangentStages, 1, 8},
    {"score_stages", &BackwardTiling::scoreStages, 1, 2}};

// Each list starts with FlashAttention-3's choice.
constexpr BackwardTiling kUpTo64[] = {
    {128, 128, 2, 2, 2, 2}, {96, 128, 2, 2, 2, 2}, {64, 128, 2, 2, 2, 2},
    {128, 128, 2, 3, 3, 2}, {96, 128, 2, 3, 3, 2}, {64, 128, 2, 4, 4, 2}};
constexpr BackwardTiling kUpTo128[] = {
    {80, 128, 2, 2, 2, 2}, {64, 128, 2, 2, 2, 2}, {48, 128, 2, 2, 2, 2},
    {80, 128, 2, 2, 2, 1}, {64, 128, 2, 3, 3, 2}, {48, 128, 2, 4, 4, 2}};
constexpr BackwardTiling kUpTo192[] = {
    {64, 96, 3, 2, 2, 1}, {64, 96, 3, 2, 1, 1}, {32, 128, 2, 3, 3, 2}};
constexpr BackwardTiling kUpTo256[] = {
    {64, 80, 2, 2, 1, 1}, {64, 64, 2, 2, 2, 1}, {64, 64, 2, 2, 1, 2}};
// A table's gradient holds an address and a slope for each pair.
constexpr BackwardTiling kTablesUpTo64[] = {
    {48, 128, 2, 2, 2, 2}, {48, 128, 2, 4, 4, 2}, {64, 128, 2, 2, 2, 2}};
constexpr BackwardTiling kTablesUpTo128[] = {
    {32, 128, 2, 2, 2, 2}, {32, 128, 2, 4, 4, 2}, {48, 128, 2, 2, 2, 2}};

ArrayRef<BackwardTiling> tilingsFor(const AttentionWork &config) {
  int64_t widest = config.widest();
  if (widest <= 128 && worksOnTables(config))
    return widest <= 64 ? kTablesUpTo64 : kTablesUpTo128;
  if (widest <= 128)
    return widest <= 64 ? kUpTo64 : kUpTo128;
  return widest <= 192 && config.headSize > 128 ? kUpTo192 : kUpTo256;
}

/// The most queries in the default tile. Masks waste less of a smaller one, and
/// further terms need its registers.
int64_t mostQueries(const AttentionWork &config) {
  int64_t widest = config.widest();
  bool isNarrow = widest <= 64;
  bool readsPairs = config.has(Trait::ScoreReads | Trait::MaskReads);
  if ((readsPairs || config.has(Trait::LongScore)) && !isNarrow &&
      widest <= 128)
    return 48;
  if (readsPairs || config.alwaysNeedsTags())
    return 64;
  if (config.has(Trait::LongScore | Trait::LongMask))
    return isNarrow ? 96 : 64;
  bool isBanded = config.has(Trait::Triangular | Trait::Banded);
  return isBanded && !isNarrow ? 64 : 128;
}

/// A thread's part of dK, dV, S and dP.
int64_t tileRegisters(const BackwardBuffers &plan) {
  return plan.k.rows * (plan.headWidth + plan.valueWidth + 2 * plan.q.rows) /
         (plan.tiling.warpgroups * kGroupThreads);
}

Roles rolesOf(const BackwardBuffers &plan) {
  if (plan.tiling.warpgroups > 2)
    return {plan.tiling.warpgroups, /*producerRegisters=*/32};
  // A mask function's bounds need more than the least, if the consumers have
  // any to spare.
  bool spares = plan.config.has(Trait::LongMask) && tileRegisters(plan) <= 192;
  return {plan.tiling.warpgroups, spares ? 40 : 24};
}

Flaw flawOf(const AttentionWork &config, const BackwardTiling &tiling) {
  if (Flaw flaw = outOfRange(tiling, kKnobs))
    return flaw;
  auto plan = BackwardBuffers::of(config, tiling);
  if (!plan.keysAreRows && (tiling.queries != kGroupRows ||
                            tiling.keys % (kSquare * tiling.warpgroups) != 0))
    return llvm::formatv("{0} warpgroups cannot share {1} queries by {2} keys: "
                         "each needs 64 keys, or 64 queries and a multiple of "
                         "8 keys",
                         tiling.warpgroups, tiling.queries, tiling.keys);
  return firstUnmet(
      {{tileRegisters(plan) + kWorkingRegisters, "registers a thread",
        rolesOf(plan).consumerRegisters()},
       {plan.memory.bytes, "bytes of shared memory", kSharedCapacity}});
}

class Backward final : public BackwardGrid {
public:
  Backward(const AttentionWork &work, const BackwardTiling &tiling)
      : BackwardGrid(work, tiling.keys, tiling.queries), tiling(tiling) {}

  std::vector<TensorMap> tensorMaps(IntegerLookup integer) const override {
    auto maps = mapOperands(integer, config, tiling.queries, tiling.keys);
    maps.push_back(mapRows(integer, "dout", "out", "queries", "heads",
                           config.type, tiling.queries, config.valueSize));
    auto addDense = [&](StringRef name, StringRef tokens, StringRef heads,
                        Type element, int64_t rows, int64_t width) {
      Size tokenStride = integer(heads) * width;
      maps.push_back({name.str(),
                      element,
                      {{width, 1, panelWidth(element)},
                       {integer(tokens), tokenStride, rows},
                       {integer(heads), width, 1},
                       {integer("batch"), integer(tokens) * tokenStride, 1}},
                      kLineBytes});
    };
    // A consumer sends its own part of dQ'.
    int64_t ways = tiling.warpgroups / groupsDown(plan.headWidth);
    if (plan.stagesQueryGrads)
      addDense("dq", "queries", "heads",
               Float32Type::get(config.type.getContext()),
               tiling.queries / ways, config.headSize);
    if (config.writes == config.type) {
      addDense("dk", "keys", "kv_heads", config.type, tiling.keys,
               config.headSize);
      addDense("dv", "keys", "kv_heads", config.type, tiling.keys,
               config.valueSize);
    }
    return maps;
  }

  Resources resources() const override {
    return {rolesOf(plan).threads(), plan.memory.bytes};
  }

  LogicalResult assignLayouts(tile::KernelOp op) const override {
    auto shared = [&](int64_t rows, bool transposed) {
      int64_t down = groupsDown(rows);
      return inWarps(op, down * kGroupWarps, tiling.warpgroups / down,
                     transposed);
    };
    auto ring = [&](int64_t stages) {
      return inShared(op, tile::Form::Panels, stages);
    };
    bool byKeys = plan.keysAreRows;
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
    BackwardBlock block{
        {entry}, BackwardBuffers::of(config, tiling, entry.scratch), program};
    Roles roles = rolesOf(plan);
    auto initialize = [&] {
      for (const Feed &feed : {block.keys, block.queries, block.cotangents}) {
        feed.initialize(/*writers=*/1, roles.consumerWarps());
        feed.checks.initialize(kGroupWarps, roles.consumerWarps());
      }
      block.assigned.write(assign(program, block));
    };
    roles.run(
        entry, initialize, [&](const Producer &own) { block.produce(own); },
        [&](const Consumer &own) { block.consume(own); });
  }

private:
  /// Consumers split a result's rows if each then has a multiple of 64.
  int64_t groupsDown(int64_t rows) const {
    return rows % (tiling.warpgroups * kGroupRows) ? 1 : tiling.warpgroups;
  }

  BackwardTiling tiling;
  BackwardBuffers plan = BackwardBuffers::of(config, tiling);
};

} // namespace

std::vector<Tuning> backwardTunings(const AttentionWork &config) {
  // TMA moves rows of whole 16-byte chunks.
  if (config.headSize % 8 != 0 || config.valueSize % 8 != 0)
    return {};
  std::vector<Tuning> tunings;
  for (bool isSmallEnough : {true, false})
    for (bool isStaged : {true, false})
      for (const BackwardTiling &tiling : tilingsFor(config))
        if (!flawOf(config, tiling) &&
            (tiling.queries <= mostQueries(config)) == isSmallEnough &&
            BackwardBuffers::of(config, tiling).stagesQueryGrads == isStaged)
          tunings.push_back(tuningOf(tiling, kKnobs));
  return tunings;
}

MaybeSchedule tuneBackward(const AttentionWork &work, const Tuning &tuning) {
  BackwardTiling tiling = tilingOf(tuning, kKnobs);
  if (Flaw flaw = flawOf(work, tiling))
    return llvm::createStringError(*flaw);
  return std::make_unique<Backward>(work, tiling);
}

} // namespace meshattn::kernels::gpu::hopper
