//===- TaskPool.h - Runs kernels' tasks on a fixed number of cores --------===//
//
// Any number of ranks launch at once, but a thread runs tasks only while it
// holds one of the pool's seats, each of which has its own scratch. Everyone
// else sleeps, after watching briefly for more work. A launching thread takes a
// seat if one is free, so a small kernel never changes threads. Work-stealing
// libraries do not start tasks in order, which is why this is not one of them.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_CPU_TASKPOOL_H
#define MESHATTN_RUNTIME_CPU_TASKPOOL_H

#include "core/StallTimer.h"
#include "core/Worker.h"
#include "meshattn-c/Runtime.h"

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

namespace meshattn::runtime {

using TaskFunction = void (*)(const int64_t *parameters, int64_t task,
                              void *scratch);

class TaskPool {
public:
  /// No task starts while the pulse is stopped.
  /// With a `parallel` it has no threads of its own.
  TaskPool(int seatCount, Pulse &pulse, MeshAttnParallel parallel);
  ~TaskPool();

  /// Gives every seat at least this much. Not while tasks run.
  void reserveScratch(size_t bytes);
  /// Starts tasks in increasing order, and returns when they are done. Waking
  /// a thread takes longer than a brief kernel, so with `mayBeBrief` none is
  /// woken until the kernel has proved not to be.
  void run(TaskFunction function, const int64_t *parameters, int64_t taskCount,
           bool mayBeBrief);

private:
  struct Job;
  struct alignas(64) CacheLine {
    std::byte bytes[64];
  };

  /// If `alone`, it leaves the rest of a job that has taken long.
  void work(Job &job, std::unique_lock<std::mutex> &lock, bool alone = false);
  /// Stays awake for a while. Returns whether anything was posted meanwhile.
  bool watch(std::unique_lock<std::mutex> &lock);
  void serve(std::unique_lock<std::mutex> &lock);
  void runOnHostThreads(Job &job);

  Pulse &pulse;
  MeshAttnParallel parallel;
  std::vector<std::vector<CacheLine>> seats;
  std::mutex mutex;
  std::condition_variable wanted;
  std::vector<size_t> freeSeats;
  /// Those that may have unclaimed tasks, oldest first.
  std::vector<Job *> jobs;
  bool closing = false;
  /// Counts the jobs, and the closing. It is written under the mutex.
  std::atomic<uint64_t> posts = 0;
  /// The workers in `watch`, which need no waking.
  size_t watchers = 0;
  std::vector<Worker> workers;
};

} // namespace meshattn::runtime

#endif // MESHATTN_RUNTIME_CPU_TASKPOOL_H
