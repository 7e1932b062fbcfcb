#include "Target/Cpu/CacheReader.h"

using namespace mlir;

namespace meshattn::kernels::cpu {

constexpr int64_t kStreams = 8;
/// Of K and V, over all the heads that are read together.
constexpr int64_t kTileBytes = 128 << 10;
/// Enough to pay for rescaling the sums.
constexpr int64_t kLeastTileKeys = 32;
constexpr int64_t kTensors = 3;
static_assert(kRunLength % kStreams == 0);

ReaderScratch::ReaderScratch(const DecodeConfig &config,
                             const RegisterBlock &block)
    : ScratchPlan(block),
      kFormat(block, config.storedType(), config.headSize, config.strided),
      vFormat(block, config.storedType(), config.valueSize, config.strided),
      tables(take(2 * kTensors, 2 * kMostTileKeys)),
      ahead(take(2, 2 * kMostTileKeys)),
      zeros(take(1, std::max(kFormat.width, vFormat.width))),
      kScales(take(1, kMostTileKeys)), vScales(take(1, kMostTileKeys)),
      k(take(kFormat.isStaged ? kMostTileKeys : 0, kFormat.width)),
      v(take(vFormat.isStaged ? kMostTileKeys : 0, vFormat.width)) {}

CacheReader::CacheReader(const DecodeConfig &config, const Arguments &arguments,
                         const ReaderScratch &scratch, Pointer base, Expr batch,
                         const HeadRange &heads)
    : keys(arguments, "kv", arguments["keys"], batch), emit(batch.emitter()),
      config(config), scratch(scratch), base(base), heads(heads),
      cache(config, arguments, batch),
      readsAcross((cache.k.headStride < cache.k.tokenStride) &
                  (heads.usual > 1)) {
  int64_t keyBytes = (config.headSize + config.valueSize) *
                     config.storedType().getIntOrFloatBitWidth() / 8;
  Expr fitting =
      kTileBytes / (keyBytes * kRunLength) / heads.usual * kRunLength;
  tileKeys =
      select(readsAcross, max(min(fitting, kMostTileKeys), kLeastTileKeys),
             kMostTileKeys);
  Panels(scratch.kFormat.block, base, 0)
      .clearRow(scratch.zeros.at(base), scratch.zeros.stride);
}

Pointer CacheReader::offsets(Expr table, Tensor tensor) const {
  return scratch.tables.at(base, table * kTensors + int{tensor})
      .as(emit.getI64Type());
}

Pointer CacheReader::ahead(Tensor tensor) const {
  return scratch.ahead.at(base, int{tensor}).as(emit.getI64Type());
}

void CacheReader::list(Expr firstKey, Expr table) const {
  emit.loop(0, tileKeys, 1, [&](Expr key) {
    Slot slot = cache.locate(firstKey + key);
    Expr isReal = keys.isReal(firstKey + key);
    auto note = [&](Tensor tensor, const CacheTensor &stored) {
      offsets(table, tensor)
          .store(key, select(isReal, stored.offset(slot), kNoOffset));
    };
    note(kK, cache.k);
    note(kV, cache.v);
    if (config.quantized)
      note(kScales, cache.kScales);
  });
}

/// Lists the rows to prefetch under the work on `kvHead`.
void CacheReader::listAhead(Expr kvHead, Expr nextHead, Expr table) const {
  Expr length = tileKeys / kStreams, count = heads.end - heads.first;
  Expr done = (kvHead - heads.first) * length;
  Exprs start = {select(readsAcross, done / count, 0),
                 select(readsAcross, heads.first + done % count, nextHead)};
  emit.loop(0, length, 1, start, [&](Expr turn, const Exprs &at) -> Exprs {
    Expr key = at[0], head = at[1];
    for (auto [tensor, stride] : {std::pair(kK, cache.k.headStride),
                                  std::pair(kV, cache.v.headStride)}) {
      Pointer from = offsets(table, tensor) + key;
      for (int64_t stream = 0; stream < kStreams; ++stream)
        (ahead(tensor) + turn * kStreams)
            .store(stream, from.load(length * stream) + head * stride);
    }
    Expr wraps = head + 1 == heads.end;
    return {select(readsAcross & !wraps, key, key + 1),
            select(readsAcross, select(wraps, heads.first, head + 1), head)};
  });
}

std::pair<CacheTile, CacheTile> CacheReader::open(Expr kvHead, Expr table,
                                                  Expr nextTable, Expr begin,
                                                  Expr end) const {
  Expr isLast = kvHead + 1 == heads.end;
  Expr nextHead = select(isLast, heads.first, kvHead + 1);
  listAhead(kvHead, nextHead, select(readsAcross | isLast, nextTable, table));
  auto tile = [&](const RowFormat &format, const CacheTensor &stored,
                  Tensor tensor, const TileRows &next) {
    return CacheTile(format, {stored.head(kvHead), offsets(table, tensor)},
                     next, {begin, end, tileKeys}, scratch.zeros.at(base));
  };
  auto copyScales = [&](const CacheTensor &stored, Region to) {
    RowFormat format(scratch.kFormat.block, base.element, 1, false);
    Pointer next = offsets(select(isLast, nextTable, table), kScales);
    tile(format, stored, kScales, {stored.head(nextHead), next})
        .copyScales(to.at(base));
  };
  if (config.quantized) {
    copyScales(cache.kScales, scratch.kScales);
    copyScales(cache.vScales, scratch.vScales);
  }
  CacheTile k = tile(scratch.kFormat, cache.k, kK, {cache.k.first, ahead(kK)});
  CacheTile v = tile(scratch.vFormat, cache.v, kV, {cache.v.first, ahead(kV)});
  k.stage(scratch.k.at(base), cache.k.dimStride);
  v.stage(scratch.v.at(base), cache.v.dimStride);
  return {k, v};
}

} // namespace meshattn::kernels::cpu
