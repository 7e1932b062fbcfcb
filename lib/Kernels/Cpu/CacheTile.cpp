#include "Kernels/Cpu/CacheTile.h"

#include "Kernels/Common/Parallel.h"

using namespace mlir;

namespace meshattn::kernels::cpu {

CacheTile::CacheTile(const RegisterBlock &block, const TileRows &rows,
                     const TileRows &next, const KeyRange &keys, int64_t size,
                     Pointer zeros)
    : emit(zeros.address.emitter()), block(block), panels(block, zeros, 0),
      rows(rows), next(next), keys(keys), size(size),
      width(llvm::divideCeilSigned(size, block.lanes) * block.lanes),
      zeros(zeros) {}

Pointer CacheTile::row(Expr key) const {
  if (staged)
    return *staged + key * width;
  Expr offset = rows.offsets.load(key);
  return {select(offset < 0, zeros.address, (rows.first + offset).address),
          rows.first.element};
}

void CacheTile::prefetch(Expr key, Expr first, int64_t count) const {
  if (!staged)
    panels.prefetchRow(next.first + (next.offsets.load(key) + first), count);
}

void CacheTile::stage(Pointer staging, std::optional<Expr> dimStride) {
  Type element = rows.first.element, f32 = staging.element;
  // A processor may have no way to move a narrow float but as an integer.
  Type bits = emit.getIntegerType(element.getIntOrFloatBitWidth());
  emit.loop(keys.begin, keys.end, 1, [&](Expr key) {
    Expr offset = rows.offsets.load(key);
    Pointer from = rows.first + offset, to = staging + key * width;
    if (!dimStride) {
      prefetch(key, emit.i64(0), size);
      panels.copyRowIf(offset >= 0, to, from, size);
      return;
    }
    panels.clearRow(to, size);
    emit.loop(0, select(offset < 0, emit.i64(0), size), 1, [&](Expr i) {
      to.store(i, from.as(bits).load(i * *dimStride).bitcast(element).to(f32));
    });
  });
  staged = staging;
}

void CacheTile::copyScales(Pointer to) const {
  emit.loop(keys.begin, keys.end, 1, [&](Expr key) {
    prefetch(key, emit.i64(0), 1);
    to.store(key, row(key).load());
  });
}

Tile CacheTile::addProducts(const Tile &sums, Pointer band,
                            ArrayRef<Pointer> rows, Expr first,
                            int64_t count) const {
  Exprs all = sums.values();
  for (int64_t step = 0; step < count; step += block.lanes) {
    Tile queries(kBandRows, 1, [&](unsigned row, unsigned) {
      return panels.load(band + first + (row * width + step), 1).at(0);
    });
    // A key at a time, so that only one is live.
    for (auto [key, from] : llvm::enumerate(rows)) {
      Expr part = (from + first).load(step, block.lanes).to(band.element);
      for (unsigned row = 0; row < kBandRows; ++row) {
        Expr &sum = all[row * rows.size() + key];
        sum = fma(queries.at(row), part, sum);
      }
    }
  }
  return sums.with(all);
}

void CacheTile::multiply(Pointer band, Pointer products) const {
  // Enough sums to hide an FMA's latency, and to fill whole vectors of totals.
  int64_t count = std::max<int64_t>(block.lanes / kBandRows, 2);
  int64_t unrolled = 16 * block.lanes;
  int64_t looped = width > unrolled ? width - width % unrolled : 0;
  emit.loop(keys.begin, keys.end, count, [&](Expr first) {
    SmallVector<Pointer> own;
    for (int64_t key = 0; key < count; ++key) {
      own.push_back(row(first + key));
      prefetch(first + key, emit.i64(0), size);
    }
    Tile sums = panels.filled(kBandRows, count, 0);
    auto turn = [&](Expr column, const Exprs &known) {
      return addProducts(sums.with(known), band, own, column, unrolled)
          .values();
    };
    if (looped)
      sums = sums.with(emit.loop(0, looped, unrolled, sums.values(), turn));
    sums = addProducts(sums, band, own, emit.i64(looped), width - looped);
    for (int64_t done = 0; done < kBandRows * count; done += block.lanes) {
      Expr totals =
          sumLanes(Exprs(ArrayRef(sums.values()).slice(done, block.lanes)));
      for (int64_t lane = 0; lane < block.lanes; lane += count)
        products.store(first + (done + lane) / count * kCacheTileKeys,
                       someLanes(totals, lane, count));
    }
  });
}

void CacheTile::mix(Pointer weights,
                    function_ref<void(Expr, const Tile &)> add) const {
  panels.inPieces(0, width, block.rows(), [&](Expr first, int64_t count) {
    Tile sums = panels.filled(kBandRows, count / block.lanes, 0);
    auto turn = [&](Expr key, const Exprs &known) {
      prefetch(key, first, count);
      Pointer from = row(key) + first;
      Tile parts(1, sums.columns(), [&](unsigned, unsigned vector) {
        return from.load(vector * block.lanes, block.lanes).to(weights.element);
      });
      Tile factors(kBandRows, 1, [&](unsigned row, unsigned) {
        return weights.load(key + row * kCacheTileKeys);
      });
      auto addTerm = [](Expr a, Expr b, Expr c) { return fma(a, b, c); };
      return map(addTerm, factors, parts, sums.with(known)).values();
    };
    add(first,
        sums.with(emit.loop(keys.begin, keys.end, 1, sums.values(), turn)));
  });
}

} // namespace meshattn::kernels::cpu
