#include "core/TensorMap.h"

#include "core/Artifact.h"
#include "core/Error.h"

namespace meshattn::runtime {

static int64_t elementBytesOf(const format::TensorMap &map) {
  return static_cast<int64_t>(
      elementBytes(static_cast<MeshAttnType>(map.type())));
}

void checkTensorMap(const format::TensorMap &map) {
  constexpr int64_t kMaxBox = 256, kStrideLimit = int64_t{1} << 40;
  Items dimensions(map.dimensions());
  verify(dimensions.size() >= 1 && dimensions.size() <= kMaxMapDimensions,
         "a tensor map has ", dimensions.size(), " dimensions");
  int64_t element = elementBytesOf(map);
  for (size_t i = 0; i < dimensions.size(); ++i) {
    const format::MapDimension &dimension = *dimensions[i];
    int64_t stride = dimension.stride();
    verify(dimension.size() >= 1, "a tensor map has a size of ",
           dimension.size());
    verify(dimension.box() >= 1 && dimension.box() <= kMaxBox,
           "a tensor map has a box of ", dimension.box());
    verify(i == 0 ? stride == element
                  : stride > 0 && stride < kStrideLimit &&
                        stride % kMapAlignment == 0,
           "a tensor map has a stride of ", stride, " bytes in dimension ", i);
  }
  int64_t swizzle = map.swizzle_bytes(), row = dimensions[0]->box() * element;
  verify(swizzle == 0 || swizzle == 32 || swizzle == 64 || swizzle == 128,
         "a tensor map swizzles over ", swizzle, " bytes");
  verify(row % kMapAlignment == 0 && (swizzle == 0 || row <= swizzle),
         "a tensor map's box has rows of ", row, " bytes, with a swizzle of ",
         swizzle);
}

bool liesWithin(const format::TensorMap &map, uint64_t bytes) {
  // Sizes are under 2^31 and strides under 2^40.
  __int128 end = elementBytesOf(map);
  for (const format::MapDimension *dimension : Items(map.dimensions()))
    end += __int128{dimension->size() - 1} * dimension->stride();
  return end <= bytes;
}

} // namespace meshattn::runtime
