#include "Target/Hopper/BackwardTiling.h"

#include "Target/Gpu/Patch.h"
#include "Target/Hopper/BackwardBlock.h"
#include "Target/Hopper/Wgmma.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {
namespace {

using Sizes = ArrayRef<BackwardTiling>;

// Each list starts with FlashAttention-3's choice. The fields are queries,
// keys, warpgroups, and the stages of Q, dO and dS.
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

constexpr std::pair<llvm::StringLiteral, int64_t BackwardTiling::*> kNames[] = {
    {"queries", &BackwardTiling::queries},
    {"keys", &BackwardTiling::keys},
    {"warpgroups", &BackwardTiling::warpgroups},
    {"stages", &BackwardTiling::stages},
    {"cotangent_stages", &BackwardTiling::cotangentStages},
    {"score_stages", &BackwardTiling::scoreStages}};

constexpr int64_t kMostStages = 8;
/// What a consumer needs beside its accumulators, at the least.
constexpr int64_t kWorkingRegisters = 24;

Sizes sizesFor(const AttentionWork &config) {
  int64_t widest = config.widest();
  if (widest <= 64)
    return kUpTo64;
  if (widest <= 128)
    return kUpTo128;
  return widest <= 192 && config.headSize > 128 ? Sizes(kUpTo192) : kUpTo256;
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
int64_t tileRegisters(const AttentionWork &config,
                      const BackwardTiling &tiling) {
  BackwardPlan plan(config, tiling);
  return tiling.keys * (plan.headWidth + plan.valueWidth + 2 * tiling.queries) /
         (tiling.warpgroups * kGroupThreads);
}

} // namespace

std::vector<BackwardTiling>
BackwardTiling::candidates(const AttentionWork &config) {
  constexpr int kUnstaged = 1, kTooLarge = 2;
  auto drawbacks = [&](const BackwardTiling &tiling) {
    return (BackwardPlan(config, tiling).stagesQueryGrads ? 0 : kUnstaged) +
           (tiling.queries > mostQueries(config) ? kTooLarge : 0);
  };
  std::vector<BackwardTiling> all;
  for (int rank = 0; rank <= kUnstaged + kTooLarge; ++rank)
    for (const BackwardTiling &tiling : sizesFor(config))
      if (!tiling.flaw(config) && drawbacks(tiling) == rank)
        all.push_back(tiling);
  return all;
}

BackwardTiling BackwardTiling::of(const Tuning &tuning) {
  BackwardTiling tiling{};
  for (auto [name, member] : kNames)
    tiling.*member = tuning.at(name.str());
  return tiling;
}

Tuning BackwardTiling::tuning() const {
  Tuning tuning;
  for (auto [name, member] : kNames)
    tuning[name.str()] = this->*member;
  return tuning;
}

std::optional<std::string>
BackwardTiling::flaw(const AttentionWork &config) const {
  struct Range {
    StringRef name;
    int64_t value, least, most, step;
  };
  // The producer has a thread for each token of a tile.
  for (Range range : {Range{"queries", queries, kStep, kGroupThreads, kStep},
                      {"keys", keys, kStep, kGroupThreads, kStep},
                      {"warpgroups", warpgroups, 2, 3, 1},
                      {"stages", stages, 2, kMostStages, 1},
                      {"cotangent_stages", cotangentStages, 1, kMostStages, 1},
                      {"score_stages", scoreStages, 1, 2, 1}}) {
    if (range.value < range.least || range.value > range.most)
      return llvm::formatv("'{0}' is {1}, but must be from {2} to {3}",
                           range.name, range.value, range.least, range.most);
    if (range.value % range.step != 0)
      return llvm::formatv("'{0}' is {1}, but must be a multiple of {2}",
                           range.name, range.value, range.step);
  }
  if (!keysAreRows() &&
      (queries != kGroupRows || keys % (kSquare * warpgroups) != 0))
    return llvm::formatv("{0} warpgroups cannot share {1} queries by {2} keys: "
                         "each needs 64 keys, or 64 queries and a multiple of "
                         "8 keys",
                         warpgroups, queries, keys);

  BackwardPlan plan(config, *this);
  int64_t registers = tileRegisters(config, *this) + kWorkingRegisters;
  int64_t available = roles(config).consumerRegisters();
  if (registers > available)
    return llvm::formatv("these tiles need {0} registers a thread, and {1} "
                         "warpgroups have {2}",
                         registers, warpgroups, available);
  if (plan.bytes > kSharedCapacity)
    return llvm::formatv("these tiles and stages need {0} bytes of shared "
                         "memory, and a block has {1}",
                         plan.bytes, kSharedCapacity);
  return std::nullopt;
}

Roles BackwardTiling::roles(const AttentionWork &config) const {
  if (warpgroups > 2)
    return {warpgroups, /*producerRegisters=*/32};
  // A mask function's bounds need more than the least, if the consumers have
  // any to spare.
  bool spares =
      config.has(Trait::LongMask) && tileRegisters(config, *this) <= 192;
  return {warpgroups, spares ? 40 : 24};
}

bool BackwardTiling::keysAreRows() const {
  return keys == warpgroups * kGroupRows;
}

BackwardPlan::BackwardPlan(const AttentionWork &config,
                           const BackwardTiling &tiling) {
  // Where dS is staged with queries along its lines, warpgroups cannot split
  // them, and so must split dQ along the head.
  int64_t allRows = tiling.warpgroups * kGroupRows;
  headWidth = llvm::alignToPowerOf2(config.headSize, kGroupRows);
  if (!tiling.keysAreRows())
    headWidth = llvm::divideCeilSigned(headWidth, allRows) * allRows;
  valueWidth = paddedWidth(config.type, config.valueSize);
  ownQueries =
      tiling.queries / (headWidth % allRows == 0 ? 1 : tiling.warpgroups);

  noteTerms = Stop::kBytes;
  noteTags = noteTerms + TokenTable::bytesOf(tiling.queries, kQueryTermCount);
  noteBytes =
      noteTags + TagTable::bytesOf(tiling.queries, config.needsQueryIndices());

  auto tile = [&](int64_t rows, int64_t width) {
    return rows * SharedTile::pitchOf(config.type, width);
  };
  int64_t scoreBytes =
      tiling.scoreStages * (tiling.keysAreRows()
                                ? tile(tiling.queries, tiling.keys)
                                : tile(tiling.keys, tiling.queries));
  v = tile(tiling.keys, headWidth);
  q = v + tile(tiling.keys, valueWidth);
  dout = q + tiling.stages * tile(tiling.queries, headWidth);
  scoreGrads = dout + tiling.cotangentStages * tile(tiling.queries, valueWidth);
  weights = scoreGrads + scoreBytes;
  queryGrads = weights + (tiling.keysAreRows() ? 0 : scoreBytes);

  int64_t keyTagBytes =
      TagTable::bytesOf(tiling.keys, config.needsKeyIndices());
  auto fits = [&] {
    notes = queryGrads +
            (stagesQueryGrads ? tiling.queries * headWidth * kWordBytes : 0);
    keyTags = notes + tiling.stages * noteBytes;
    work = keyTags + (stagesKeyTags ? keyTagBytes : 0);
    keyBounds = work + BackwardWork::kBytes;
    ballots = keyBounds + 4 * kWordBytes;
    keyBarriers = ballots + 2 * kGroupWarps * kWordBytes;
    queryBarriers = keyBarriers + Feed::bytesOf(1);
    cotangentBarriers = queryBarriers + Feed::bytesOf(tiling.stages);
    bytes = cotangentBarriers + Feed::bytesOf(tiling.cotangentStages);
    return bytes <= kSharedCapacity;
  };
  if (!fits()) {
    (tiling.keysAreRows() ? stagesKeyTags : stagesQueryGrads) = false;
    fits();
  }
}

} // namespace meshattn::kernels::gpu::hopper
