// A block's shared memory, with a race detector.
//
// Each warp keeps a vector clock, which barriers join. Each 16-byte granule
// remembers every warp's latest read and write, by time and bytes. Two accesses
// race if they overlap, one writes, and neither warp's clock has seen the
// other's access, so a race is found whatever order the warps happened to run
// in. The destination of an asynchronous copy is out of reach until it lands.
//
// Hopper's bulk copies and wgmmas go through the async proxy. Their accesses
// are kept by 1 KiB page, each with the completion that ends it, and they race
// with any access by a warp whose clock has not seen that completion. They see
// a warp's write only after a proxy fence, except that of a `cp.async` which an
// mbarrier has waited for: FlashAttention-4 puts no fence there.

#ifndef MESHATTN_RUNTIME_EMULATOR_PTX_SHAREDMEMORY_H
#define MESHATTN_RUNTIME_EMULATOR_PTX_SHAREDMEMORY_H

#include "emulator/Failure.h"
#include "emulator/ptx/Clock.h"
#include "emulator/ptx/Program.h"

namespace meshattn::emulator {

inline constexpr unsigned kGranule = 16, kPage = 64 * kGranule;
/// All that a matrix descriptor can address.
inline constexpr unsigned kMaxSharedBytes = 1 << 18;

/// Where a swizzle of `width` bytes puts `address`: its granule within `width`
/// is XORed with the number of its 128-byte line. A width of 16 is no swizzle.
inline uint32_t swizzle(uint32_t address, unsigned width) {
  return address ^ (address >> 3 & (width - kGranule));
}

/// A set of granules.
struct Footprint {
  struct Part {
    uint32_t page;
    uint64_t granules;
  };
  std::vector<Part> parts;
  uint64_t end = 0;

  /// `size` bytes from `start`, swizzled.
  static Footprint of(uint64_t start, uint64_t size, unsigned swizzleBytes);
  void add(uint32_t address);
};

/// A load writes shared memory, and the others read it.
enum class AsyncKind : uint8_t { BulkLoad, BulkStore, Product };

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
  std::byte *landCopy(const Accessor &by, uint64_t address, unsigned size,
                      bool needsFence);

  /// Starts an access through the async proxy. Returns all of shared memory.
  std::byte *accessAsync(const Accessor &by, AsyncKind kind,
                         const Footprint &footprint, Completion completion);

  /// In between these two, only `useMbarrier` may touch the 8 bytes.
  void createMbarrier(const Accessor &by, uint64_t address);
  void destroyMbarrier(const Accessor &by, uint64_t address);
  void useMbarrier(const Accessor &by, uint64_t address);

private:
  enum Kind : uint8_t { Read, Write, Atomic, KindCount };
  struct Access {
    uint32_t time = 0;
    uint16_t bytes = 0;
    /// Those of the warp's latest writes, at any time, that need a proxy fence.
    uint16_t bytesToFence = 0;
    LaneMask lanes = 0;
    unsigned line = 0;
  };
  struct Granule {
    std::array<uint32_t, KindCount> warps{}; // Those with an access of a kind.
    uint16_t bytesInFlight = 0, mbarrierBytes = 0;
    unsigned copyLine = 0;
  };
  struct AsyncAccess {
    uint64_t granules;
    Completion completion;
    unsigned line;
    AsyncKind kind;
  };
  struct Page {
    std::vector<AsyncAccess> reads, writes;
    /// The granules that have records of warps' accesses.
    uint64_t touched = 0, written = 0;
  };

  static uint64_t granuleBit(uint64_t address) {
    return uint64_t{1} << address % kPage / kGranule;
  }
  static uint32_t byteMask(uint64_t address, unsigned size) {
    return ((1U << size) - 1) << address % kGranule;
  }
  Access &latest(Kind kind, unsigned warp, uint64_t address) {
    return accesses[(kind * warpCount + warp) * granules.size() +
                    address / kGranule];
  }
  /// Checks bounds, alignment and asynchronous work; returns the byte mask.
  uint32_t admit(const Accessor &by, uint64_t address, unsigned size,
                 bool writes) const;
  void checkAvailable(uint64_t address, uint32_t mask) const;
  static void checkAgainstAsync(const std::vector<AsyncAccess> &earlier,
                                const Accessor &by, uint32_t page,
                                uint64_t granules);
  void checkVisibleToProxy(const Accessor &by, uint64_t address, bool writes);
  void checkAgainst(Kind earlier, const Accessor &by, uint64_t address,
                    uint32_t mask);
  void record(Kind kind, const Accessor &by, uint64_t address, uint32_t mask);

  std::vector<std::byte> bytes;
  std::vector<Granule> granules;
  std::vector<Access> accesses;
  std::vector<Page> pages;
  size_t warpCount = 0;
};

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_PTX_SHAREDMEMORY_H
