//===- Session.h - The devices and threads of this process's ranks --------===//
//
// A session owns what outlives any one program: devices, streams, the
// communicator, and the code and workspace that programs share. Its users hold
// `lock()` around every call but `cancel`.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_CORE_SESSION_H
#define MESHATTN_RUNTIME_CORE_SESSION_H

#include "comm/Communicator.h"
#include "core/ThreadTeam.h"

#include <atomic>
#include <exception>
#include <unordered_map>

namespace meshattn::runtime {

inline constexpr int kMaxLocalRanks = 1024;

/// An allocation for each local rank.
struct Shards {
  uint64_t bytes = 0;
  std::vector<Memory> memory;
};

class Session {
public:
  /// `callers` is the communicator made from `options.callbacks`, if any.
  Session(const MeshAttnSessionOptions &options,
          std::unique_ptr<Communicator> callers);
  ~Session();

  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock() {
    return std::unique_lock(turn);
  }

  int rankCount() const { return totalRanks; }
  std::span<const Rank> ranks() const { return localRanks; }
  /// A rank's position in `ranks()`.
  size_t localIndex(int rank) const;
  /// Whether streams return before their work is done.
  bool isAsynchronous() const { return deviceKind != MeshAttnDeviceCpu; }
  MeshAttnCommunicatorKind communicatorKind() const { return chosenKind; }
  Communicator &communicator() const { return *comm; }

  void checkMemory(uint64_t bytesPerRank, uint64_t hostBytes) const;
  Shards allocate(uint64_t bytes) const;
  /// Runs take turns on the streams, so programs can share a workspace.
  std::shared_ptr<Shards> shareWorkspace(uint64_t bytes);
  /// Code stays loaded, once for each device, while anything holds it.
  std::shared_ptr<Image> shareImage(Device &device, std::string_view code);

  /// Calls `work(0)` to `work(count - 1)`, each on its own thread. The first to
  /// fail stops the others, and its error is thrown.
  void runTogether(size_t count, const std::function<void(size_t)> &work);
  /// Readies the communicator for a program's collectives.
  void prepare(std::span<const Schedule> schedules);
  /// Notes that streams were given work.
  void markBusy() { busy = isAsynchronous(); }
  void synchronize();
  /// Waits before something that work in flight may use is freed. A failure is
  /// kept for the next `synchronize`.
  void drain() noexcept;
  /// From any thread: ends the run in progress with `cause`, if it is the
  /// first.
  void stop(std::exception_ptr cause) noexcept;
  void cancel();
  bool isStopped() const { return stopped.load(std::memory_order_relaxed); }

  /// By local rank.
  std::vector<uint64_t> bytesSent;

private:
  struct LoadedImage;

  void openGpus(const MeshAttnSessionOptions &options);
  /// Bracket what `cancel` applies to. `end` throws the first failure.
  void begin();
  void end();

  MeshAttnDeviceKind deviceKind;
  MeshAttnCommunicatorKind chosenKind;
  int totalRanks;
  std::recursive_mutex turn;
  std::atomic<bool> stopped = false;
  std::vector<std::unique_ptr<Device>> devices;
  std::vector<Rank> localRanks;
  std::unique_ptr<Communicator> comm;
  std::unordered_multimap<size_t, std::weak_ptr<LoadedImage>> images;
  std::weak_ptr<Shards> workspace;
  bool busy = false;
  std::exception_ptr unreported;

  /// Guards `active` and `failure`, which other threads set.
  std::mutex stopMutex;
  bool active = false;
  std::exception_ptr failure;
  ThreadTeam team;
};

} // namespace meshattn::runtime

#endif // MESHATTN_RUNTIME_CORE_SESSION_H
