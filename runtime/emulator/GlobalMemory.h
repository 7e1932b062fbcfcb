// Device memory. A device address is not a host address: its upper bits number
// the allocation, and numbers are never reused. So one table look-up tells an
// access that is out of bounds, freed or on another device, and host code that
// follows a device pointer crashes as it would on hardware.

#ifndef MESHATTN_RUNTIME_EMULATOR_GLOBALMEMORY_H
#define MESHATTN_RUNTIME_EMULATOR_GLOBALMEMORY_H

#include "emulator/Failure.h"

#include <cstddef>
#include <memory>
#include <set>
#include <span>
#include <vector>

namespace meshattn::emulator {

/// Fills `bytes` with a pattern that is a NaN in every float type, a huge
/// integer and an invalid address.
void poison(std::span<std::byte> bytes);

class GlobalMemory {
public:
  /// For copies, which unlike kernels may reach any device.
  static constexpr int kAnyDevice = -1;

  uint64_t allocate(int device, uint64_t size);
  void free(uint64_t address);
  void freeAll(int device);
  uint64_t bytesInUse(int device) const;

  /// (device, owner) where the device's kernels may use the owner's memory.
  std::set<std::pair<int, int>> peerAccess;

  /// The host bytes behind `size` bytes at `address`, as seen from `device`.
  std::byte *resolve(uint64_t address, uint64_t size, int device) const {
    uint64_t number = (address >> kWindowBits) - 1;
    if (number < allocations.size()) {
      const Allocation &allocation = allocations[number];
      uint64_t offset = address - baseOf(number);
      if (allocation.bytes && offset <= allocation.size &&
          size <= allocation.size - offset &&
          reaches(device, allocation.device))
        return allocation.bytes.get() + offset;
    }
    reject(address, size, device);
  }

  /// No device address is below this, which leaves room for the generic
  /// addresses of the other state spaces.
  static constexpr unsigned kWindowBits = 38;

private:
  struct Allocation {
    std::unique_ptr<std::byte[]> bytes; // Null once freed.
    uint64_t size;
    int device;
  };

  /// Mid-window, so that a negative offset still names its allocation, and
  /// aligned to the 256 bytes that CUDA promises but no more.
  static uint64_t baseOf(uint64_t number) {
    return ((2 * number + 3) << (kWindowBits - 1)) + 256;
  }
  bool reaches(int device, int owner) const {
    return device == owner || device == kAnyDevice ||
           peerAccess.contains({device, owner});
  }
  void release(Allocation &allocation);
  [[noreturn]] void reject(uint64_t address, uint64_t size, int device) const;

  std::vector<Allocation> allocations;
  std::vector<uint64_t> used; // By device.
};

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_GLOBALMEMORY_H
