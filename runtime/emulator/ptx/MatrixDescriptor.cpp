#include "emulator/ptx/MatrixDescriptor.h"

namespace meshattn::emulator {

SharedMatrix::SharedMatrix(uint64_t descriptor, unsigned first, unsigned extent,
                           bool isKMajor)
    : isKMajor(isKMajor) {
  auto field = [&](unsigned bit) -> uint32_t {
    return (descriptor >> bit & 0x3fff) << 4;
  };
  uint32_t start = field(0), leading = field(16), stride = field(32);
  swizzleBytes = std::array{16, 128, 64, 32}[descriptor >> 62];
  if (descriptor >> 49 & 7)
    fail(CUDA_ERROR_NOT_SUPPORTED, "the matrix descriptor ", hex(descriptor),
         " has a base offset, which the emulator does not model");

  unsigned perRow = swizzleBytes / kGranule;
  for (unsigned block = first / 8; block < (first + extent) / 8; ++block)
    for (unsigned half = 0; half < 2; ++half) {
      uint32_t core = start;
      if (perRow == 1)
        core += block * stride + half * leading;
      else if (isKMajor)
        core += block * stride + half * kGranule;
      else
        core += block / perRow * leading + block % perRow * kGranule +
                half * stride;
      if (perRow > 1 && core % (8 * swizzleBytes) >= swizzleBytes)
        fail(CUDA_ERROR_MISALIGNED_ADDRESS, "the matrix descriptor ",
             hex(descriptor), " puts 8 rows at offset ", core,
             ", which is not in the first row of a ", 8 * swizzleBytes,
             "-byte swizzle pattern");
      cores.push_back(core);
      for (unsigned row = 0; row < 8; ++row)
        footprint.add(rowAddress(block - first / 8, half, row));
    }
}

} // namespace meshattn::emulator
