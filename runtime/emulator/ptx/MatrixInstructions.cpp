// `ldmatrix`, `stmatrix` and `mma.sync`.
//
// A register row of packed 16-bit values, read in lane order, is an 8 x 8 tile
// in row-major order: lane l holds columns 2(l % 4) and 2(l % 4) + 1 of row
// l / 4. With tf32 the tile is 8 x 4. For m16n8k16 the fragments are
//
//      A (16 x k)     B transposed (8 x k)     C and D (16 x 8)
//      | a0  a2 |         | b0  b1 |           | c0 c1, interleaved |
//      | a1  a3 |                              | c2 c3, interleaved |

#include "emulator/ptx/StateSpace.h"

namespace meshattn::emulator {
namespace {

constexpr unsigned kTileRows = 8, kRowBytes = 16;
using HalfTile = std::array<uint16_t, 2 * kLanes>;

template <typename Tile>
Tile transposed(const Tile &tile) {
  constexpr unsigned kColumns = std::tuple_size_v<Tile> / kTileRows;
  Tile result;
#pragma GCC unroll 64
  for (unsigned i = 0; i < tile.size(); ++i)
    result[i] = tile[i % kTileRows * kColumns + i / kTileRows];
  return result;
}

/// Takes the modifiers of `ldmatrix` or `stmatrix`; returns the tile count.
size_t decodeTiles(Decoder &d) {
  d.convergeAligned();
  d.require("m8n8");
  d.require("b16");
  return d.accept("x4") ? 4 : d.accept("x2") ? 2 : (d.require("x1"), 1);
}

Action loadMatrix(Decoder &d) {
  size_t count = decodeTiles(d);
  return [transposes = d.accept("trans"), space = decodeSpace(d),
          targets = d.targets(0, kB32, count),
          address = d.address(1)](Warp &warp, LaneMask lanes) {
    requireWholeWarp(lanes);
    std::array<HalfTile, 4> tiles;
    // Lane 8t + r gives the address of row r of tile t.
    for (unsigned lane = 0; lane < targets.size() * kTileRows; ++lane) {
      uint64_t at = Location(space, address.at(warp, lane)).sharedAddress();
      std::memcpy(
          &tiles[lane / kTileRows][size_t{lane % kTileRows} * kTileRows],
          warp.block->shared.read(warp.accessor(lanes), at, kRowBytes),
          kRowBytes);
    }
    for (size_t i = 0; i < targets.size(); ++i)
      warp.setRow(targets[i],
                  std::bit_cast<Lanes<uint32_t>>(
                      transposes ? transposed(tiles[i]) : tiles[i]),
                  lanes);
  };
}

Action storeMatrix(Decoder &d) {
  d.requireTarget(90);
  size_t count = decodeTiles(d);
  return [transposes = d.accept("trans"), space = decodeSpace(d),
          address = d.address(0),
          sources = d.sources(1, kB32, count)](Warp &warp, LaneMask lanes) {
    requireWholeWarp(lanes);
    for (size_t i = 0; i < sources.size(); ++i) {
      HalfTile tile;
      std::memcpy(tile.data(), warp.row(sources[i]), sizeof tile);
      if (transposes)
        tile = transposed(tile);
      for (size_t row = 0; row < kTileRows; ++row) {
        Location at(space, address.at(warp, i * kTileRows + row));
        warp.block->shared.write(warp.accessor(lanes), at.sharedAddress(),
                                 &tile[row * kTileRows], kRowBytes);
      }
    }
  };
}

Action moveMatrix(Decoder &d) {
  d.convergeAligned();
  for (std::string_view modifier : {"m8n8", "trans", "b16"})
    d.require(modifier);
  return [target = d.target(0, kB32),
          source = d.source(1, kB32)](Warp &warp, LaneMask lanes) {
    requireWholeWarp(lanes);
    HalfTile tile;
    std::memcpy(tile.data(), warp.row(source), sizeof tile);
    warp.setRow(target, std::bit_cast<Lanes<uint32_t>>(transposed(tile)),
                lanes);
  };
}

/// The tensor core ignores the low 13 bits.
struct TensorFloat {
  uint32_t bits;
  float value() const { return std::bit_cast<float>(bits & ~0x1fffU); }
};

template <typename Element>
using FloatTile = std::array<float, 4 * kLanes / sizeof(Element)>;

template <typename Element>
FloatTile<Element> widen(Warp &warp, Reg reg) {
  FloatTile<Element> tile;
  std::array<decltype(Element::bits), tile.size()> raw;
  std::memcpy(raw.data(), warp.row(reg), sizeof raw);
  for (size_t i = 0; i < tile.size(); ++i)
    tile[i] = Element{raw[i]}.value();
  return tile;
}

/// `sum += a * b`, where `sum` is 8 x 8 and `b` has 8 columns.
template <typename Tile>
void multiplyTiles(FloatTile<Half> &sum, const Tile &a, const Tile &b) {
  constexpr size_t kDepth = std::tuple_size_v<Tile> / kTileRows;
  using Row [[gnu::vector_size(kTileRows * sizeof(float))]] = float;
  Row sums[kTileRows];
  std::memcpy(sums, sum.data(), sizeof sums);
  for (size_t k = 0; k < kDepth; ++k) {
    Row right;
    std::memcpy(&right, &b[k * kTileRows], sizeof right);
    // The products are exact, so it does not matter whether this is fused.
#pragma GCC unroll 8
    for (size_t row = 0; row < kTileRows; ++row)
      sums[row] += a[row * kDepth + k] * right;
  }
  std::memcpy(sum.data(), sums, sizeof sums);
}

struct Fragments {
  std::vector<Reg> d, a, b, c;
};

FloatTile<Half> readAccumulator(Warp &warp, std::span<const Reg> regs,
                                size_t tile) {
  if (regs.size() == 2)
    return widen<Half>(warp, regs[tile]);
  FloatTile<Half> sum;
  const uint32_t *even = warp.row(regs[2 * tile]),
                 *odd = warp.row(regs[2 * tile + 1]);
  for (size_t lane = 0; lane < kLanes; ++lane) {
    sum[2 * lane] = fromWord<float>(even[lane]);
    sum[2 * lane + 1] = fromWord<float>(odd[lane]);
  }
  return sum;
}

void writeAccumulator(Warp &warp, std::span<const Reg> regs, size_t tile,
                      const FloatTile<Half> &sum) {
  if (regs.size() == 2) {
    HalfTile halves;
    std::ranges::transform(sum, halves.begin(),
                           [](float x) { return Half::from(x).bits; });
    warp.setRow(regs[tile], std::bit_cast<Lanes<uint32_t>>(halves), kAllLanes);
    return;
  }
  Lanes<uint32_t> even, odd;
  for (size_t lane = 0; lane < kLanes; ++lane) {
    even[lane] = toWord(sum[2 * lane]);
    odd[lane] = toWord(sum[2 * lane + 1]);
  }
  warp.setRow(regs[2 * tile], even, kAllLanes);
  warp.setRow(regs[2 * tile + 1], odd, kAllLanes);
}

template <typename Element>
Action multiplyFragments(Fragments fragments) {
  return [f = std::move(fragments)](Warp &warp, LaneMask lanes) {
    requireWholeWarp(lanes);
    std::array sums = {readAccumulator(warp, f.c, 0),
                       readAccumulator(warp, f.c, 1)};
    for (size_t step = 0; step < f.b.size(); ++step) {
      FloatTile<Element> b = transposed(widen<Element>(warp, f.b[step]));
      for (size_t tile = 0; tile < 2; ++tile)
        multiplyTiles(sums[tile], widen<Element>(warp, f.a[2 * step + tile]),
                      b);
    }
    for (size_t tile = 0; tile < 2; ++tile)
      writeAccumulator(warp, f.d, tile, sums[tile]);
  };
}

Action multiplyAccumulate(Decoder &d) {
  d.convergeAligned();
  d.require("row");
  d.require("col");
  Type result = d.type();
  bool isTf32 = d.accept("tf32") && d.accept("tf32");
  Type element = isTf32 ? kF32 : d.type();
  if ((!isTf32 &&
       (d.type() != element || (element != kF16 && element != kBF16))) ||
      d.type() != result ||
      (result != kF32 && (result != kF16 || element != kF16)))
    d.unknown();
  size_t steps = d.accept(isTf32 ? "m16n8k8" : "m16n8k16")
                     ? 2
                     : (d.require(isTf32 ? "m16n8k4" : "m16n8k8"), 1);
  Fragments fragments{d.targets(0, kB32, result.bytes()),
                      d.sources(1, kB32, 2 * steps), d.sources(2, kB32, steps),
                      d.sources(3, kB32, result.bytes())};
  auto build = isTf32            ? multiplyFragments<TensorFloat>
               : element == kF16 ? multiplyFragments<Half>
                                 : multiplyFragments<BFloat>;
  return build(std::move(fragments));
}

} // namespace

void addMatrixRules(Rules &rules) {
  rules.insert({{"ldmatrix", loadMatrix},
                {"stmatrix", storeMatrix},
                {"movmatrix", moveMatrix},
                {"mma", multiplyAccumulate}});
}

} // namespace meshattn::emulator
