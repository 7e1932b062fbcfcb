// A block's bulk copies and reductions to global memory, from issue to wait.
//
// A store reads shared memory when it is issued; the race detector keeps those
// bytes unchanged until a wait. Global memory is written only at a wait without
// `.read`, or when the block ends, and is out of the block's reach till then.

#ifndef MESHATTN_RUNTIME_EMULATOR_PTX_BULKSTORES_H
#define MESHATTN_RUNTIME_EMULATOR_PTX_BULKSTORES_H

#include "emulator/ptx/Clock.h"
#include "emulator/ptx/Combine.h"

#include <deque>
#include <functional>
#include <map>

namespace meshattn::emulator {

/// Bytes that are contiguous both in global memory and in an unswizzled tile.
struct Run {
  std::byte *global;
  uint32_t offset, size;
  bool operator==(const Run &) const = default;
};

class BulkStores {
public:
  struct Store {
    std::vector<Run> runs;
    std::vector<std::byte> tile;
    Combine combine; // Null for a copy.
    Type element;
    Completion completion;
    unsigned line;

    /// Fails if it writes any of these bytes, unless both accesses are atomic.
    void checkApart(const std::byte *bytes, size_t size, bool isAtomic) const;
  };

  /// The end of the group that `thread` will commit next, which gains a store.
  Completion join(unsigned thread, unsigned line,
                  const std::function<uint32_t()> &newAgent);
  void issue(Store store);
  void commit(unsigned thread);
  /// Waits for all but the `pending` newest groups, and tells `clock`.
  void wait(unsigned thread, uint64_t pending, bool onlyReads, Clock &clock);

  /// Checks that no store to these bytes of global memory is under way.
  /// Atomic accesses do not race with reductions.
  void checkSettled(const std::byte *bytes, size_t size, bool isAtomic) const {
    for (const Store &store : stores)
      store.checkApart(bytes, size, isAtomic);
  }
  /// Lands what is left. Shared memory must have been read by now.
  void finish();

private:
  struct Issuer {
    uint32_t agent = 0, committed = 0, waitedFor = 0, lastWithStore = 0;
    unsigned line = 0;
  };

  std::map<unsigned, Issuer> issuers; // By thread.
  std::deque<Store> stores;           // Each with its runs sorted.
};

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_PTX_BULKSTORES_H
