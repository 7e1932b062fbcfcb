//===- NcclWatchdog.h - Ending waits inside NCCL --------------------------===//
//
// An abort ends a wait for a rank that has gone, but it frees the
// communicators, so it waits until no thread uses them. A thread that stays in
// a blocking call is first released by revoking them. An NCCL that cannot do
// that is aborted under the thread, as PyTorch's watchdog does.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_COMM_NCCLWATCHDOG_H
#define MESHATTN_RUNTIME_COMM_NCCLWATCHDOG_H

#include "core/StallTimer.h"

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace meshattn::runtime {

class NcclWatchdog {
public:
  /// Aborts by itself if users make no progress for the session's timeout.
  NcclWatchdog(const Pulse &pulse, std::function<void()> revokeAll,
               std::function<void()> abortAll);

  /// Marks a thread as using the communicators.
  class Use {
  public:
    explicit Use(NcclWatchdog &owner);
    Use(const Use &) = delete;
    ~Use();

  private:
    NcclWatchdog &owner;
  };

  /// For a user: makes a call into NCCL that may block.
  void callBlocking(const std::function<void()> &call);
  void noteProgress() { ++progress; }

  /// From any thread but a user. Returns when the first abort is over.
  void abort();
  bool isAborted() const { return aborted; }
  /// Fails with the abort's cause, if there is one.
  void check() const;

private:
  void watch(const std::stop_token &ended);
  void abort(MeshAttnCode code, const std::string &message);

  const Pulse &pulse;
  std::function<void()> revokeAll, abortAll;
  std::atomic<uint64_t> progress = 0;
  std::once_flag abortOnce;
  /// Set before `aborted`.
  MeshAttnCode causeCode = MeshAttnCodeCancelled;
  std::string causeMessage;
  std::atomic<bool> aborted = false;

  std::mutex mutex;
  std::condition_variable usersChanged;
  int users = 0, blockedUsers = 0;
  std::jthread thread;
};

} // namespace meshattn::runtime

#endif // MESHATTN_RUNTIME_COMM_NCCLWATCHDOG_H
