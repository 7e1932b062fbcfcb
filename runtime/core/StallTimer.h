//===- StallTimer.h - When a wait for other ranks gives up ----------------===//
//
// A slow peer looks like a stalled one, so the timeout counts only time in
// which this process sees nothing move.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_CORE_STALLTIMER_H
#define MESHATTN_RUNTIME_CORE_STALLTIMER_H

#include "core/Error.h"

#include <atomic>
#include <chrono>

namespace meshattn::runtime {

/// What a session's threads tell one another.
struct Pulse {
  double timeoutSeconds = 0;
  /// Set when the run in progress has failed or is cancelled.
  std::atomic<bool> stopped = false;
  /// Counts CPU tasks and messages. On its own cache line, as it is busy.
  alignas(64) std::atomic<uint64_t> beats = 0;

  void beat() { beats.fetch_add(1, std::memory_order_relaxed); }
};

/// One wait.
class StallTimer {
public:
  explicit StallTimer(const Pulse &pulse, double leastSeconds = 0)
      : pulse(pulse), seconds(std::max(pulse.timeoutSeconds, leastSeconds)) {}

  /// Fails if the run has stopped or the time is up. `awaited` returns words
  /// for what is missing.
  template <typename Awaited>
  void check(const Awaited &awaited) {
    if (pulse.stopped)
      failCancelled();
    if (uint64_t beats = pulse.beats; beats != seen) {
      seen = beats;
      since = Clock::now();
    }
    if (std::chrono::duration<double>(Clock::now() - since).count() > seconds)
      fail(MeshAttnCodeCommunication, "timed out after ", seconds,
           " s of waiting for ", awaited(),
           "; a rank has died or stalled, or needs a longer timeout");
  }

private:
  using Clock = std::chrono::steady_clock;
  const Pulse &pulse;
  double seconds;
  uint64_t seen = pulse.beats;
  Clock::time_point since = Clock::now();
};

} // namespace meshattn::runtime

#endif // MESHATTN_RUNTIME_CORE_STALLTIMER_H
