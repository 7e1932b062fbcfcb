//===- Polling.h - Waiting for what sends no signal -----------------------===//
//
// A blocking wait on a stream or in NCCL would see neither a failed peer nor a
// cancellation, so the runtime asks again and again, and sleeps in between.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_CORE_POLLING_H
#define MESHATTN_RUNTIME_CORE_POLLING_H

#include <algorithm>
#include <chrono>
#include <thread>

namespace meshattn::runtime {

/// Naps are a tenth of the time waited, up to 1 ms. `isDone` throws to give up.
template <typename IsDone>
void pollUntil(const IsDone &isDone) {
  using Clock = std::chrono::steady_clock;
  for (Clock::time_point start = Clock::now(); !isDone();)
    std::this_thread::sleep_for(std::min<Clock::duration>(
        (Clock::now() - start) / 10, std::chrono::milliseconds(1)));
}

} // namespace meshattn::runtime

#endif // MESHATTN_RUNTIME_CORE_POLLING_H
