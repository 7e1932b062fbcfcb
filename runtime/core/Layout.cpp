#include "core/Layout.h"

#include "core/Error.h"
#include "cpu/Host.h"
#include "format/Container.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace meshattn::runtime {

bool Digits::admits(int stride, int size, int rankCount) const {
  if (stride < 1 || size < 1 || rankCount % (int64_t{stride} * size) != 0)
    return false;
  return size == 1 || std::ranges::all_of(digits, [&](Digit other) {
           return stride % (other.stride * other.size) == 0 ||
                  other.stride % (stride * size) == 0;
         });
}

void Digits::append(int stride, int size) {
  if (size == 1)
    return;
  if (!digits.empty() && digits.back().stride == stride * size)
    digits.back() = {stride, digits.back().size * size};
  else
    digits.push_back({stride, size});
}

int Digits::count() const {
  int count = 1;
  for (Digit digit : digits)
    count *= digit.size;
  return count;
}

int Digits::valueAt(int rank) const {
  int value = 0;
  for (Digit digit : digits)
    value = value * digit.size + rank / digit.stride % digit.size;
  return value;
}

int Digits::withValue(int rank, int value) const {
  int weight = count();
  for (Digit digit : digits) {
    weight /= digit.size;
    rank += (value / weight % digit.size - rank / digit.stride % digit.size) *
            digit.stride;
  }
  return rank;
}

bool Digits::spanSameGroupsAs(const Digits &other) const {
  auto sorted = [](std::vector<Digit> list) {
    std::ranges::sort(list, std::greater());
    Digits joined;
    for (Digit digit : list)
      joined.append(digit.stride, digit.size);
    return joined;
  };
  return sorted(digits) == sorted(other.digits);
}

std::string Digits::describe() const {
  std::string text;
  for (Digit digit : digits)
    text += (text.empty() ? "rank" : " x rank") +
            (digit.stride == 1 ? "" : "/" + std::to_string(digit.stride)) +
            "%" + std::to_string(digit.size);
  return text;
}

int64_t Dimension::roomFor(int64_t size, int64_t pieces, MeshAttnOrder order) {
  int64_t rounds = order == MeshAttnOrderZigzag ? 2 : 1;
  return rounds * ((size + rounds * pieces - 1) / (rounds * pieces));
}

Dimension::Dimension(int64_t size, Digits digits, MeshAttnOrder order)
    : size(size), digits(std::move(digits)),
      balanced(order == MeshAttnOrderBalanced) {
  int64_t pieces = this->digits.count();
  local = roomFor(size, pieces, order);
  // On one piece every fixed order is the natural one.
  if (pieces == 1)
    order = MeshAttnOrderContiguous;
  mirrored = order == MeshAttnOrderZigzag;
  chunk = order == MeshAttnOrderStriped
              ? 1
              : std::max<int64_t>(1, mirrored ? local / 2 : local);
}

int64_t Dimension::globalIndex(int rank, int64_t item) const {
  int64_t pieces = digits.count(), piece = digits.valueAt(rank),
          round = item / chunk;
  if (mirrored && round % 2)
    piece = pieces - 1 - piece;
  return (round * pieces + piece) * chunk + item % chunk;
}

uint64_t elementBytes(MeshAttnType type) {
  constexpr std::array<uint64_t, 9> kBytes = {4, 2, 2, 4, 1, 1, 8, 1, 8};
  return kBytes[type];
}

Permutation::Permutation(const Layout &layout, const Reader &read,
                         const int64_t *strides)
    : rowCount(layout.dimensions[0].size),
      tokenCount(layout.dimensions[1].size) {
  Layout whole{layout.type, 1};
  for (int64_t size : {rowCount, tokenCount})
    whole.dimensions.emplace_back(size, Digits(), MeshAttnOrderContiguous);
  checkHostMemory(static_cast<double>(whole.shardBytes()));
  tokens.resize(rowCount * tokenCount);
  whole.pack(0, read, strides, tokens.data(), nullptr);
  std::vector<bool> seen;
  for (int64_t row = 0; row < rowCount && tokenCount > 0; ++row) {
    seen.assign(tokenCount, false);
    for (int32_t token :
         std::span(tokens).subspan(row * tokenCount, tokenCount)) {
      bool exists = token >= 0 && token < tokenCount;
      require(exists && !seen[token], "row ", row, " of the layout holds ",
              token, exists ? " twice" : "", ", but must hold each of 0 to ",
              tokenCount - 1, " once");
      seen[token] = true;
    }
  }
  hash = static_cast<int64_t>(
      format::checksum({reinterpret_cast<const uint8_t *>(tokens.data()),
                        whole.shardBytes()}) >>
      1);
}

bool Layout::isBalanced() const {
  return std::ranges::any_of(dimensions, &Dimension::balanced);
}

bool Layout::suits(int64_t rowCount, int64_t tokenCount) const {
  auto found = std::ranges::find(dimensions, true, &Dimension::balanced);
  return found == dimensions.end() ||
         (found->size == tokenCount &&
          (rowCount == 1 ||
           (found != dimensions.begin() && dimensions[0].size == rowCount)));
}

uint64_t Layout::shardBytes() const {
  uint64_t bytes = elementBytes(type);
  for (const Dimension &dimension : dimensions)
    bytes *= dimension.local;
  return bytes;
}

bool Layout::hasPadding() const {
  return std::ranges::any_of(dimensions, [](const Dimension &dimension) {
    return dimension.local * dimension.digits.count() != dimension.size;
  });
}

std::string Layout::describe() const {
  constexpr std::array kNames = {"f32", "f16", "bf16",     "i32", "bool",
                                 "i8",  "i64", "f8E4M3FN", "f64"};
  // Each new size comes here, so no stream is made.
  std::string text = kNames[type];
  text += '[';
  for (const Dimension &dimension : dimensions) {
    if (&dimension != dimensions.data())
      text += ", ";
    text += std::to_string(dimension.size);
    const char *order = dimension.mirrored                  ? " zigzag"
                        : dimension.chunk < dimension.local ? " striped"
                                                            : "";
    if (dimension.digits.count() > 1)
      text += " over " + dimension.digits.describe() + order;
    if (dimension.balanced)
      text += " balanced";
  }
  return text += ']';
}

namespace {

/// Visits a rank's items as runs of bytes that are consecutive on both sides.
class RunWalker {
public:
  RunWalker(const Layout &layout, int rank, const int64_t *strides,
            const Permutation *permutation)
      : dimensions(layout.dimensions), permutation(permutation), rank(rank),
        levels(dimensions.size()),
        unit(static_cast<int64_t>(elementBytes(layout.type))) {
    int64_t dense = unit, shard = unit;
    for (size_t d = dimensions.size(); d-- > 0;) {
      const Dimension &dimension = dimensions[d];
      levels[d] = {shard, strides && dimension.size != 1 ? strides[d] : dense};
      dense *= dimension.size;
      shard *= dimension.local;
    }
    empty = dense == 0;
    // Whole, dense inner dimensions become part of the unit.
    while (!levels.empty() && levels.back().globalStride == unit) {
      const Dimension &inner = dimensions[levels.size() - 1];
      if (inner.digits.count() != 1 || inner.local != inner.size ||
          inner.balanced)
        break;
      unit *= inner.size;
      levels.pop_back();
    }
  }

  /// Calls `visit(shardOffset, globalOffset, bytes)`. `row` is the global index
  /// in the first dimension.
  template <typename Visit>
  void walk(const Visit &visit, size_t d = 0, int64_t shard = 0,
            int64_t global = 0, int64_t row = 0) const {
    if (empty)
      return;
    if (d == levels.size())
      return visit(shard, global, unit);
    const Dimension &dimension = dimensions[d];
    auto [shardStride, globalStride] = levels[d];
    for (int64_t item = 0; item < dimension.local;) {
      auto [first, count] = runAt(dimension, item, row);
      // Only padding is left in this chunk.
      if (count <= 0) {
        item += dimension.chunk - item % dimension.chunk;
        continue;
      }
      int64_t shardRun = shard + item * shardStride,
              globalRun = global + first * globalStride;
      if (d + 1 == levels.size() && globalStride == unit)
        visit(shardRun, globalRun, count * unit);
      else
        for (int64_t i = 0; i < count; ++i)
          walk(visit, d + 1, shardRun + i * shardStride,
               globalRun + i * globalStride, d == 0 ? first + i : row);
      item += count;
    }
  }

private:
  /// The global index of an item, and how many from it on are consecutive.
  std::pair<int64_t, int64_t> runAt(const Dimension &dimension, int64_t item,
                                    int64_t row) const {
    int64_t first = dimension.globalIndex(rank, item);
    int64_t most = std::min(dimension.chunk - item % dimension.chunk,
                            dimension.size - first);
    if (!dimension.balanced || most <= 0)
      return {first, most};
    const int32_t *tokens =
        permutation->tokens.data() + first +
        (permutation->rowCount == 1 ? 0 : row * dimension.size);
    int64_t count = 1;
    while (count < most && tokens[count] == tokens[0] + count)
      ++count;
    return {tokens[0], count};
  }

  struct Level {
    int64_t shardStride, globalStride;
  };
  const std::vector<Dimension> &dimensions;
  const Permutation *permutation;
  int rank;
  std::vector<Level> levels;
  int64_t unit;
  bool empty;
};

} // namespace

void Layout::pack(int rank, const Reader &read, const int64_t *strides,
                  void *shard, const Permutation *permutation) const {
  RunWalker(*this, rank, strides, permutation)
      .walk([&](int64_t to, int64_t from, int64_t bytes) {
        read(from, bytes, static_cast<char *>(shard) + to);
      });
}

void Layout::unpack(int rank, const void *shard, void *global,
                    const int64_t *strides,
                    const Permutation *permutation) const {
  RunWalker(*this, rank, strides, permutation)
      .walk([&](int64_t from, int64_t to, int64_t bytes) {
        std::memcpy(static_cast<char *>(global) + to,
                    static_cast<const char *>(shard) + from, bytes);
      });
}

} // namespace meshattn::runtime
