#include "Target/Cpu/BackwardScratch.h"

#include "Target/NonFinite.h"

using namespace mlir;

namespace meshattn::kernels::cpu {

BackwardPlan::BackwardPlan(const AttentionWork &config,
                           const RegisterBlock &block)
    : ScratchPlan(block) {
  constexpr int64_t kKeys = kHeldBands * kBandKeys;
  k = takePanels(kKeys, block.words(config.headSize));
  v = takePanels(kKeys, block.words(config.valueSize));
  dk = takePanels(kKeys, config.headSize);
  dv = takePanels(kKeys, config.valueSize);
  kSlabs =
      take(kHeldBands, wholeVectors(config.headSize) * block.words(kBandKeys));
  q = takeOperandRows(kTileQueries, config.headSize);
  dout = takeOperandRows(kTileQueries, config.valueSize);
  shift = take(kTileQueries, 1);
  delta = take(kTileQueries, 1);
  dq = take(1, wholeVectors(config.headSize) * kTileQueries);
  weights = take(kTileQueries, block.rows());
  grads = take(kTileQueries, block.rows());
  bandGrads = takeRows(kTileQueries, block.words(kBandKeys));
  staging = take(block.lanes, std::max(q.across.stride, dout.across.stride));
  cursors = take(BackwardScratch::kCursorCount, 2);
}

BackwardScratch::BackwardScratch(const AttentionWork &config,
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

void BackwardScratch::loadBand(const BackwardSteps &head, Expr band,
                               Expr firstKey) const {
  auto capRow = [&](Pointer row, int64_t size) {
    constexpr int64_t kBytes = sizeof(float);
    capNonFinite(block.isPaired() ? row.as(config.type) : row,
                 wholeVectors(block.words(size)) * kBytes, block.lanes * kBytes,
                 emit.i32(0), /*threads=*/1);
  };
  emit.loop(0, kBandKeys, block.lanes, [&](Expr first) {
    auto read = [&](Region strips, const Rows &from, int64_t size) {
      panels.read(strip(strips, band * kBandKeys + first), block.words(size),
                  [&](Expr lane, Pointer row) {
                    Expr token = firstKey + first + lane;
                    panels.prefetchRow(from[token + block.lanes], size);
                    Expr isReal = head.keys.isReal(token);
                    panels.copyRowIf(isReal, panels.operand(row), from[token],
                                     size);
                    emit.when(isReal, [&] { capRow(row, size); });
                  });
    };
    read(k, head.k, config.headSize);
    // K's rows are still staged.
    emit.loop(0, block.lanes, block.wordSteps, [&](Expr lane) {
      Pointer row = panels.operand(at(staging, lane));
      forEachSlab([&](const Slab &slab) {
        slab.panels.store(
            slab.of(at(kSlabs, band), block.words(kBandKeys)) +
                block.wordOf(first + lane) * slab.panels.rows(),
            slab.panels.loadAcross(row + slab.first, staging.stride));
      });
    });
    read(v, head.v, config.valueSize);
  });
  for (Region sums : {dk, dv})
    panels.clearRow(strip(sums, band * kBandKeys),
                    kBandKeys / block.rows() * sums.stride);
}

void BackwardScratch::flushBand(const BackwardSteps &head, Expr band,
                                Expr firstKey) const {
  emit.loop(0, kBandKeys, block.lanes, [&](Expr first) {
    auto flush = [&](Region sums, const Rows &to, int64_t size,
                     function_ref<Fragment(const Fragment &)> transform) {
      panels.write(strip(sums, band * kBandKeys + first), size, transform,
                   [&](Expr lane, Pointer row) {
                     Expr token = firstKey + first + lane;
                     panels.prefetchRow(to[token + block.lanes], size);
                     emit.when(head.keys.isReal(token),
                               [&] { panels.addRow(to[token], row, size); });
                   });
    };
    flush(dk, head.dk(), config.headSize,
          [&](const Fragment &sums) { return head.keyGrads(sums); });
    flush(dv, head.dv(), config.valueSize, std::identity());
  });
}

void BackwardScratch::loadTile(const BackwardSteps &head,
                               const Stripe::Piece &tile) const {
  emit.loop(0, tile.length, block.lanes, [&](Expr query) {
    BackwardSteps::QueryTerms terms =
        head.terms({Fragment::of(tile.first + query), block.lanes});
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
    Expr counts = (query < tile.length) &
                  head.terms({Fragment::of(token)}).lendsRows.at(0);
    panels.copyRowIf(counts, panels.operand(at(q.along, query)), head.q[token],
                     config.headSize);
    panels.copyRowIf(counts, panels.operand(at(dout.along, query)),
                     head.dout[token], config.valueSize);
  });
  panels.pairRows(base, q, emit.i64(0), end, config.headSize);
  panels.pairRows(base, dout, emit.i64(0), end, config.valueSize);
  panels.clearRow(at(dq), dq.stride);
}

void BackwardScratch::flushTile(const BackwardSteps &head,
                                const Stripe::Piece &tile) const {
  emit.loop(0, tile.length, 1, [&](Expr query) {
    Expr token = tile.first + query;
    panels.prefetchRow(head.dq()[token + block.lanes], config.headSize);
    emit.when(head.terms({Fragment::of(token)}).contributes.at(0), [&] {
      forEachSlab([&](const Slab &slab) {
        Pointer from =
            slab.of(at(dq), kTileQueries) + query * slab.panels.rows();
        Pointer to = head.dq()[token] + slab.first;
        Expr grads =
            head.queryGrads(Fragment::of(from.load(0, slab.width))).at(0);
        to.store(0, to.load(0, slab.width) + grads);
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
