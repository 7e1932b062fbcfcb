#include "emulator/ptx/SharedMemory.h"

#include "emulator/GlobalMemory.h"

#include <bit>
#include <cstring>

namespace meshattn::emulator {

void SharedMemory::reset(uint32_t size, unsigned newWarpCount) {
  warpCount = newWarpCount;
  bytes.resize(size);
  poison(bytes);
  granules.assign((size + kGranule - 1) / kGranule, {});
  // Stale entries are harmless: a granule says which ones count.
  accesses.resize(KindCount * warpCount * granules.size());
}

inline uint32_t SharedMemory::admit(uint64_t address, unsigned size) const {
  if (address >= bytes.size() || size > bytes.size() - address)
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds access: ", size,
         " bytes at offset ", address, " of ", bytes.size(),
         " bytes of shared memory");
  checkAlignment(address, size);
  uint32_t mask = byteMask(address, size);
  const Granule &granule = granules[address / kGranule];
  if (granule.bytesInFlight & mask)
    fail(CUDA_ERROR_LAUNCH_FAILED, "shared-memory race at offset ", address,
         ": the cp.async at PTX line ", granule.copyLine,
         " has not been waited for");
  return mask;
}

inline void SharedMemory::checkAgainst(Kind earlier, const Accessor &by,
                                       uint64_t address, uint32_t mask) {
  uint32_t others =
      granules[address / kGranule].warps[earlier] & ~(1U << by.warp);
  for (; others; others &= others - 1) {
    unsigned warp = std::countr_zero(others);
    const Access &access = latest(earlier, warp, address);
    if (access.time > by.clock.times[warp] && (access.bytes & mask))
      fail(CUDA_ERROR_LAUNCH_FAILED, "shared-memory race at offset ", address,
           ": no barrier orders this access after warp ", warp, "'s ",
           earlier == Read ? "read" : "write", " at PTX line ", access.line);
  }
}

inline void SharedMemory::record(Kind kind, const Accessor &by,
                                 uint64_t address, uint32_t mask) {
  uint32_t &warps = granules[address / kGranule].warps[kind];
  Access &access = latest(kind, by.warp, address);
  uint32_t now = by.clock.times[by.warp];
  bool extends = (warps >> by.warp & 1) && access.time == now;
  access = {now, mask | (extends ? access.bytes : 0),
            by.lanes | (extends ? access.lanes : 0), by.line};
  warps |= 1U << by.warp;
}

const std::byte *SharedMemory::read(const Accessor &by, uint64_t address,
                                    unsigned size) {
  uint32_t mask = admit(address, size);
  checkAgainst(Write, by, address, mask);
  checkAgainst(Atomic, by, address, mask);
  if (granules[address / kGranule].warps[Write] >> by.warp & 1) {
    const Access &own = latest(Write, by.warp, address);
    if (own.time == by.clock.times[by.warp] && (own.bytes & mask) &&
        !(own.lanes & by.lanes))
      fail(CUDA_ERROR_LAUNCH_FAILED, "shared-memory race at offset ", address,
           ": no bar.warp.sync orders this read after another lane's write at "
           "PTX line ",
           own.line);
  }
  record(Read, by, address, mask);
  return &bytes[address];
}

void SharedMemory::write(const Accessor &by, uint64_t address,
                         const void *value, unsigned size) {
  uint32_t mask = admit(address, size);
  checkAgainst(Read, by, address, mask);
  checkAgainst(Atomic, by, address, mask);
  // Compilers let several warps store one value to one place.
  if (std::memcmp(&bytes[address], value, size) != 0)
    checkAgainst(Write, by, address, mask);
  record(Write, by, address, mask);
  std::memcpy(&bytes[address], value, size);
}

std::byte *SharedMemory::updateAtomically(const Accessor &by, uint64_t address,
                                          unsigned size) {
  uint32_t mask = admit(address, size);
  checkAgainst(Read, by, address, mask);
  checkAgainst(Write, by, address, mask);
  record(Atomic, by, address, mask);
  return &bytes[address];
}

void SharedMemory::beginCopy(const Accessor &by, uint64_t address,
                             unsigned size) {
  uint32_t mask = admit(address, size);
  for (Kind kind : {Read, Write, Atomic})
    checkAgainst(kind, by, address, mask);
  Granule &granule = granules[address / kGranule];
  granule.bytesInFlight |= mask;
  granule.copyLine = by.line;
}

std::byte *SharedMemory::landCopy(const Accessor &by, uint64_t address,
                                  unsigned size) {
  uint32_t mask = byteMask(address, size);
  granules[address / kGranule].bytesInFlight &= ~mask;
  record(Write, by, address, mask);
  return &bytes[address];
}

} // namespace meshattn::emulator
