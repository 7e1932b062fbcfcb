//===- Rank.h - One rank, on a framework's memory, stream and collectives -===//
//
// A run takes bare addresses and every named size, and is one step from Python:
// a tiny call has only microseconds to spare. A program keeps no device memory.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_PYTHON_NATIVE_RANK_H
#define MESHATTN_PYTHON_NATIVE_RANK_H

#include "Program.h"

#include <cstdlib>
#include <mutex>

namespace meshattn::python {

/// A copy that Python may keep.
struct Collective : MeshAttnCollective {
  std::vector<int32_t> ranks;
  std::optional<std::vector<uint64_t>> sent, received;
};

class RankSession {
public:
  explicit RankSession(MeshAttnSessionOptions options);

  MeshAttnTarget bestTarget() const { return session.bestTarget; }

private:
  friend class RankProgram;
  struct Run;
  struct Free {
    void operator()(void *memory) const { std::free(memory); }
  };

  MeshAttnSessionOptions withCallbacks(MeshAttnSessionOptions options) const;

  MeshAttnCommunicatorCallbacks callbacks;
  Session session;
  int32_t rank;
  /// Held for a run. It guards the rest.
  std::mutex turn;
  Run *current = nullptr;
  /// The latest that was set.
  std::optional<uintptr_t> stream;
  /// On the CPU a small one is kept, as fresh pages cost more than its use.
  struct Workspace {
    std::unique_ptr<void, Free> memory;
    size_t bytes = 0;
  } kept;
};

class RankProgram {
public:
  /// The session must outlive it.
  RankProgram(RankSession &owner, std::string_view bytes);
  ~RankProgram();

  /// The first two are sequences of integers. The functions may be None.
  void run(nanobind::handle sizes, nanobind::handle shards,
           nanobind::handle allocate, uintptr_t stream,
           nanobind::handle communicate);

  const Artifact artifact;

private:
  /// The emulator has memory of its own, as a GPU does, and the caller has none
  /// of that.
  bool isStaged() const {
    return owner.session.device == MeshAttnDeviceEmulatedCuda;
  }
  void runStaged(std::span<void *const> shards, const int64_t *sizes);

  RankSession &owner;
  Handle<MeshAttnProgram, meshattnProgramDestroy> handle;
};

} // namespace meshattn::python

#endif // MESHATTN_PYTHON_NATIVE_RANK_H
