#include "emulator/ptx/SharedMemory.h"

#include "emulator/GlobalMemory.h"

#include <bit>
#include <cstring>

namespace meshattn::emulator {

constexpr unsigned kMbarrierBytes = 8;

Footprint Footprint::of(uint64_t start, uint64_t size, unsigned swizzleBytes) {
  Footprint footprint;
  if (start > kMaxSharedBytes || size > kMaxSharedBytes)
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds access: ", size,
         " bytes at offset ", start, " of shared memory");
  for (uint32_t at = 0; at < size; at += kGranule)
    footprint.add(swizzle(start + at, swizzleBytes));
  return footprint;
}

void Footprint::add(uint32_t address) {
  if (parts.empty() || parts.back().page != address / kPage)
    parts.push_back({address / kPage, 0});
  parts.back().granules |= uint64_t{1} << address % kPage / kGranule;
  end = std::max<uint64_t>(end, address + kGranule);
}

void SharedMemory::reset(uint32_t size, unsigned newWarpCount) {
  warpCount = newWarpCount;
  bytes.resize(size);
  poison(bytes);
  granules.assign((size + kGranule - 1) / kGranule, {});
  pages.assign((size + kPage - 1) / kPage, {});
  // Stale entries are harmless: a granule says which ones count.
  accesses.resize(KindCount * warpCount * granules.size());
}

inline void SharedMemory::checkAvailable(uint64_t address,
                                         uint32_t mask) const {
  const Granule &granule = granules[address / kGranule];
  if (granule.bytesInFlight & mask)
    fail(CUDA_ERROR_LAUNCH_FAILED, "shared-memory race at offset ", address,
         ": the cp.async at PTX line ", granule.copyLine,
         " has not been waited for");
  if (granule.mbarrierBytes & mask)
    fail(CUDA_ERROR_LAUNCH_FAILED, "shared memory at offset ", address,
         " holds an mbarrier, which mbarrier.inval must end first");
}

inline void
SharedMemory::checkAgainstAsync(const std::vector<AsyncAccess> &earlier,
                                const Accessor &by, uint32_t page,
                                uint64_t granules) {
  constexpr const char *kNames[] = {"bulk load", "bulk store", "wgmma"};
  for (const AsyncAccess &access : earlier)
    if (uint64_t common = access.granules & granules;
        common && !by.clock.hasSeen(access.completion))
      fail(CUDA_ERROR_LAUNCH_FAILED, "shared-memory race at offset ",
           page * kPage + std::countr_zero(common) * kGranule,
           ": no wait orders this access after the ",
           kNames[static_cast<unsigned>(access.kind)], " at PTX line ",
           access.line);
}

inline uint32_t SharedMemory::admit(const Accessor &by, uint64_t address,
                                    unsigned size, bool writes) const {
  if (address >= bytes.size() || size > bytes.size() - address)
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds access: ", size,
         " bytes at offset ", address, " of ", bytes.size(),
         " bytes of shared memory");
  checkAlignment(address, size);
  uint32_t mask = byteMask(address, size);
  checkAvailable(address, mask);
  uint32_t page = address / kPage;
  checkAgainstAsync(pages[page].writes, by, page, granuleBit(address));
  if (writes)
    checkAgainstAsync(pages[page].reads, by, page, granuleBit(address));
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
  if (!(warps >> by.warp & 1))
    access = {};
  else if (access.time != now)
    access = {.bytesToFence = access.bytesToFence};
  access.time = now;
  access.bytes |= mask;
  access.bytesToFence |= mask;
  access.lanes |= by.lanes;
  access.line = by.line;
  warps |= 1U << by.warp;
  Page &page = pages[address / kPage];
  page.touched |= granuleBit(address);
  if (kind != Read)
    page.written |= granuleBit(address);
}

const std::byte *SharedMemory::read(const Accessor &by, uint64_t address,
                                    unsigned size) {
  uint32_t mask = admit(by, address, size, /*writes=*/false);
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
  uint32_t mask = admit(by, address, size, /*writes=*/true);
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
  uint32_t mask = admit(by, address, size, /*writes=*/true);
  checkAgainst(Read, by, address, mask);
  checkAgainst(Write, by, address, mask);
  record(Atomic, by, address, mask);
  return &bytes[address];
}

void SharedMemory::beginCopy(const Accessor &by, uint64_t address,
                             unsigned size) {
  uint32_t mask = admit(by, address, size, /*writes=*/true);
  for (Kind kind : {Read, Write, Atomic})
    checkAgainst(kind, by, address, mask);
  Granule &granule = granules[address / kGranule];
  granule.bytesInFlight |= mask;
  granule.copyLine = by.line;
  pages[address / kPage].touched |= granuleBit(address);
  pages[address / kPage].written |= granuleBit(address);
}

std::byte *SharedMemory::landCopy(const Accessor &by, uint64_t address,
                                  unsigned size, bool needsFence) {
  uint32_t mask = byteMask(address, size);
  granules[address / kGranule].bytesInFlight &= ~mask;
  record(Write, by, address, mask);
  if (!needsFence)
    latest(Write, by.warp, address).bytesToFence &= ~mask;
  return &bytes[address];
}

void SharedMemory::checkVisibleToProxy(const Accessor &by, uint64_t address,
                                       bool writes) {
  constexpr uint32_t kAllBytes = 0xffff;
  checkAvailable(address, kAllBytes);
  if (writes)
    checkAgainst(Read, by, address, kAllBytes);
  for (Kind kind : {Write, Atomic})
    for (uint32_t warps = granules[address / kGranule].warps[kind]; warps;
         warps &= warps - 1) {
      unsigned warp = std::countr_zero(warps);
      const Access &access = latest(kind, warp, address);
      if (access.time <= by.clock.fenced[warp])
        continue;
      checkAgainst(kind, by, address, kAllBytes);
      if (access.bytesToFence)
        fail(CUDA_ERROR_LAUNCH_FAILED, "shared-memory race at offset ", address,
             ": no fence.proxy.async orders this access after warp ", warp,
             "'s write at PTX line ", access.line);
    }
}

std::byte *SharedMemory::accessAsync(const Accessor &by, AsyncKind kind,
                                     const Footprint &footprint,
                                     Completion completion) {
  if (footprint.end > bytes.size())
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds access: up to offset ",
         footprint.end, " of ", bytes.size(), " bytes of shared memory");
  bool writes = kind == AsyncKind::BulkLoad;
  for (auto [number, wanted] : footprint.parts) {
    Page &page = pages[number];
    checkAgainstAsync(page.writes, by, number, wanted);
    if (writes)
      checkAgainstAsync(page.reads, by, number, wanted);
    for (uint64_t rest = wanted & (writes ? page.touched : page.written); rest;
         rest &= rest - 1) {
      uint32_t address = number * kPage + std::countr_zero(rest) * kGranule;
      checkVisibleToProxy(by, address, writes);
      if (writes)
        granules[address / kGranule].warps = {};
    }

    // Whatever follows this access follows those that it replaces: all earlier
    // ones if it writes, else its own agent's reads.
    auto replace = [&](std::vector<AsyncAccess> &earlier) {
      for (AsyncAccess &access : earlier)
        if (writes || access.completion.agent == completion.agent)
          access.granules &= ~wanted;
      std::erase_if(earlier,
                    [](const AsyncAccess &access) { return !access.granules; });
    };
    replace(page.reads);
    if (writes) {
      replace(page.writes);
      page.touched &= ~wanted;
      page.written &= ~wanted;
    }
    (writes ? page.writes : page.reads)
        .push_back({wanted, completion, by.line, kind});
  }
  return bytes.data();
}

void SharedMemory::createMbarrier(const Accessor &by, uint64_t address) {
  uint32_t mask = admit(by, address, kMbarrierBytes, /*writes=*/true);
  for (Kind kind : {Read, Write, Atomic})
    checkAgainst(kind, by, address, mask);
  record(Write, by, address, mask);
  granules[address / kGranule].mbarrierBytes |= mask;
}

void SharedMemory::useMbarrier(const Accessor &by, uint64_t address) {
  uint32_t mask = byteMask(address, kMbarrierBytes);
  checkAgainst(Write, by, address, mask);
  record(Atomic, by, address, mask);
}

void SharedMemory::destroyMbarrier(const Accessor &by, uint64_t address) {
  uint32_t mask = byteMask(address, kMbarrierBytes);
  checkAgainst(Atomic, by, address, mask);
  record(Write, by, address, mask);
  granules[address / kGranule].mbarrierBytes &= ~mask;
  poison({&bytes[address], kMbarrierBytes});
}

} // namespace meshattn::emulator
