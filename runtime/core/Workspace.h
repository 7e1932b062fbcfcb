//===- Workspace.h - The memory that a session's programs share -----------===//
//
// Runs take turns on the streams, so one workspace serves any number of
// programs. It follows the neediest of those that are alive.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_CORE_WORKSPACE_H
#define MESHATTN_RUNTIME_CORE_WORKSPACE_H

#include "core/Device.h"

#include <set>

namespace meshattn::runtime {

class Session;

/// An allocation for each local rank.
struct Shards {
  uint64_t bytes = 0;
  std::vector<Memory> memory;
};

class Workspace {
public:
  explicit Workspace(Session &session) : session(session) {}

  /// One program's need.
  class Claim {
  public:
    Claim(Workspace &owner, uint64_t bytes);
    Claim(const Claim &) = delete;
    ~Claim();

    /// They move when another claim comes or goes, unless this one is pinned.
    const Shards &shards() const { return pinned ? *pinned : *owner.shards; }
    /// For a CUDA graph, which holds their addresses.
    void pin() { pinned = pinned ? pinned : owner.shards; }

  private:
    Workspace &owner;
    uint64_t bytes;
    std::shared_ptr<Shards> pinned;
  };

private:
  void resize(uint64_t bytes);

  Session &session;
  std::multiset<uint64_t> needs;
  std::shared_ptr<Shards> shards;
};

} // namespace meshattn::runtime

#endif // MESHATTN_RUNTIME_CORE_WORKSPACE_H
