//===- ThreadTeam.h - A thread for each rank ------------------------------===//
//
// Ranks wait for one another, so each needs a thread of its own. They are
// started when needed and sleep between runs. The caller is member 0. Cached
// programs keep many sessions alive, so a team keeps few threads, and not for
// long.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_CORE_THREADTEAM_H
#define MESHATTN_RUNTIME_CORE_THREADTEAM_H

#include "core/Worker.h"

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

namespace meshattn::runtime {

class ThreadTeam {
public:
  ~ThreadTeam() { dismissFrom(0); }

  /// Calls `work(0)` to `work(count - 1)` at the same time. They must not
  /// throw. If a thread cannot be started, this throws and calls none.
  void run(size_t count, const std::function<void(size_t)> &work) {
    if (count == 1)
      return work(0);
    try {
      start(count, work);
    } catch (...) {
      dismissFrom(0);
      throw;
    }
    work(0);
    {
      std::unique_lock lock(mutex);
      finished.wait(lock, [&] { return running == 0; });
    }
    constexpr size_t kMostKept = 32;
    dismissFrom(kMostKept);
  }

private:
  void start(size_t count, const std::function<void(size_t)> &work) {
    std::lock_guard lock(mutex);
    workers.resize(std::max(workers.size(), count - 1));
    wanted = workers.size();
    for (size_t member = 1; member < count; ++member)
      workers[member - 1].ensureRunning(
          mutex, [this, member, last = round](auto &held) {
            serve(member, last, held);
          });
    job = &work;
    members = count;
    running = count - 1;
    ++round;
    started.notify_all();
  }

  void serve(size_t member, size_t lastRound,
             std::unique_lock<std::mutex> &lock) {
    auto isCalled = [&] {
      return member > wanted || (round != lastRound && member < members);
    };
    while (started.wait_for(lock, Worker::kLongestIdle, isCalled) &&
           member <= wanted) {
      lastRound = round;
      lock.unlock();
      (*job)(member);
      lock.lock();
      if (--running == 0)
        finished.notify_one();
    }
  }

  void dismissFrom(size_t count) {
    if (workers.size() <= count)
      return;
    {
      std::lock_guard lock(mutex);
      wanted = count;
    }
    started.notify_all();
    workers.resize(count);
  }

  std::mutex mutex;
  std::condition_variable started, finished;
  const std::function<void(size_t)> *job = nullptr;
  size_t round = 0, members = 0, running = 0, wanted = 0;
  std::deque<Worker> workers;
};

} // namespace meshattn::runtime

#endif // MESHATTN_RUNTIME_CORE_THREADTEAM_H
