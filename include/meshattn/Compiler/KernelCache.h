//===- KernelCache.h - Kernel images, kept in memory and on disk ----------===//
//
// The cache can only save time. An entry that is damaged, or a directory that
// cannot be read or written, means that the kernel is built again. Any number
// of threads may share a cache, and any number of processes its directory.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_COMPILER_KERNELCACHE_H
#define MESHATTN_COMPILER_KERNELCACHE_H

#include "meshattn/Kernels/Target.h"
#include "llvm/ADT/StringMap.h"

#include <mutex>
#include <optional>

namespace meshattn {

struct CacheOptions {
  /// Reads MESHATTN_CACHE_DIR and MESHATTN_CACHE_BYTES. The directory is
  /// otherwise "meshattn" in the user's cache.
  static CacheOptions fromEnvironment();

  /// Empty for a cache in memory only.
  std::string directory;
  /// Past these, the entries that were used least recently go.
  uint64_t diskBytes = uint64_t{256} << 20;
  uint64_t memoryBytes = uint64_t{64} << 20;
};

class KernelCache {
public:
  struct Counts {
    uint64_t built = 0;
    uint64_t fromMemory = 0;
    uint64_t fromDisk = 0;
  };

  explicit KernelCache(CacheOptions options) : options(std::move(options)) {}

  /// Covers all that an image depends on: the generators' source, LLVM's
  /// version, the target with its processor's features, and the declaration.
  static std::string key(llvm::StringRef declaration,
                         const kernels::Target &target);

  std::optional<std::string> lookup(llvm::StringRef key);
  void store(llvm::StringRef key, llvm::StringRef image);
  Counts counts() const;

private:
  struct Entry {
    std::string image;
    uint64_t lastUse;
  };

  void remember(llvm::StringRef key, llvm::StringRef image, uint64_t &count);
  std::string pathOf(llvm::StringRef key) const;
  std::optional<std::string> read(llvm::StringRef key) const;
  void write(llvm::StringRef key, llvm::StringRef image) const;
  void prune() const;

  const CacheOptions options;
  mutable std::mutex mutex;
  llvm::StringMap<Entry> entries;
  uint64_t heldBytes = 0;
  uint64_t clock = 0;
  Counts totals;
};

} // namespace meshattn

#endif // MESHATTN_COMPILER_KERNELCACHE_H
