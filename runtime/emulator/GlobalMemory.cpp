#include "emulator/GlobalMemory.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <new>

namespace meshattn::emulator {

void poison(std::span<std::byte> bytes) {
  static const auto kPattern = [] {
    std::array<uint16_t, 2048> pattern{};
    pattern.fill(0x7ffd);
    return pattern;
  }();
  for (size_t at = 0; at < bytes.size(); at += sizeof kPattern)
    std::memcpy(&bytes[at], kPattern.data(),
                std::min(sizeof kPattern, bytes.size() - at));
}

uint64_t GlobalMemory::allocate(int device, uint64_t size) {
  std::unique_ptr<std::byte[]> bytes;
  if (size < uint64_t{1} << (kWindowBits - 2))
    bytes.reset(new (std::nothrow) std::byte[size]);
  if (!bytes)
    fail(CUDA_ERROR_OUT_OF_MEMORY, "out of memory: the host cannot back ", size,
         " bytes of device memory");
  poison({bytes.get(), size});
  allocations.push_back({std::move(bytes), size, device});
  used.resize(std::max<size_t>(used.size(), device + 1));
  used[device] += size;
  return baseOf(allocations.size() - 1);
}

void GlobalMemory::release(Allocation &allocation) {
  used[allocation.device] -= allocation.size;
  allocation.bytes.reset();
}

void GlobalMemory::free(uint64_t address) {
  uint64_t number = (address >> kWindowBits) - 1;
  if (number >= allocations.size() || address != baseOf(number))
    fail(CUDA_ERROR_INVALID_VALUE, hex(address),
         " is not the start of an allocation");
  if (!allocations[number].bytes)
    fail(CUDA_ERROR_INVALID_VALUE, hex(address), " is already freed");
  release(allocations[number]);
}

void GlobalMemory::freeAll(int device) {
  for (Allocation &allocation : allocations)
    if (allocation.bytes && allocation.device == device)
      release(allocation);
}

uint64_t GlobalMemory::bytesInUse(int device) const {
  return static_cast<size_t>(device) < used.size() ? used[device] : 0;
}

void GlobalMemory::reject(uint64_t address, uint64_t size, int device) const {
  uint64_t number = (address >> kWindowBits) - 1;
  if (number >= allocations.size())
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds access: ", hex(address),
         " is not a device address");
  const Allocation &allocation = allocations[number];
  std::string access = concat(
      size, " bytes at offset ", static_cast<int64_t>(address - baseOf(number)),
      " of an allocation of ", allocation.size, " bytes");
  if (!allocation.bytes)
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "use after free: ", access);
  if (!reaches(device, allocation.device))
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "device ", device,
         " uses memory of device ", allocation.device, ": ", access);
  fail(CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds access: ", access);
}

} // namespace meshattn::emulator
