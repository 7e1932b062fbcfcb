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

ReaderScratch::ReaderScratch(const AttentionWork &config,
                             const RegisterBlock &block)
    : ScratchPlan(block),
      kFormat(block, config.stored, config.headSize, config.strided),
      vFormat(block, config.stored, config.valueSize, config.strided),
      tables(take(2 * kTensors, 2 * kMostTileKeys)),
      ahead(take(2, 2 * kMostTileKeys)),
      zeros(take(1, std::max(kFormat.width, vFormat.width))),
      kScales(take(1, kMostTileKeys)), vScales(take(1, kMostTileKeys)),
      k(take(kFormat.isStaged ? kMostTileKeys : 0, kFormat.width)),
      v(take(vFormat.isStaged ? kMostTileKeys : 0, vFormat.width)) {}

CacheReader::Source CacheReader::sourceOf(const Terms &terms,
                                          Type element) const {
  Scope own(steps);
  // The head is the grid's last index.
  Value head = config.held->getBlock()->getArguments().back();
  Expr stride = own.scalar(
      terms.strides[llvm::find(terms.indices, head) - terms.indices.begin()]);
  return {own.start(terms, element) + -heads.first * stride, stride};
}

CacheReader::CacheReader(const ForwardSteps &steps,
                         const ReaderScratch &scratch, Pointer base,
                         const HeadRange &heads)
    : emit(base.address.emitter()), steps(steps), config(steps.program),
      scratch(scratch), base(base), heads(heads),
      k(sourceOf(config.k, config.stored)),
      v(sourceOf(config.v, config.stored)),
      readsAcross((k.headStride < steps.k.stride) & (heads.usual > 1)) {
  int64_t keyBytes = (config.headSize + config.valueSize) *
                     config.stored.getIntOrFloatBitWidth() / 8;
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
    ForwardSteps own = steps.atKeys({Fragment::of(firstKey + key)});
    Expr isReal = steps.keys.isReal(firstKey + key);
    auto note = [&](Tensor tensor, const Terms &terms) {
      offsets(table, tensor)
          .store(key, select(isReal, own.offsets(terms).at(0), kNoOffset));
    };
    note(kK, config.k);
    note(kV, config.v);
    if (config.quantized)
      note(kScales, config.scales[0]);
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
    for (auto [tensor, stride] :
         {std::pair(kK, k.headStride), std::pair(kV, v.headStride)}) {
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
  auto tile = [&](const RowFormat &format, const Source &stored, Tensor tensor,
                  const TileRows &next) {
    return CacheTile(format, {stored.head(kvHead), offsets(table, tensor)},
                     next, {begin, end, tileKeys}, scratch.zeros.at(base));
  };
  auto copyScales = [&](unsigned which, Region to) {
    Source stored = sourceOf(config.scales[which], base.element);
    RowFormat format(scratch.kFormat.block, base.element, 1, false);
    Pointer next = offsets(select(isLast, nextTable, table), kScales);
    tile(format, stored, kScales, {stored.head(nextHead), next})
        .copyScales(to.at(base));
  };
  if (config.quantized) {
    copyScales(0, scratch.kScales);
    copyScales(1, scratch.vScales);
  }
  std::pair both(tile(scratch.kFormat, k, kK, {k.first, ahead(kK)}),
                 tile(scratch.vFormat, v, kV, {v.first, ahead(kV)}));
  auto stepOf = [&](tile::LoadOp load) {
    return config.strided ? Scope(steps).scalar(load.getStep()) : Expr();
  };
  both.first.stage(scratch.k.at(base), stepOf(config.k));
  both.second.stage(scratch.v.at(base), stepOf(config.v));
  return both;
}

} // namespace meshattn::kernels::cpu
