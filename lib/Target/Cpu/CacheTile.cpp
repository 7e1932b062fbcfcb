#include "Target/Cpu/CacheTile.h"

#include "Dialect/Tile/Transforms/Elementary.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace meshattn::kernels::cpu {

/// A vector whose lane i is lane `source(i)` of `low` and `high` end to end.
static Expr shuffle(Expr low, Expr high,
                    function_ref<int64_t(int64_t)> source) {
  return low.emitter().make<vector::ShuffleOp>(
      low.value(), high.value(),
      llvm::map_to_vector(llvm::seq(low.lanes()), source));
}

RowFormat::RowFormat(const RegisterBlock &block, Type element, int64_t size,
                     bool isStrided)
    : block(block), size(size),
      width(llvm::divideCeilSigned(size, block.lanes) * block.lanes),
      isStrided(isStrided), isStaged(isStrided || width != size),
      isPaired(!isStaged && element.isBF16() && size % (2 * block.lanes) == 0) {
}

void RowFormat::arrange(Pointer row) const {
  if (!isPaired)
    return;
  int64_t lanes = block.lanes;
  row.address.emitter().loop(0, size, 2 * lanes, [&](Expr first) {
    Expr low = row.load(first, lanes), high = row.load(first + lanes, lanes);
    for (int64_t odd : {0, 1})
      row.store(first + odd * lanes,
                shuffle(low, high, [&](int64_t i) { return 2 * i + odd; }));
  });
}

CacheTile::CacheTile(const RowFormat &format, const TileRows &rows,
                     const TileRows &ahead, const KeyRange &keys, Pointer zeros)
    : emit(zeros.address.emitter()), format(format), lanes(format.block.lanes),
      panels(format.block, zeros, 0), rows(rows), ahead(ahead), keys(keys),
      zeros(zeros) {}

Pointer CacheTile::row(Expr key) const {
  if (staged)
    return *staged + key * format.width;
  Expr offset = rows.offsets.load(key);
  return {select(offset < 0, zeros.address, (rows.first + offset).address),
          rows.first.element};
}

Expr CacheTile::load(Pointer row, int64_t first) const {
  if (!format.isPaired)
    return row.load(first, lanes).to(emit.getF32Type());
  int64_t odd = first % (2 * lanes);
  Expr pairs = (row + (first - odd)).as(emit.getI32Type()).load(0, lanes, 2);
  return elementary::floatOf(odd ? pairs & -0x10000 : pairs << 16);
}

Fragment CacheTile::inNaturalOrder(const Fragment &sums) const {
  if (!format.isPaired)
    return sums;
  return {sums.rows(), sums.columns(), [&](unsigned row, unsigned column) {
            return shuffle(sums.at(row, column & ~1U), sums.at(row, column | 1),
                           [&](int64_t i) {
                             return i % 2 * lanes +
                                    (column % 2 * lanes + i) / 2;
                           });
          }};
}

void CacheTile::prefetch(Expr index) const {
  if (!staged)
    panels.prefetchRow(ahead.first + ahead.offsets.load(index), format.size);
}

void CacheTile::stage(Pointer staging, Expr dimStride) {
  if (!format.isStaged)
    return;
  Type element = rows.first.element, f32 = staging.element;
  // A processor may have no way to move a narrow float but as an integer.
  Type bits = emit.getIntegerType(element.getIntOrFloatBitWidth());
  emit.loop(keys.begin, keys.end, 1, [&](Expr key) {
    Expr offset = rows.offsets.load(key);
    Pointer from = rows.first + offset, to = staging + key * format.width;
    if (!format.isStrided) {
      prefetch(key);
      panels.copyRowIf(offset >= 0, to, from, format.size);
      return;
    }
    panels.clearRow(to, format.size);
    emit.loop(0, select(offset < 0, emit.i64(0), format.size), 1, [&](Expr i) {
      to.store(i, from.as(bits).load(i * dimStride).bitcast(element).to(f32));
    });
  });
  staged = staging;
}

void CacheTile::copyScales(Pointer to) const {
  emit.loop(keys.begin, keys.end, 1, [&](Expr key) {
    prefetch(key);
    to.store(key, row(key).load());
  });
}

Fragment CacheTile::addProducts(const Fragment &sums, Pointer band,
                                ArrayRef<Pointer> from, Expr first,
                                int64_t count) const {
  Exprs all = sums.values();
  for (int64_t step = 0; step < count; step += lanes) {
    Fragment queries(kBandRows, 1, [&](unsigned row, unsigned) {
      return panels.load(band + first + (row * format.width + step), 1).at(0);
    });
    // A key at a time, so that only one is live.
    for (auto [key, start] : llvm::enumerate(from)) {
      Expr part = load(start + first, step);
      for (unsigned row = 0; row < kBandRows; ++row) {
        Expr &sum = all[row * from.size() + key];
        sum = fma(queries.at(row), part, sum);
      }
    }
  }
  return sums.with(all);
}

void CacheTile::multiply(Pointer band, Pointer products) const {
  // Enough keys to hide an FMA's latency, and to fill whole vectors of totals.
  int64_t count = std::max<int64_t>(lanes / kBandRows, 2);
  int64_t width = format.width, unrolled = 16 * lanes;
  int64_t looped = width > unrolled ? width - width % unrolled : 0;
  emit.loop(keys.begin, keys.end, count, [&](Expr first) {
    SmallVector<Pointer> own;
    for (int64_t key = 0; key < count; ++key) {
      own.push_back(row(first + key));
      prefetch(first + key);
    }
    Fragment sums = panels.filled(kBandRows, count, 0);
    auto turn = [&](Expr column, const Exprs &known) {
      return addProducts(sums.with(known), band, own, column, unrolled)
          .values();
    };
    if (looped)
      sums = sums.with(emit.loop(0, looped, unrolled, sums.values(), turn));
    sums = addProducts(sums, band, own, emit.i64(looped), width - looped);
    for (int64_t done = 0; done < kBandRows * count; done += lanes) {
      Expr totals = sumLanes(Exprs(ArrayRef(sums.values()).slice(done, lanes)));
      for (int64_t lane = 0; lane < lanes; lane += count)
        products.store(first + (done + lane) / count * kMostTileKeys,
                       someLanes(totals, lane, count));
    }
  });
}

void CacheTile::mix(Pointer weights,
                    function_ref<void(Expr, const Fragment &)> add) const {
  // The registers hold only some columns, so there are several passes over the
  // keys. A turn takes as many keys, and so has loaded a row's worth.
  int64_t columns = format.block.rows();
  int64_t shift =
      llvm::Log2_64(std::clamp<int64_t>(format.width / columns, 1, kRunLength));
  int64_t step = int64_t{1} << shift;
  auto addTerm = [](Expr a, Expr b, Expr c) { return fma(a, b, c); };
  panels.inPieces(0, format.width, columns, [&](Expr first, int64_t count) {
    Expr earlier = (first / columns & (step - 1)) * keys.count;
    Fragment none = panels.filled(kBandRows, count / lanes, 0);
    auto turn = [&](Expr key, const Exprs &known) {
      prefetch((earlier + key) >> shift);
      Fragment sums = none.with(known);
      for (int64_t i = 0; i < step; ++i) {
        Pointer from = row(key + i) + first;
        Fragment parts(1, sums.columns(), [&](unsigned, unsigned vector) {
          return load(from, vector * lanes);
        });
        Fragment factors(kBandRows, 1, [&](unsigned row, unsigned) {
          return (weights + key).load(i + row * kMostTileKeys);
        });
        sums = map(addTerm, factors, parts, sums);
      }
      return sums.values();
    };
    add(first, inNaturalOrder(none.with(emit.loop(keys.begin, keys.end, step,
                                                  none.values(), turn))));
  });
}

} // namespace meshattn::kernels::cpu
