//===- Elements.h - Numbers as files and devices store them ---------------===//
//
// Conversion rounds once, to nearest with ties to even, and refuses a value
// that an integer type cannot hold. Failures are std::runtime_error.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_TOOLS_MESHATTN_RUN_ELEMENTS_H
#define MESHATTN_TOOLS_MESHATTN_RUN_ELEMENTS_H

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace meshattn::run {

using Bytes = std::span<const uint8_t>;

struct Encoding {
  enum Kind : uint8_t { Bool, Signed, Unsigned, Float, BFloat, E4M3 };

  /// As NumPy names it.
  std::string name() const;
  bool isFloat() const { return kind >= Float; }
  bool operator==(const Encoding &) const = default;

  Kind kind;
  size_t bytes;
  bool bigEndian = false;
};

inline constexpr Encoding kFloat32{Encoding::Float, 4},
    kBFloat16{Encoding::BFloat, 2}, kE4M3{Encoding::E4M3, 1};

/// `to` is little-endian, and not unsigned. Errors number
/// the elements from `first`.
std::vector<uint8_t> convert(Bytes elements, Encoding from, Encoding to,
                             size_t first = 0);

} // namespace meshattn::run

#endif // MESHATTN_TOOLS_MESHATTN_RUN_ELEMENTS_H
