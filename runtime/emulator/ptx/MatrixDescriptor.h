// Where a wgmma finds an operand in shared memory.
//
// An operand is made of cores: 8 rows of 16 bytes, each row a swizzle's width
// after the last. A core's rows run along K if the operand is K-major, else
// along M or N. With `block` counting cores along M or N, `half` along K, and
// W cores to the swizzle's width, a core starts after the descriptor's start by
//
//     no swizzle          block * stride + half * leading
//     K-major             block * stride + half * 16
//     M- or N-major       block / W * leading + block % W * 16 + half * stride

#ifndef MESHATTN_RUNTIME_EMULATOR_PTX_MATRIXDESCRIPTOR_H
#define MESHATTN_RUNTIME_EMULATOR_PTX_MATRIXDESCRIPTOR_H

#include "emulator/ptx/SharedMemory.h"

#include <map>

namespace meshattn::emulator {

struct SharedMatrix {
  /// The `extent` rows of A, or columns of B, from `first` on.
  SharedMatrix(uint64_t descriptor, unsigned first, unsigned extent,
               bool isKMajor);

  uint32_t rowAddress(unsigned block, unsigned half, unsigned row) const {
    return swizzle(cores[2 * block + half] + row * swizzleBytes, swizzleBytes);
  }

  bool isKMajor;
  unsigned swizzleBytes;
  std::vector<uint32_t> cores;
  Footprint footprint;
};

/// A kernel uses few descriptors many times, so each is worked out once.
class SharedMatrices {
public:
  const SharedMatrix &get(uint64_t descriptor, unsigned first, unsigned extent,
                          bool isKMajor) {
    return known
        .try_emplace({descriptor, first << 16 | extent << 1 | isKMajor},
                     descriptor, first, extent, isKMajor)
        .first->second;
  }

private:
  std::map<std::pair<uint64_t, unsigned>, SharedMatrix> known;
};

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_PTX_MATRIXDESCRIPTOR_H
