#include "emulator/TensorMap.h"

#include <cstring>

namespace meshattn::emulator {
namespace {

template <typename... Parts>
void require(bool holds, const Parts &...reason) {
  if (!holds)
    fail(CUDA_ERROR_INVALID_VALUE, concat("illegal tensor map: ", reason...));
}

void requireSupported(bool holds, const char *feature) {
  if (!holds)
    fail(CUDA_ERROR_NOT_SUPPORTED, "the emulator has no tensor maps with ",
         feature);
}

Type elementType(unsigned type) {
  // In the order of CUtensorMapDataType. The two tf32 types follow.
  constexpr std::string_view kNames[] = {"u8",  "u16",  "u32", "s32",
                                         "u64", "s64",  "f16", "f32",
                                         "f64", "bf16", "f32"};
  require(type < std::size(kNames) + 2, "sm_90 has no data type ", type);
  requireSupported(type < std::size(kNames), "tf32 elements");
  return *parseType(kNames[type]);
}

} // namespace

void encodeTensorMap(cuda::CUtensorMap *target, const TiledTensor &tensor) {
  require(reinterpret_cast<uintptr_t>(target) % TensorMap::kAlignment == 0,
          "the map itself is not aligned to 64 bytes");
  require(tensor.rank >= 1 && tensor.rank <= TensorMap::kMaxRank, "the rank ",
          tensor.rank, " is not from 1 to 5");
  require(tensor.address % 16 == 0, "the address ", hex(tensor.address),
          " is not a multiple of 16");
  require(unsigned{tensor.interleave} <= 2 && unsigned{tensor.swizzle} <= 3 &&
              unsigned{tensor.promotion} <= 3 && unsigned{tensor.fill} <= 1,
          "sm_90 has no such interleaving, swizzle, promotion or fill");
  requireSupported(!tensor.interleave, "interleaving");

  TensorMap map{.signature = TensorMap::kSignature,
                .address = tensor.address,
                .element = elementType(tensor.type),
                .rank = static_cast<uint8_t>(tensor.rank),
                .swizzleBytes = static_cast<uint8_t>(16 << tensor.swizzle),
                .fillsWithNaN = tensor.fill != 0};
  require(!map.fillsWithNaN || map.element.isFloat(),
          "integers cannot be filled with NaN");
  for (unsigned axis = 0; axis < tensor.rank; ++axis) {
    uint64_t size = tensor.sizes[axis],
             stride = axis ? tensor.strides[axis - 1] : map.element.bytes();
    uint32_t box = tensor.box[axis], step = tensor.steps[axis];
    require(size >= 1 && size <= uint64_t{1} << 32, "dimension ", axis,
            " has size ", size, ", which is not from 1 to 2^32");
    require(!axis || (stride % 16 == 0 && stride < uint64_t{1} << 40),
            "dimension ", axis, " has a stride of ", stride,
            " bytes, which is not a multiple of 16 below 2^40");
    require(box >= 1 && box <= 256, "dimension ", axis, " has a box of ", box,
            ", which is not from 1 to 256");
    require(step >= 1 && step <= 8, "dimension ", axis,
            " has an element stride of ", step, ", which is not from 1 to 8");
    requireSupported(step == 1, "element strides");
    map.sizes[axis] = size;
    map.strides[axis] = stride;
    map.box[axis] = box;
  }
  unsigned rowBytes = map.box[0] * map.element.bytes();
  require(rowBytes % 16 == 0, "the box's rows have ", rowBytes,
          " bytes, which is not a multiple of 16");
  if (tensor.swizzle) {
    require(rowBytes <= map.swizzleBytes, "the box's rows have ", rowBytes,
            " bytes, more than the swizzle's ", +map.swizzleBytes);
    // The manual does not say how these lie in shared memory.
    requireSupported(rowBytes == map.swizzleBytes,
                     "rows shorter than their swizzle");
  }
  *target = {};
  std::memcpy(target, &map, sizeof map);
}

} // namespace meshattn::emulator
