// What the emulator keeps in a CUtensorMap's opaque bytes.

#ifndef MESHATTN_RUNTIME_EMULATOR_TENSORMAP_H
#define MESHATTN_RUNTIME_EMULATOR_TENSORMAP_H

#include "emulator/Failure.h"
#include "emulator/ptx/Numbers.h"

#include <array>

namespace meshattn::emulator {

/// Dimensions run from the innermost outwards.
struct TensorMap {
  static constexpr unsigned kMaxRank = 5, kAlignment = 64;
  static constexpr uint64_t kSignature = 0x70616d726f736e74;

  uint64_t signature, address;
  std::array<uint64_t, kMaxRank> sizes, strides; // Strides are in bytes.
  std::array<uint16_t, kMaxRank> box;
  Type element;
  uint8_t rank;
  uint8_t swizzleBytes; // 16 for none.
  bool fillsWithNaN;
};
static_assert(sizeof(TensorMap) <= sizeof(cuda::CUtensorMap));

/// The arguments of `cuTensorMapEncodeTiled`. No pointer is null, but for the
/// strides of a tensor with one dimension.
struct TiledTensor {
  cuda::CUtensorMapDataType type;
  uint32_t rank;
  uint64_t address;
  const uint64_t *sizes, *strides;
  const uint32_t *box, *steps;
  cuda::CUtensorMapInterleave interleave;
  cuda::CUtensorMapSwizzle swizzle;
  cuda::CUtensorMapL2promotion promotion;
  cuda::CUtensorMapFloatOOBfill fill;
};

/// Makes the checks that the driver documents.
void encodeTensorMap(cuda::CUtensorMap *target, const TiledTensor &tensor);

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_TENSORMAP_H
