#include "meshattn/Kernels/TensorMap.h"

namespace meshattn::kernels {

bool TensorMap::isAddressable() const {
  constexpr int64_t kStrideUnit = 16, kStrideLimit = int64_t{1} << 40;
  int64_t bytes = element.getIntOrFloatBitWidth() / 8;
  // A copy's coordinates are 32-bit and signed.
  auto hasItems = [](const Dimension &dimension) {
    return dimension.size >= 1 && llvm::isInt<32>(dimension.size);
  };
  auto isAligned = [&](const Dimension &dimension) {
    return dimension.stride >= 1 && dimension.stride < kStrideLimit / bytes &&
           dimension.stride * bytes % kStrideUnit == 0;
  };
  return llvm::all_of(dimensions, hasItems) &&
         llvm::all_of(llvm::drop_begin(dimensions), isAligned);
}

} // namespace meshattn::kernels
