#include "Elements.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <sstream>
#include <stdexcept>

namespace meshattn::run {
namespace {

static_assert(std::endian::native == std::endian::little);
// Every element of every type passes through a long double unchanged.
static_assert(std::numeric_limits<long double>::digits >= 64);

float widenHalf(uint64_t bits) {
  uint32_t magnitude = bits & 0x7FFF;
  // Moved into a float's fields, a finite half is too small by 2^112.
  float value = magnitude >= 0x7C00
                    ? std::bit_cast<float>(magnitude << 13 | 0x7F800000)
                    : std::bit_cast<float>(magnitude << 13) * 0x1p112F;
  return bits & 0x8000 ? -value : value;
}

// In e4m3, all ones is NaN, and nothing is infinite.
constexpr int kE4M3NaN = 0x7F, kE4M3LeastExponent = -6;

float widenE4M3(uint64_t bits) {
  auto magnitude = static_cast<int>(bits & 0x7F);
  int above = std::max(magnitude / 8 - 1, 0);
  float value = magnitude == kE4M3NaN
                    ? std::numeric_limits<float>::quiet_NaN()
                    : std::ldexp(static_cast<float>(magnitude - 8 * above),
                                 kE4M3LeastExponent + above - 3);
  return bits & 0x80 ? -value : value;
}

uint32_t encodeE4M3(long double value) {
  uint32_t sign = std::signbit(value) ? 0x80 : 0;
  if (!std::isfinite(value))
    return sign | kE4M3NaN;
  int exponent = std::max(std::ilogb(value), kE4M3LeastExponent);
  auto eighths = static_cast<int>(
      std::nearbyint(std::ldexp(std::abs(value), 3 - exponent)));
  return sign |
         std::min(8 * (exponent - kE4M3LeastExponent) + eighths, kE4M3NaN);
}

long double decode(uint64_t bits, Encoding encoding) {
  size_t spare = 64 - 8 * encoding.bytes;
  if (encoding.bigEndian)
    bits = __builtin_bswap64(bits) >> spare;
  switch (encoding.kind) {
  case Encoding::Bool:
    return bits != 0;
  case Encoding::Signed:
    return static_cast<int64_t>(bits << spare) >> spare;
  case Encoding::Unsigned:
    return bits;
  case Encoding::BFloat:
    return std::bit_cast<float>(static_cast<uint32_t>(bits << 16));
  case Encoding::E4M3:
    return widenE4M3(bits);
  case Encoding::Float:
    break;
  }
  if (encoding.bytes == 8)
    return std::bit_cast<double>(bits);
  return encoding.bytes == 4 ? std::bit_cast<float>(static_cast<uint32_t>(bits))
                             : widenHalf(bits);
}

uint32_t shiftRightToEven(uint32_t bits, int shift) {
  return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

uint64_t encodeFloat(long double value, Encoding encoding) {
  if (encoding.bytes == 8)
    return std::bit_cast<uint64_t>(static_cast<double>(value));
  if (encoding.kind == Encoding::E4M3)
    return encodeE4M3(value);
  auto nearest = static_cast<float>(value);
  auto bits = std::bit_cast<uint32_t>(nearest);
  if (encoding.bytes == 4)
    return bits;
  uint32_t sign = bits >> 16 & 0x8000;
  if (std::isnan(nearest))
    return sign | 0x7FC0;
  // Rounding to odd first keeps a second rounding from going the wrong way.
  bits &= 0x7FFFFFFF;
  if (nearest != value)
    bits = (bits - (std::abs(nearest) > std::abs(value) ? 1 : 0)) | 1;
  if (encoding.kind == Encoding::BFloat)
    return sign | shiftRightToEven(bits, 16);

  // A float's exponent field where a half's normal numbers start.
  constexpr int kLeastNormal = 113;
  int exponent = static_cast<int>(bits >> 23);
  if (exponent >= kLeastNormal)
    return sign |
           std::min(shiftRightToEven(bits - ((kLeastNormal - 1) << 23), 13),
                    0x7C00U);
  return sign | shiftRightToEven((bits & 0x7FFFFF) | 0x800000,
                                 std::min(13 + kLeastNormal - exponent, 31));
}

uint64_t encodeInteger(long double value, Encoding encoding, size_t index) {
  bool isBool = encoding.kind == Encoding::Bool;
  long double end = isBool ? 2 : uint64_t{1} << (8 * encoding.bytes - 1);
  if (value >= (isBool ? 0 : -end) && value < end &&
      value == static_cast<int64_t>(value))
    return static_cast<int64_t>(value);
  std::ostringstream message;
  message.precision(20);
  message << "element " << index << " is " << value << ", which "
          << encoding.name() << " cannot hold";
  throw std::runtime_error(message.str());
}

} // namespace

std::string Encoding::name() const {
  if (kind == E4M3)
    return "float8_e4m3fn";
  constexpr const char *kNames[] = {"bool", "int", "uint", "float", "bfloat"};
  return kNames[kind] + (kind == Bool ? "" : std::to_string(8 * bytes));
}

std::vector<uint8_t> convert(Bytes elements, Encoding from, Encoding to,
                             size_t first) {
  // A mask taken for a bias, or a bias for a mask, would be silently wrong.
  if ((from.kind == Encoding::Bool && to.isFloat()) ||
      (from.isFloat() && to.kind == Encoding::Bool))
    throw std::runtime_error("it holds " + from.name() +
                             ", which is not converted to " + to.name());
  size_t count = elements.size() / from.bytes;
  std::vector<uint8_t> converted(count * to.bytes);
  for (size_t i = 0; i < count; ++i) {
    uint64_t bits = 0;
    for (size_t byte = 0; byte < from.bytes; ++byte)
      bits |= uint64_t{elements[i * from.bytes + byte]} << 8 * byte;
    long double value = decode(bits, from);
    bits = to.isFloat() ? encodeFloat(value, to)
                        : encodeInteger(value, to, first + i);
    for (size_t byte = 0; byte < to.bytes; ++byte)
      converted[i * to.bytes + byte] = bits >> 8 * byte;
  }
  return converted;
}

} // namespace meshattn::run
