// PTX's scalar types, and the 16-bit float formats as C++ types.

#ifndef MESHATTN_RUNTIME_EMULATOR_PTX_NUMBERS_H
#define MESHATTN_RUNTIME_EMULATOR_PTX_NUMBERS_H

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>

namespace meshattn::emulator {

struct Type {
  enum Kind : uint8_t { Bits, Unsigned, Signed, Float, BFloat, Predicate };
  Kind kind;
  uint8_t bits;        // Of the whole value.
  bool packed = false; // Two 16-bit floats, the first in the low half.

  bool isFloat() const { return kind == Float || kind == BFloat; }
  unsigned bytes() const { return bits / 8; }
  bool operator==(const Type &) const = default;
};

inline constexpr Type kPred{Type::Predicate, 1}, kB32{Type::Bits, 32},
    kB64{Type::Bits, 64}, kS32{Type::Signed, 32}, kF16{Type::Float, 16},
    kBF16{Type::BFloat, 16}, kF32{Type::Float, 32}, kF64{Type::Float, 64};

/// `name` has no leading dot.
std::optional<Type> parseType(std::string_view name);

/// The low `type.bits` of `value`, extended by sign if `type` is signed.
inline uint64_t extend(uint64_t value, Type type) {
  unsigned spare = 64 - type.bits;
  return type.kind == Type::Signed
             ? static_cast<int64_t>(value << spare) >> spare
             : value << spare >> spare;
}

// Conversion from float rounds to nearest even, and gives PTX's canonical NaN.

struct Half {
  uint16_t bits;
  static Half from(float value) {
    auto rounded = std::bit_cast<uint16_t>(static_cast<_Float16>(value));
    return {std::isnan(value) ? uint16_t{0x7fff} : rounded};
  }
  float value() const { return std::bit_cast<_Float16>(bits); }
  static constexpr float kLeastNormal = 0x1p-14F;
};

struct BFloat {
  uint16_t bits;
  static BFloat from(float value) {
    auto word = std::bit_cast<uint32_t>(value);
    word += 0x7fff + (word >> 16 & 1);
    return {static_cast<uint16_t>(std::isnan(value) ? 0x7fff : word >> 16)};
  }
  float value() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
  static constexpr float kLeastNormal = std::numeric_limits<float>::min();
};

/// Rounds to odd, so that rounding the result to 16 bits is as if done once.
inline float narrowToOdd(double value) {
  auto nearest = static_cast<float>(value);
  if (nearest == value || std::isnan(value))
    return nearest;
  uint32_t overshoot = std::abs(nearest) > std::abs(value);
  return std::bit_cast<float>((std::bit_cast<uint32_t>(nearest) - overshoot) |
                              1);
}

/// Zero for magnitudes below `least`, keeping the sign.
template <typename T>
T flushBelow(T value, T least) {
  return std::abs(value) < least ? std::copysign(T{0}, value) : value;
}

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_PTX_NUMBERS_H
