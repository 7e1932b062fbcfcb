//===- ThreadTeam.h - A thread for each rank ------------------------------===//
//
// Ranks wait for one another, so each needs a thread of its own. They are
// started when first needed and sleep between runs. The caller is member 0.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_CORE_THREADTEAM_H
#define MESHATTN_RUNTIME_CORE_THREADTEAM_H

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace meshattn::runtime {

class ThreadTeam {
public:
  ~ThreadTeam() {
    {
      std::lock_guard lock(mutex);
      closing = true;
    }
    started.notify_all();
    for (std::thread &thread : threads)
      thread.join();
  }

  /// Calls `work(0)` to `work(count - 1)` at the same time. They must not
  /// throw. If a thread cannot be started, this throws and calls none.
  void run(size_t count, const std::function<void(size_t)> &work) {
    if (count == 1)
      return work(0);
    std::unique_lock lock(mutex);
    while (threads.size() + 1 < count)
      threads.emplace_back(&ThreadTeam::serve, this, threads.size() + 1, round);
    job = &work;
    members = count;
    running = count - 1;
    ++round;
    lock.unlock();
    started.notify_all();
    work(0);
    lock.lock();
    finished.wait(lock, [&] { return running == 0; });
  }

private:
  void serve(size_t member, size_t lastRound) {
    std::unique_lock lock(mutex);
    while (true) {
      started.wait(lock, [&] {
        return closing || (round != lastRound && member < members);
      });
      if (closing)
        return;
      lastRound = round;
      lock.unlock();
      (*job)(member);
      lock.lock();
      if (--running == 0)
        finished.notify_one();
    }
  }

  std::mutex mutex;
  std::condition_variable started, finished;
  const std::function<void(size_t)> *job = nullptr;
  size_t round = 0, members = 0, running = 0;
  bool closing = false;
  std::vector<std::thread> threads;
};

} // namespace meshattn::runtime

#endif // MESHATTN_RUNTIME_CORE_THREADTEAM_H
