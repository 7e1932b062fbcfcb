#include "cpu/TaskPool.h"

#include "core/Error.h"
#include "cpu/Host.h"

#include <algorithm>

namespace meshattn::runtime {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

/// About what it takes for another thread to arrive, from sleep and otherwise.
constexpr microseconds kWakeUp(30), kHandOver(6);
/// Covers the gap between two kernels, or between two calls of a Python loop.
constexpr microseconds kLongestWatch(200);

template <typename IsDone>
bool spinUntil(microseconds limit, const IsDone &isDone) {
  if (isDone())
    return true;
  for (Clock::time_point end = Clock::now() + limit; Clock::now() < end;)
    if (isDone())
      return true;
  return false;
}

/// The mutex is held for far less time than it takes to sleep on it.
void relock(std::unique_lock<std::mutex> &lock) {
  if (!spinUntil(kHandOver, [&] { return lock.try_lock(); }))
    lock.lock();
}

} // namespace

struct TaskPool::Job {
  TaskFunction function;
  const int64_t *parameters;
  int64_t taskCount;
  std::atomic<int64_t> nextTask = 0;
  /// Written under the mutex.
  std::atomic<int> seated = 0;
  bool exhausted = false;
  std::condition_variable finished;
};

TaskPool::TaskPool(int seatCount, Pulse &pulse, MeshAttnParallel parallel)
    : pulse(pulse), parallel(parallel), seats(seatCount), workers(seatCount) {
  for (int seat = 0; seat < seatCount; ++seat)
    freeSeats.push_back(seat);
}

TaskPool::~TaskPool() {
  {
    std::lock_guard lock(mutex);
    closing = true;
    ++posts;
  }
  wanted.notify_all();
}

void TaskPool::reserveScratch(size_t bytes) {
  size_t lines = bytes / sizeof(CacheLine) + 1;
  std::lock_guard lock(mutex);
  if (lines <= seats.back().size())
    return;
  checkHostMemory(static_cast<double>(bytes * seats.size()));
  for (std::vector<CacheLine> &scratch : seats)
    scratch.resize(std::max(lines, scratch.size()));
}

void TaskPool::work(Job &job, std::unique_lock<std::mutex> &lock, bool alone) {
  Clock::duration arrival = parallel || watchers > 0 ? kHandOver : kWakeUp;
  size_t seat = freeSeats.back();
  freeSeats.pop_back();
  ++job.seated;
  void *scratch = seats[seat].data();
  lock.unlock();
  Clock::time_point start = alone ? Clock::now() : Clock::time_point();
  while (!pulse.stopped.load(std::memory_order_relaxed)) {
    int64_t task = job.nextTask.fetch_add(1, std::memory_order_relaxed);
    if (task >= job.taskCount)
      break;
    job.function(job.parameters, task, scratch);
    pulse.beat();
    int64_t left = job.taskCount - task - 1;
    if (alone && left > 1 &&
        (Clock::now() - start) / (task + 1) > arrival / left)
      break;
  }
  relock(lock);
  freeSeats.push_back(seat);
  std::erase(jobs, &job);
  job.exhausted = true;
  if (--job.seated == 0)
    job.finished.notify_one();
}

bool TaskPool::watch(std::unique_lock<std::mutex> &lock) {
  // One core is the launcher's, and those of taken seats have better to do.
  if (watchers + 1 >= seats.size() || watchers >= freeSeats.size())
    return false;
  uint64_t seen = posts;
  ++watchers;
  lock.unlock();
  spinUntil(kLongestWatch, [&] {
    std::this_thread::yield();
    return posts.load(std::memory_order_relaxed) != seen;
  });
  relock(lock);
  --watchers;
  return posts != seen;
}

void TaskPool::serve(std::unique_lock<std::mutex> &lock) {
  auto isCalled = [&] { return !jobs.empty() && !freeSeats.empty(); };
  while (!closing) {
    if (isCalled()) {
      work(*jobs.front(), lock);
    } else if (!watch(lock) && !isCalled()) {
      // A job that waits for a seat still needs its workers.
      if (wanted.wait_for(lock, Worker::kLongestIdle) ==
              std::cv_status::timeout &&
          jobs.empty())
        return;
    }
  }
}

void TaskPool::runOnHostThreads(Job &job) {
  auto join = [&] {
    std::unique_lock lock(mutex, std::defer_lock);
    relock(lock);
    if (!freeSeats.empty())
      work(job, lock);
  };
  // OpenMP ends the threads that a smaller team leaves out.
  parallel([](void *data) { (*static_cast<decltype(join) *>(data))(); }, &join,
           seats.size(), 0);
}

void TaskPool::run(TaskFunction function, const int64_t *parameters,
                   int64_t taskCount, bool mayBeBrief) {
  Job job{function, parameters, taskCount};
  std::unique_lock lock(mutex, std::defer_lock);
  relock(lock);
  if (mayBeBrief && seats.size() > 1 && !freeSeats.empty()) {
    work(job, lock, /*alone=*/true);
    if (!jobs.empty())
      wanted.notify_one();
    if (job.nextTask >= taskCount)
      return;
    job.exhausted = false;
  }
  if (parallel && taskCount > 1 && seats.size() > 1) {
    lock.unlock();
    runOnHostThreads(job);
    if (job.nextTask < taskCount)
      failCancelled();
    return;
  }
  bool hasSeat = !freeSeats.empty();
  size_t helpers =
      hasSeat ? std::min<size_t>(taskCount, freeSeats.size()) - 1 : 0;
  // Seats that are taken now may come free before the tasks run out.
  if (!hasSeat || (taskCount > 1 && seats.size() > 1)) {
    for (Worker &worker : workers)
      worker.ensureRunning(mutex, [this](auto &held) { serve(held); });
    jobs.push_back(&job);
    ++posts;
    // An older job may be counting on those that watch.
    for (size_t i = jobs.size() == 1 ? watchers : 0; i < helpers; ++i)
      wanted.notify_one();
  }
  if (hasSeat) {
    work(job, lock);
    if (!jobs.empty()) {
      wanted.notify_one();
    } else if (job.seated > 0) {
      lock.unlock();
      spinUntil(kLongestWatch, [&] { return job.seated == 0; });
      relock(lock);
    }
  }
  job.finished.wait(lock, [&] { return job.exhausted && job.seated == 0; });
  if (job.nextTask < taskCount)
    failCancelled();
}

} // namespace meshattn::runtime
