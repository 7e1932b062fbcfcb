// Running a grid. Clusters are independent and spread over the host's cores;
// the warps of a cluster take turns on one thread.

#ifndef MESHATTN_RUNTIME_EMULATOR_PTX_LAUNCH_H
#define MESHATTN_RUNTIME_EMULATOR_PTX_LAUNCH_H

#include "emulator/GlobalMemory.h"
#include "emulator/ptx/Program.h"

namespace meshattn::emulator {

struct Launch {
  const Kernel &kernel;
  Dim3 gridSize, blockSize;
  uint32_t dynamicSharedBytes;
  std::vector<std::byte> parameters;
  const GlobalMemory &memory;
  int device;
  /// Zero runs warps in order, each as far as it can go.
  uint64_t seed;
};

/// Returns how many times a warp ran each instruction of the kernel.
std::vector<uint64_t> runGrid(const Launch &launch);

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_PTX_LAUNCH_H
