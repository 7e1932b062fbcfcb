//===- Loops.h - What a launch of a map or a reduction needs to know ------===//

#ifndef MESHATTN_LIB_KERNELS_LOOPS_LOOPS_H
#define MESHATTN_LIB_KERNELS_LOOPS_LOOPS_H

#include <cstdint>
#include <string>

namespace meshattn::kernels {

/// How many consecutive turns an item of a `wide` kernel has.
constexpr int64_t kWideTurns = 4;

/// Where an argument of the function comes from, as the vector loop turns. Each
/// is its letter in a declaration's `access`.
enum class Access : char {
  Contiguous = 'c',
  Broadcast = 'b',
  Strided = 's',
  /// The element that the result replaces.
  Target = 't',
  /// An index that counts the vector loop, and one that counts others.
  Counter = 'i',
  OuterCounter = 'o',
  Parameter = 'p',
};

/// What a stage of `kernel.rows` does with its function's values. Each is its
/// letter in `stages`, where a capital says that the result is stored.
enum class Stage : char {
  Sum = 's',
  Product = 'p',
  Max = 'm',
  /// One value for the whole row.
  Row = 'r',
  /// One for each element, which later stages do not take.
  Element = 'e',
};
constexpr size_t kMostStages = 16;

// The names of parameters, which docs/kernel-abi.md explains.
inline std::string sizeName(unsigned loop) {
  return "size" + std::to_string(loop);
}
inline std::string strideName(const std::string &stream, unsigned loop) {
  return stream + "_stride" + std::to_string(loop);
}

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_LOOPS_LOOPS_H
