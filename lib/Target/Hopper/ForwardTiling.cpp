#include "Target/Hopper/ForwardTiling.h"

#include "Target/Gpu/Patch.h"
#include "Target/Hopper/ForwardBuffers.h"
#include "Target/Hopper/Hopper.h"
#include "Target/Hopper/Wgmma.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {
namespace {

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

constexpr int64_t kMaxConsumers = 3, kMaxKeys = 256, kMaxStages = 4;
/// The least that a consumer needs besides its tiles.
constexpr int64_t kWorkingRegisters = 24;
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

/// Why the kernel cannot have a tiling, or nothing.
std::string objection(const AttentionWork &config,
                      const ForwardTiling &tiling) {
  auto refuse = [](StringRef name, int64_t value, StringRef rule) {
    return ("'" + name + "' is " + Twine(value) + ", but must be " + rule)
        .str();
  };
  if (tiling.queries % kGroupRows || tiling.queries < kGroupRows ||
      tiling.queries > kMaxConsumers * kGroupRows)
    return refuse("queries", tiling.queries, "64, 128 or 192");
  if (tiling.keys % kStep || tiling.keys < kStep || tiling.keys > kMaxKeys)
    return refuse("keys", tiling.keys, "a multiple of 16, from 16 to 256");
  if (tiling.stages < 1 || tiling.stages > kMaxStages)
    return refuse("stages", tiling.stages, "from 1 to 4");
  if (tiling.queryStages < 1 || tiling.queryStages > 2)
    return refuse("query_stages", tiling.queryStages, "1 or 2");
  if (tiling.pingpong && tiling.queries == kGroupRows)
    return refuse("pingpong", 1, "0 with 64 queries");
  auto exceeds = [](int64_t need, StringRef what, int64_t limit) {
    return ("it needs " + Twine(need) + what + ", but there are " +
            Twine(limit))
        .str();
  };
  int64_t bytes = ForwardPlan(config, tiling).bytes;
  if (bytes > kSharedCapacity)
    return exceeds(bytes, " bytes of shared memory", kSharedCapacity);
  int64_t registers = tileRegisters(config, tiling) + kWorkingRegisters;
  if (registers > tiling.roles().consumerRegisters())
    return exceeds(registers, " registers a thread",
                   tiling.roles().consumerRegisters());
  int64_t widest =
      std::max(tiling.keys, paddedWidth(config.type, config.valueSize));
  registers = widest / 2 + kProductRegisters;
  if (registers > tiling.roles().initialRegisters())
    return exceeds(registers, " registers for one product",
                   tiling.roles().initialRegisters());
  return {};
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
                       /*overlap=*/true,
                       /*pingpong=*/row.headSize <= 128,
                       /*queryStages=*/1};
  if (featureRegisters(config, tiling.keys))
    tiling.queries = 2 * kGroupRows;
  auto fits = [&] {
    return objection(config, tiling).empty() &&
           tileRegisters(config, tiling) + kWorkingRegisters +
                   featureRegisters(config, tiling.keys) <=
               tiling.roles().consumerRegisters();
  };
  // For so large a tile, FlashAttention-3 passes the weights through shared
  // memory. They stay in registers here, and three consumers overlap each
  // other.
  if (tiling.queries == kMaxConsumers * kGroupRows && !fits())
    tiling.overlap = tiling.pingpong = false;
  while (!fits())
    tiling.keys -= kStep;
  tiling.queryStages = 2;
  if (!fits())
    tiling.queryStages = 1;
  return tiling;
}

} // namespace

llvm::Expected<ForwardTiling> ForwardTiling::of(const AttentionWork &config,
                                                const Tuning &tuning) {
  ForwardTiling tiling{tuning.at("queries"),       tuning.at("keys"),
                       tuning.at("stages"),        tuning.at("overlap") != 0,
                       tuning.at("pingpong") != 0, tuning.at("query_stages")};
  std::string problem = tiling.tuning() == tuning
                            ? objection(config, tiling)
                            : "'overlap' and 'pingpong' must be 0 or 1";
  if (problem.empty())
    return tiling;
  return llvm::createStringError(problem);
}

Tuning ForwardTiling::tuning() const {
  return {{"queries", queries},   {"keys", keys},
          {"stages", stages},     {"overlap", overlap},
          {"pingpong", pingpong}, {"query_stages", queryStages}};
}

Roles ForwardTiling::roles() const {
  int64_t consumers = queries / kGroupRows;
  return {consumers, consumers == kMaxConsumers ? 32 : 40};
}

std::vector<Tuning> forwardTunings(const AttentionWork &config) {

  const ForwardTiling base = defaultTiling(config);
  std::vector<Tuning> tunings = {base.tuning()};
  // Each variant changes one thing, and then gives up a stage of Q, and keys,
  // until it fits.
  auto offer = [&](function_ref<void(ForwardTiling &)> change) {
    ForwardTiling tiling = base;
    change(tiling);
    if (base.queryStages > 1 && !objection(config, tiling).empty())
      tiling.queryStages = 1;
    while (tiling.keys > kGroupRows && !objection(config, tiling).empty())
      tiling.keys -= kStep;
    if (objection(config, tiling).empty() &&
        !llvm::is_contained(tunings, tiling.tuning()))
      tunings.push_back(tiling.tuning());
  };
  offer([](ForwardTiling &tiling) { tiling.pingpong = !tiling.pingpong; });
  offer([](ForwardTiling &tiling) { tiling.overlap = !tiling.overlap; });
  offer([](ForwardTiling &tiling) {
    tiling.queryStages = 3 - tiling.queryStages;
  });
  offer([](ForwardTiling &tiling) { tiling.stages = 3; });
  offer([](ForwardTiling &tiling) { tiling.keys = 128; });
  offer([](ForwardTiling &tiling) { tiling.keys += 2 * kStep; });
  offer([](ForwardTiling &tiling) { tiling.keys -= 2 * kStep; });
  offer([](ForwardTiling &tiling) {
    tiling.queries = tiling.queries == 128 ? 192 : 128;
  });
  offer([](ForwardTiling &tiling) {
    tiling.queries = kGroupRows;
    tiling.pingpong = false;
  });
  return tunings;
}

} // namespace meshattn::kernels::gpu::hopper
