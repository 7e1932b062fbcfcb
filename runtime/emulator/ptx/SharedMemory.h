// A block's shared memory, with a race detector.
//
// Each warp keeps a vector clock, which barriers join. Each 16-byte granule
// remembers every warp's latest read and write, by time and bytes. Two accesses
// race if they overlap, one writes, and neither warp's clock has seen the
// other's access, so a race is found whatever order the warps happened to run
// in. The destination of an asynchronous copy is out of reach until it lands.

#ifndef MESHATTN_RUNTIME_EMULATOR_PTX_SHAREDMEMORY_H
#define MESHATTN_RUNTIME_EMULATOR_PTX_SHAREDMEMORY_H

#include "emulator/Failure.h"
#include "emulator/ptx/Program.h"

#include <algorithm>

namespace meshattn::emulator {

inline constexpr unsigned kMaxWarps = 32;

/// For each warp, its latest time that is known to have passed.
struct Clock {
  std::array<uint32_t, kMaxWarps> times{};
  void join(const Clock &other) {
    for (unsigned warp = 0; warp < kMaxWarps; ++warp)
      times[warp] = std::max(times[warp], other.times[warp]);
  }
};

/// Who makes an access.
struct Accessor {
  const Clock &clock;
  unsigned warp;
  LaneMask lanes;
  unsigned line;
};

inline void checkAlignment(uint64_t address, unsigned size) {
  if (address & (size - 1))
    fail(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned access: ", size,
         " bytes at address ", hex(address));
}

/// Sizes are powers of two up to 16.
class SharedMemory {
public:
  void reset(uint32_t size, unsigned warpCount);

  const std::byte *read(const Accessor &by, uint64_t address, unsigned size);
  void write(const Accessor &by, uint64_t address, const void *value,
             unsigned size);
  /// Atomic accesses race with plain ones, but not with each other.
  std::byte *updateAtomically(const Accessor &by, uint64_t address,
                              unsigned size);

  void beginCopy(const Accessor &by, uint64_t address, unsigned size);
  /// Returns the bytes for the copy to fill.
  std::byte *landCopy(const Accessor &by, uint64_t address, unsigned size);

private:
  static constexpr unsigned kGranule = 16;
  enum Kind : uint8_t { Read, Write, Atomic, KindCount };
  struct Access {
    uint32_t time = 0, bytes = 0;
    LaneMask lanes = 0;
    unsigned line = 0;
  };
  struct Granule {
    std::array<uint32_t, KindCount> warps{}; // Those with an access of a kind.
    uint32_t bytesInFlight = 0;
    unsigned copyLine = 0;
  };

  static uint32_t byteMask(uint64_t address, unsigned size) {
    return ((1U << size) - 1) << address % kGranule;
  }
  Access &latest(Kind kind, unsigned warp, uint64_t address) {
    return accesses[(kind * warpCount + warp) * granules.size() +
                    address / kGranule];
  }
  /// Checks bounds, alignment and copies in flight; returns the byte mask.
  uint32_t admit(uint64_t address, unsigned size) const;
  void checkAgainst(Kind earlier, const Accessor &by, uint64_t address,
                    uint32_t mask);
  void record(Kind kind, const Accessor &by, uint64_t address, uint32_t mask);

  std::vector<std::byte> bytes;
  std::vector<Granule> granules;
  std::vector<Access> accesses;
  size_t warpCount = 0;
};

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_PTX_SHAREDMEMORY_H
