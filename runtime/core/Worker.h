//===- Worker.h - A thread that ends when idle, and starts again ----------===//

#ifndef MESHATTN_RUNTIME_CORE_WORKER_H
#define MESHATTN_RUNTIME_CORE_WORKER_H

#include <chrono>
#include <mutex>
#include <thread>

namespace meshattn::runtime {

/// Its destructor waits for the thread.
class Worker {
public:
  static constexpr std::chrono::seconds kLongestIdle{5};

  Worker() = default;
  Worker(const Worker &) = delete;

  /// With `mutex` held: starts `serve(lock)` unless that has yet to return. It
  /// returns under the lock, so it cannot miss work that is posted under it.
  template <typename Serve>
  void ensureRunning(std::mutex &mutex, const Serve &serve) {
    if (isRunning)
      return;
    thread = std::jthread([this, &mutex, serve] {
      std::unique_lock lock(mutex);
      serve(lock);
      isRunning = false;
    });
    isRunning = true;
  }

private:
  bool isRunning = false;
  std::jthread thread;
};

} // namespace meshattn::runtime

#endif // MESHATTN_RUNTIME_CORE_WORKER_H
