#include "cpu/BlockCache.h"

#include <sys/mman.h>

namespace meshattn::runtime {
namespace {

constexpr size_t kCacheLine = 64, kPage = 4096, kHugePage = 2 << 20;
constexpr size_t kLargestKept = 64 << 20, kMostKept = 128 << 20;

size_t wholeHugePages(size_t bytes) {
  return (bytes + kHugePage - 1) / kHugePage * kHugePage;
}

} // namespace

Memory BlockCache::allocate(size_t bytes) {
  bool large = bytes >= kHugePage, mayBeKept = large && bytes <= kLargestKept;
  bytes = mayBeKept ? wholeHugePages(bytes) : bytes;
  void *address = nullptr;
  if (posix_memalign(&address, large ? kHugePage : kCacheLine, bytes) != 0)
    throw std::bad_alloc();
  Block block{{static_cast<std::byte *>(address), Free()}, bytes};
  if (large) {
    madvise(address, bytes, MADV_HUGEPAGE);
    // Touched pages count as used in the next check of memory.
    for (size_t offset = 0; offset < bytes; offset += kPage)
      block.memory.get()[offset] = std::byte{0};
  }
  return mayBeKept ? lend(std::move(block))
                   : Memory(block.memory.release(), Free());
}

Memory BlockCache::reuse(size_t bytes) {
  if (bytes < kHugePage || bytes > kLargestKept)
    return nullptr;
  std::lock_guard lock(mutex);
  // The latest is the likeliest to be in the processor's caches.
  for (auto found = kept.end(); found != kept.begin();)
    if ((--found)->bytes == wholeHugePages(bytes)) {
      Block block = std::move(*found);
      kept.erase(found);
      keptBytes -= block.bytes;
      return lend(std::move(block));
    }
  return nullptr;
}

Memory BlockCache::lend(Block block) {
  std::function<void(std::byte *)> giveBack =
      [owner = weak_from_this(), bytes = block.bytes](std::byte *memory) {
        Block returned{{memory, Free()}, bytes};
        if (std::shared_ptr<BlockCache> cache = owner.lock())
          cache->keep(std::move(returned));
      };
  return {block.memory.release(), std::move(giveBack)};
}

void BlockCache::keep(Block block) {
  std::lock_guard lock(mutex);
  keptBytes += kept.emplace_back(std::move(block)).bytes;
  for (; keptBytes > kMostKept; kept.pop_front())
    keptBytes -= kept.front().bytes;
}

} // namespace meshattn::runtime
