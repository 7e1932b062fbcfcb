// The sums are made where they lie. Register 4n + 2h + e of the accumulator
// holds, in lane l, row 8h + l / 4 and column 8n + 2(l % 4) + e. So a host
// vector of 8 lanes is two rows by four columns, and one step along K adds
//
//     | a0 a0 a0 a0 a1 a1 a1 a1 |  *  | b0 b2 b4 b6 b0 b2 b4 b6 |     (e = 0)

#include "emulator/ptx/WarpProduct.h"

namespace meshattn::emulator {
namespace {

constexpr unsigned kCore = 8, kDepth = 16, kRowPairs = 4;

using Halves [[gnu::vector_size(16)]] = uint16_t;
using Floats [[gnu::vector_size(32)]] = float;
using FourFloats [[gnu::vector_size(16)]] = float;
using Core = std::array<Halves, kCore>;

/// Three rounds of interleaving row i with row i + 4.
inline Core transposed(Core rows) {
#pragma GCC unroll 3
  for (unsigned round = 0; round < 3; ++round) {
    Core next;
#pragma GCC unroll 4
    for (unsigned i = 0; i < kCore / 2; ++i) {
      Halves x = rows[i], y = rows[i + kCore / 2];
      next[2 * i] = __builtin_shufflevector(x, y, 0, 8, 1, 9, 2, 10, 3, 11);
      next[2 * i + 1] =
          __builtin_shufflevector(x, y, 4, 12, 5, 13, 6, 14, 7, 15);
    }
    rows = next;
  }
  return rows;
}

template <typename Format>
void widen(Halves halves, Floats &result) {
  using Words [[gnu::vector_size(32)]] = uint32_t;
  using Float16s [[gnu::vector_size(16)]] = _Float16;
  if constexpr (std::is_same_v<Format, Half>)
    result =
        __builtin_convertvector(reinterpret_cast<Float16s>(halves), Floats);
  else
    result =
        reinterpret_cast<Floats>(__builtin_convertvector(halves, Words) << 16);
}

/// Element k of the result holds a core's 8 values for that k.
inline Core loadByDepth(const std::byte *shared, const SharedMatrix &matrix,
                        unsigned block, unsigned half) {
  Core rows;
#pragma GCC unroll 8
  for (unsigned row = 0; row < kCore; ++row)
    std::memcpy(&rows[row], shared + matrix.rowAddress(block, half, row),
                sizeof(Halves));
  return matrix.isKMajor ? transposed(rows) : rows;
}

/// Eight rows of A, by k and pair of rows.
struct LeftRows {
  Floats values[kDepth][kRowPairs];
};
/// Eight columns of B, by k; the even columns come first.
struct RightColumns {
  FourFloats values[kDepth][2];
};

template <typename Format>
void loadLeft(const WarpProduct &product, Warp &warp, unsigned h,
              LeftRows &left) {
  for (unsigned half = 0; half < 2; ++half) {
    Core core;
    if (product.a) {
      core = loadByDepth(product.shared, *product.a, h, half);
    } else {
      std::memcpy(core.data(), warp.row(product.fragments[2 * half + h]),
                  sizeof core);
      core = transposed(core);
    }
    for (unsigned k = 0; k < kCore; ++k) {
      Floats x, *pairs = left.values[half * kCore + k];
      widen<Format>(core[k], x);
      x *= product.negates ? -1.0F : 1.0F;
      pairs[0] = __builtin_shufflevector(x, x, 0, 0, 0, 0, 1, 1, 1, 1);
      pairs[1] = __builtin_shufflevector(x, x, 2, 2, 2, 2, 3, 3, 3, 3);
      pairs[2] = __builtin_shufflevector(x, x, 4, 4, 4, 4, 5, 5, 5, 5);
      pairs[3] = __builtin_shufflevector(x, x, 6, 6, 6, 6, 7, 7, 7, 7);
    }
  }
}

template <typename Format>
void loadRight(const WarpProduct &product, unsigned block,
               RightColumns &right) {
  for (unsigned half = 0; half < 2; ++half) {
    Core core = loadByDepth(product.shared, *product.b, block, half);
#pragma GCC unroll 8
    for (unsigned k = 0; k < kCore; ++k) {
      Floats x;
      widen<Format>(
          __builtin_shufflevector(core[k], core[k], 0, 2, 4, 6, 1, 3, 5, 7), x);
      std::memcpy(right.values[half * kCore + k], &x, sizeof x);
    }
  }
}

/// Eight rows by eight columns, which are the registers `even` and `odd`. Out
/// of line, or compilers try to keep all of `right` in vector registers.
[[gnu::noinline]] void accumulate(uint32_t *even, uint32_t *odd,
                                  const LeftRows &left,
                                  const RightColumns &right, bool keepsSums) {
  Floats sums[2][kRowPairs] = {};
  uint32_t *rows[] = {even, odd};
  auto forEachSum = [&](auto visit) {
#pragma GCC unroll 8
    for (unsigned i = 0; i < 2 * kRowPairs; ++i)
      visit(sums[i % 2][i / 2], i % 2, i / 2);
  };
  if (keepsSums)
    forEachSum([&](Floats &sum, unsigned e, unsigned pair) {
      std::memcpy(&sum, rows[e] + 8 * pair, sizeof sum);
    });
  // The products are exact, so it does not matter whether this is fused.
#pragma GCC unroll 4
  for (unsigned k = 0; k < kDepth; ++k)
    forEachSum([&](Floats &sum, unsigned e, unsigned pair) {
      FourFloats b = right.values[k][e];
      sum += left.values[k][pair] *
             __builtin_shufflevector(b, b, 0, 1, 2, 3, 0, 1, 2, 3);
    });
  forEachSum([&](Floats &sum, unsigned e, unsigned pair) {
    std::memcpy(rows[e] + 8 * pair, &sum, sizeof sum);
  });
}

template <typename Format>
void multiply(const WarpProduct &product, Warp &warp) {
  std::array<LeftRows, 2> left;
  for (unsigned h = 0; h < 2; ++h)
    loadLeft<Format>(product, warp, h, left[h]);
  for (unsigned block = 0; 4 * block < product.accumulator.size(); ++block) {
    RightColumns right;
    loadRight<Format>(product, block, right);
    for (unsigned h = 0; h < 2; ++h) {
      const Reg *pair = &product.accumulator[4 * block + 2 * h];
      accumulate(warp.row(pair[0]), warp.row(pair[1]), left[h], right,
                 product.accumulates);
    }
  }
}

} // namespace

void WarpProduct::run(Warp &warp) const {
  if (element == kF16)
    multiply<Half>(*this, warp);
  else
    multiply<BFloat>(*this, warp);
}

} // namespace meshattn::emulator
