//===- BlockCache.h - Host memory that a later result may have again ------===//
//
// The C library returns a large block to the system, which must then clear each
// page of the next one. That takes longer than most kernels that fill it, so a
// few are kept.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_CPU_BLOCKCACHE_H
#define MESHATTN_RUNTIME_CPU_BLOCKCACHE_H

#include "core/Device.h"

#include <cstdlib>
#include <deque>
#include <mutex>

namespace meshattn::runtime {

class BlockCache : public std::enable_shared_from_this<BlockCache> {
public:
  Memory allocate(size_t bytes);
  /// Null unless a block of about this size has been kept.
  Memory reuse(size_t bytes);

private:
  struct Free {
    void operator()(std::byte *memory) const { std::free(memory); }
  };
  struct Block {
    std::unique_ptr<std::byte, Free> memory;
    size_t bytes;
  };

  Memory lend(Block block);
  void keep(Block block);

  std::mutex mutex;
  /// Oldest first.
  std::deque<Block> kept;
  size_t keptBytes = 0;
};

} // namespace meshattn::runtime

#endif // MESHATTN_RUNTIME_CPU_BLOCKCACHE_H
