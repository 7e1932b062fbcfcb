#include "Kernels/Cpu/BackwardScratch.h"

using namespace mlir;

namespace meshattn::kernels::cpu {

BackwardPlan::BackwardPlan(const BackwardConfig &config,
                           const RegisterBlock &block)
    : ScratchPlan(block) {
  constexpr int64_t kKeys = kHeldBands * kBandKeys;
  k = takePanels(kKeys, config.headSize);
  v = takePanels(kKeys, config.valueSize);
  dk = takePanels(kKeys, config.headSize);
  dv = takePanels(kKeys, config.valueSize);
  kSlabs = take(kHeldBands, wholeVectors(config.headSize) * kBandKeys);
  q = takeRows(kTileQueries, config.headSize);
  dout = takeRows(kTileQueries, config.valueSize);
  shift = take(kTileQueries, 1);
  delta = take(kTileQueries, 1);
  dq = take(1, wholeVectors(config.headSize) * kTileQueries);
  weights = take(kTileQueries, block.rows());
  grads = take(kTileQueries, block.rows());
  bandGrads = takeRows(kTileQueries, kBandKeys);
  staging = take(block.lanes, std::max(q.stride, dout.stride));
  cursors = take(BackwardScratch::kCursorCount, 2);
}

BackwardScratch::BackwardScratch(const BackwardConfig &config,
                                 const RegisterBlock &block, Pointer base)
    : BackwardPlan(config, block),
      panels(block, staging.at(base), staging.stride), config(config),
      emit(base.address.emitter()), block(block), base(base) {}

Pointer BackwardScratch::strip(Region region, Expr key) const {
  return at(region, key / block.rows()) + key % block.rows();
}

void BackwardScratch::forEachSlab(function_ref<void(const Slab &)> body) const {
  panels.inPieces(0, config.headSize, block.rows(),
                  [&](Expr first, int64_t width) {
                    body({first, width, panels.narrowed(width)});
                  });
}

void BackwardScratch::loadBand(const BackwardHead &head, Expr band,
                               Expr firstKey) const {
  emit.loop(0, kBandKeys, block.lanes, [&](Expr first) {
    auto stage = [&](const Rows &from, int64_t size, Expr lane, Pointer row) {
      Expr token = firstKey + first + lane;
      panels.prefetchRow(from[token + block.lanes], size);
      panels.copyRowIf(head.keys.isReal(token), row, from[token], size);
    };
    Expr held = band * kBandKeys + first;
    panels.read(strip(k, held), config.headSize, [&](Expr lane, Pointer row) {
      stage(head.k, config.headSize, lane, row);
      forEachSlab([&](const Slab &slab) {
        slab.panels.store(slab.of(at(kSlabs, band), kBandKeys) +
                              (first + lane) * slab.panels.rows(),
                          slab.panels.load(row + slab.first));
      });
    });
    panels.read(strip(v, held), config.valueSize, [&](Expr lane, Pointer row) {
      stage(head.v, config.valueSize, lane, row);
    });
  });
  for (Region sums : {dk, dv})
    panels.clearRow(strip(sums, band * kBandKeys),
                    kBandKeys / block.rows() * sums.stride);
}

void BackwardScratch::flushBand(const BackwardHead &head, Expr band,
                                Expr firstKey) const {
  emit.loop(0, kBandKeys, block.lanes, [&](Expr first) {
    auto flush = [&](Region sums, const Rows &to, int64_t size, Expr factor) {
      panels.write(
          strip(sums, band * kBandKeys + first), size,
          [&](const Tile &square) { return square * Tile::of(factor); },
          [&](Expr lane, Pointer row) {
            Expr token = firstKey + first + lane;
            panels.prefetchRow(to[token + block.lanes], size);
            emit.when(head.keys.isReal(token),
                      [&] { panels.addRow(to[token], row, size); });
          });
    };
    flush(dk, head.dk(), config.headSize, head.scale);
    flush(dv, head.dv(), config.valueSize, emit.f32(1));
  });
}

void BackwardScratch::loadTile(const BackwardHead &head,
                               const Stripe::Piece &tile) const {
  emit.loop(0, tile.length, block.lanes, [&](Expr query) {
    BackwardHead::Terms terms =
        head.terms({Tile::of(tile.first + query), block.lanes});
    panels.store(at(shift, query), terms.shift);
    panels.store(at(delta, query), terms.delta);
  });
  // The products of the last register block reach past the tile's end.
  Expr end =
      ceilDiv(tile.length, RegisterBlock::kColumns) * RegisterBlock::kColumns;
  emit.loop(0, end, 1, [&](Expr query) {
    Expr token = tile.first + query;
    panels.prefetchRow(head.q[token + block.lanes], config.headSize);
    panels.prefetchRow(head.dout[token + block.lanes], config.valueSize);
    Expr counts = (query < tile.length) & head.contributes(token);
    panels.copyRowIf(counts, at(q, query), head.q[token], config.headSize);
    panels.copyRowIf(counts, at(dout, query), head.dout[token],
                     config.valueSize);
  });
  panels.clearRow(at(dq), dq.stride);
}

void BackwardScratch::flushTile(const BackwardHead &head,
                                const Stripe::Piece &tile) const {
  emit.loop(0, tile.length, 1, [&](Expr query) {
    Expr token = tile.first + query;
    panels.prefetchRow(head.dq()[token + block.lanes], config.headSize);
    emit.when(head.contributes(token), [&] {
      forEachSlab([&](const Slab &slab) {
        Pointer from =
            slab.of(at(dq), kTileQueries) + query * slab.panels.rows();
        Pointer to = head.dq()[token] + slab.first;
        to.store(0, fma(from.load(0, slab.width), head.scale,
                        to.load(0, slab.width)));
      });
    });
  });
}

void BackwardScratch::rewind(Cursor cursor) const {
  at(cursors, int{cursor}).as(emit.getI64Type()).store(0, emit.i64(0));
}

void BackwardScratch::advance(Cursor cursor, int64_t end,
                              function_ref<void(Expr)> body) const {
  Pointer word = at(cursors, int{cursor}).as(emit.getI64Type());
  Expr count = word.load();
  emit.when(count < end, [&] {
    word.store(0, count + 1);
    body(count);
  });
}

} // namespace meshattn::kernels::cpu
