#include "Target/Ampere/BackwardTiling.h"

#include "Target/Gpu/BackwardGrid.h"
#include "Target/Gpu/Patch.h"
#include "Target/Gpu/TokenTable.h"
#include "Target/Gpu/WorkList.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

// In order of preference. Twice the keys make half the traffic to dQ, and with
// 32 keys a warp uses each operand that it loads twice.
constexpr BackwardTiling kTensorCoreTilings[] = {
    {128, 4, 128, 32, 1, /*isTight=*/true},
    {128, 8, 128, 64, 1},
    {256, 8, 128, 32, 1},
    {512, 8, 64, 32, 2},
    {512, 8, 64, 16, 2}};
constexpr BackwardTiling kFmaTilings[] = {{128, 4, 64, 32, 1},
                                          {256, 4, 32, 32, 2},
                                          {512, 4, 32, 16, 2},
                                          {512, 2, 16, 16, 2}};

BackwardTiling BackwardTiling::of(const AttentionWork &config) {
  using enum Trait;
  bool isPlain = !config.has(LongScore | AlwaysTags | MaskReads | LongMask);
  int64_t sizes = (llvm::divideCeilSigned(config.headSize, kStep) +
                   llvm::divideCeilSigned(config.valueSize, kStep)) *
                  kStep;
  return *llvm::find_if(config.type.isF32() ? ArrayRef(kFmaTilings)
                                            : ArrayRef(kTensorCoreTilings),
                        [&](const BackwardTiling &tiling) {
                          return sizes <= tiling.maxSizes &&
                                 (isPlain || !tiling.isTight) &&
                                 BackwardPlan(config, tiling).bytes <=
                                     kMaxSharedBytes;
                        });
}

// The warps that share a query cover one line of K at a time, so none reads
// past the end of its rows.
int64_t BackwardTiling::queryWays(Type type) const {
  int64_t lineElements = kLineBytes * 8 / type.getIntOrFloatBitWidth();
  return std::max<int64_t>(warps / (lineElements / kStep), 1);
}

BackwardPlan::BackwardPlan(const AttentionWork &config,
                           const BackwardTiling &tiling) {
  int64_t keyPitch = SharedTile::pitchOf(config.type, config.headSize);
  int64_t valuePitch = SharedTile::pitchOf(config.type, config.valueSize);
  int64_t scoreBytes =
      tiling.keys * tiling.queries * config.type.getIntOrFloatBitWidth() / 8;
  queryBytes = tiling.queries * keyPitch;
  v = tiling.keys * keyPitch;
  q = v + tiling.keys * valuePitch;
  dout = q + 2 * queryBytes;
  grads = dout + tiling.queries * valuePitch;
  weights = grads + scoreBytes;
  terms = weights + (tiling.ways > 1 ? scoreBytes : 0);
  queryTags = terms + TokenTable::bytesOf(tiling.queries, kQueryTermCount);
  keyTags =
      queryTags + TagTable::bytesOf(tiling.queries, config.needsQueryIndices());
  work = keyTags + TagTable::bytesOf(tiling.keys, config.needsKeyIndices());
  cursor = work + BackwardWork::kBytes;
  list = cursor + Cursor::kBytes;
  bytes = list + WorkList::bytesOf(tiling.listCapacity());
}

} // namespace meshattn::kernels::gpu
