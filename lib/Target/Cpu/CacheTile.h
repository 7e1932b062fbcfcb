//===- CacheTile.h - Products with a tile of a cache, read in place -------===//
//
// With few rows nothing would pay for copying K and V, so both products read
// them where they lie. A row's elements are across the lanes, and each vector
// that is loaded serves a band of four rows.
//
// A padded key reads a row of zeros.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_CACHETILE_H
#define MESHATTN_LIB_TARGET_CPU_CACHETILE_H

#include "Target/Cpu/RowFormat.h"
#include "Target/Cpu/Slots.h"

namespace meshattn::kernels::cpu {

constexpr int64_t kBandRows = 4;
/// Whole runs of bounds.
constexpr int64_t kMostTileKeys = 128;

/// One KV head's part of a tile.
struct CacheTile : RowFormat {
  /// Work on `rows` prefetches as much of `ahead`, in its order.
  TileRows rows, ahead;
  /// Those that are needed, of an i64 `length` that is whole runs.
  RunRange keys;
  Expr length;
  /// An f32 row of them.
  Pointer zeros;
  std::optional<Pointer> staged = {};
  Emitter &emit = length.emitter();
  Panels panels{block, zeros, 0};
  /// Several bands share the prefetching: this is number `band` of `bands`.
  Expr band = emit.i64(0), bands = emit.i64(1);

  Pointer row(Expr key) const {
    return staged ? *staged + key * width : rows.rowOr(key, zeros);
  }

  void prefetch(Expr index) const {
    // Dividing once, outside the loops, leaves a product for each row.
    if (!staged)
      panels.prefetchRow(
          ahead[(band * length + index) * ceilDiv(emit.i64(1 << 16), bands) >>
                16],
          size, /*toFirst=*/block.isAmd);
  }

  /// Copies the rows to `staging` as f32, if the format calls for that. It has
  /// room for one more than the longest tile.
  void stage(Pointer staging, Expr step) {
    if (!isStaged)
      return;
    emit.loop(keys.begin, keys.end, 1, [&](Expr key) {
      Pointer from = row(key);
      if (isStrided) {
        Pointer packed = (staging + kMostTileKeys * width).as(element);
        panels.packRow(packed, from, select(rows.isReal(key), step, 0), size);
        from = packed;
      } else {
        prefetch(key);
      }
      panels.copyRow(staging + key * width, from, size);
    });
    staged = staging;
  }

  /// Sets `products[row][key]` for a band of arranged f32 rows. A row of
  /// `products` has room for the longest tile.
  void multiply(Pointer queries, Pointer products) const {
    // Enough keys to hide an FMA's latency and to fill whole vectors of totals.
    int64_t count = std::max<int64_t>(lanes / kBandRows, 2), turn = 16 * lanes;
    int64_t looped = size > turn ? size - size % turn : 0;
    emit.loop(keys.begin, keys.end, count, [&](Expr first) {
      llvm::SmallVector<Pointer> own;
      for (int64_t key = 0; key < count; ++key) {
        own.push_back(row(first + key));
        prefetch(first + key);
      }
      auto add = [&](int64_t columns, Expr at, Exprs sums) {
        Pointer words = queries + (isPaired ? at >> 1 : at);
        for (int64_t step = 0; step < columns; step += lanes * wordSteps) {
          Fragment left(kBandRows, 1, [&](unsigned row, unsigned) {
            return panels.load(words + (row * width + step / wordSteps), 1)
                .at(0);
          });
          // A key at a time, so that only one is live.
          for (auto [key, start] : llvm::enumerate(own)) {
            Expr part = along(start + at, step, columns);
            for (unsigned row = 0; row < kBandRows; ++row) {
              Expr &sum = sums[row * count + key];
              sum = multiplyAdd(left.at(row), part, sum);
            }
          }
        }
        return sums;
      };
      Exprs sums(kBandRows * count, noSums(emit));
      if (looped)
        sums = emit.loop(0, looped, turn, sums, std::bind_front(add, turn));
      sums = add(size - looped, emit.i64(looped), sums);
      for (int64_t done = 0; done < kBandRows * count; done += lanes) {
        Expr totals = sumLanes(Exprs(llvm::ArrayRef(sums).slice(done, lanes)));
        for (int64_t lane = 0; lane < lanes; lane += count)
          products.store(first + (done + lane) / count * kMostTileKeys,
                         someLanes(totals, lane, count));
      }
    });
  }

  /// Passes `add(first, sums)` the band's sums of narrowed `weights[row][key]`
  /// times the tile's rows, a few vectors of columns from `first` on at a time.
  void mix(Pointer weights, auto add) const {
    // The registers hold only some columns, so there are several passes over
    // the keys. A turn takes as many keys, and so has loaded a row's worth.
    int64_t columns = block.rows();
    int64_t shift = llvm::Log2_64(std::clamp(width / columns, 1L, kRunLength));
    int64_t passes = int64_t{1} << shift, step = std::max(passes, wordSteps);
    panels.inPieces(0, size, columns, [&](Expr first, int64_t count) {
      Expr earlier = (first / columns & (passes - 1)) * length;
      auto turn = [&](Expr key, Fragment sums) {
        for (int64_t i = 0; i < step; i += passes)
          prefetch((earlier + key + i) >> shift);
        Pointer words = weights + (isPaired ? key >> 1 : key);
        for (int64_t i = 0; i < step; i += wordSteps) {
          llvm::SmallVector<Pointer> from;
          for (int64_t next = 0; next < wordSteps; ++next)
            from.push_back(row(key + (i + next)) + first);
          Fragment parts(1, sums.columns(), [&](unsigned, unsigned vector) {
            return across(from, vector, count);
          });
          Fragment factors(kBandRows, 1, [&](unsigned row, unsigned) {
            return words.load(i / wordSteps + row * kMostTileKeys)
                .broadcast(lanes);
          });
          sums = map(std::bind_front(&RowFormat::multiplyAdd, this), factors,
                     parts, sums);
        }
        return sums;
      };
      Fragment none = Fragment::filled(
          kBandRows, llvm::divideCeilSigned(count, lanes), noSums(emit));
      Fragment sums =
          inNaturalOrder(fold(keys.begin, keys.end, step, none, turn));
      add(first,
          Fragment(kBandRows, sums.columns(), [&](unsigned row, unsigned at) {
            return valuesOf(sums.at(row, at), weights + row * kMostTileKeys,
                            kMostTileKeys);
          }));
    });
  }
};

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_CACHETILE_H
