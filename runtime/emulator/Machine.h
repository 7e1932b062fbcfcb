// The emulated devices and the work queued on them.
//
// Streams and events only add edges to a graph of work. Nothing runs until the
// host waits for a node, and then only what that node depends on, so a missing
// dependency gives a wrong result rather than a lucky one. One mutex guards it
// all; the waiting thread runs the work, and a kernel uses every core.

#ifndef MESHATTN_RUNTIME_EMULATOR_MACHINE_H
#define MESHATTN_RUNTIME_EMULATOR_MACHINE_H

#include "emulator/GlobalMemory.h"

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <random>
#include <utility>

namespace meshattn::emulator {

using Time = std::chrono::steady_clock::time_point;
struct Capture;
struct Device;
struct Work;
using WorkRef = std::shared_ptr<Work>;

/// A point that work on several devices must reach together: a collective, or a
/// send and its receive.
struct Meeting {
  virtual ~Meeting() = default;
  virtual void transfer() = 0;
  virtual std::string describe() const = 0;
  /// Whether an abort has called the meeting off. Throws if it cannot succeed.
  virtual bool isCancelled() = 0;
  virtual void noteFailure(const Failure &failure) = 0;
  /// Once the members here have started: whether those in other processes have.
  virtual bool meetElsewhere() { return true; }
  /// Whether it needs something from another thread or process.
  virtual bool awaitsOthers() const = 0;

  std::vector<WorkRef> members; // Null until that member has made its call.
  bool done = false;
};

struct Work {
  Device &device;
  uint64_t serial;
  std::vector<WorkRef> after;
  std::function<void()> run;
  std::vector<std::shared_ptr<Meeting>> meetings;
  std::optional<Time> finished, stalledSince;
};

/// What comes before a point in a capture. Outside one, nothing.
struct CapturePoint {
  std::shared_ptr<Capture> capture;
  std::set<size_t> nodes;
};

struct Stream {
  Device &device;
  bool followsDefault = false; // Ordered with the device's default stream.
  int priority = 0;            // As in CUDA, the lower the more urgent.
  WorkRef last;
  CapturePoint captured;
};

/// A device and its primary context, which is the only kind there is.
struct Device {
  explicit Device(int ordinal) : ordinal(ordinal) {}
  int ordinal;
  unsigned retains = 0;
  std::optional<Failure> failure; // Sticks until the context is destroyed.
  Stream defaultStream{*this};
  std::vector<WorkRef> beforeDefault; // From streams that follow the default.
  Stream communication{*this}; // Orders NCCL calls, across communicators.
  std::map<uint64_t, WorkRef> pending; // By serial.

  /// Throws unless the context is alive and has not failed.
  void checkUsable() const;
};

/// Opaque handles. None is reused, so a stale one is always caught.
template <typename T>
class Handles {
public:
  explicit Handles(const char *kind) : kind(kind) {}

  template <typename Handle>
  Handle add(std::shared_ptr<T> object) {
    objects[next += 16] = std::move(object);
    return reinterpret_cast<Handle>(next); // NOLINT(performance-no-int-to-ptr)
  }
  const std::shared_ptr<T> &at(const void *handle) const {
    auto found = objects.find(reinterpret_cast<uintptr_t>(handle));
    if (found == objects.end())
      fail(CUDA_ERROR_INVALID_HANDLE, "the ", kind,
           " is null, destroyed or not a ", kind);
    return found->second;
  }
  std::shared_ptr<T> remove(const void *handle) {
    std::shared_ptr<T> object = at(handle);
    objects.erase(reinterpret_cast<uintptr_t>(handle));
    return object;
  }
  template <typename Predicate>
  void removeIf(Predicate predicate) {
    std::erase_if(objects,
                  [&](const auto &entry) { return predicate(*entry.second); });
  }

private:
  const char *kind;
  // Starting from the table's own address keeps kinds apart.
  uintptr_t next = reinterpret_cast<uintptr_t>(this) << 16;
  std::map<uintptr_t, std::shared_ptr<T>> objects;
};

/// The `MESHATTN_EMULATOR_*` variables, as of the last `cuInit`.
struct Settings {
  uint64_t devices, memory, arch, multiprocessors, seed, timeoutSeconds,
      ncclVersion;
  static Settings fromEnvironment();
};

using Tally = std::map<std::string, uint64_t>;
struct Counts {
  Tally instructions, launches, nccl, groups;
};

/// All members need `mutex` held. Those that wait release it meanwhile.
class Machine {
public:
  static Machine &get();

  void initialize();
  const Settings &settings() const;
  Device &device(int ordinal);
  /// The context that is current on this thread, usable or not, or null.
  static Device *&currentContext();
  Device &currentDevice() const;
  /// A stream, or the default stream of `device` for the null handle.
  Stream &stream(cuda::CUstream handle, Device &device);

  WorkRef enqueue(Stream &stream, std::function<void()> run = {});
  /// Makes `work` the next thing on `stream`.
  static void append(Stream &stream, const WorkRef &work);
  /// Runs what `work` needs, as far as is possible now. Returns whether it is
  /// finished, and throws its device's failure.
  bool poll(const WorkRef &work);
  void synchronize(WorkRef work);
  void synchronize(Device &device);
  /// Drops the pending work of `device`.
  void discardWork(Device &device);

  /// Blocks until `isReady`. Returns false if no other thread is going to help:
  /// all of them wait here too, or nothing has happened for the timeout.
  bool waitForOtherThreads(const std::function<bool()> &isReady);
  /// Tells waiting threads that something they may need has happened.
  void wake();

  std::mutex mutex;
  GlobalMemory memory;
  Handles<Stream> streams{"stream"};
  Counts counts;
  /// Other processes may help too, and they wake nobody.
  bool spansProcesses = false;

private:
  std::vector<WorkRef> schedule(const WorkRef &target);
  bool step(Work &work);
  bool step(Meeting &meeting);
  void finish(Work &work);
  void failDevice(Device &device, const Failure &failure);
  void failMeeting(Meeting &meeting, const Failure &failure);
  void failDeadlock(const WorkRef &target);
  bool advance(const WorkRef &target);
  Time deadline(Time since) const;

  std::optional<Settings> current;
  std::map<int, Device> devices;
  std::mt19937_64 random;
  uint64_t nextSerial = 0;

  std::condition_variable_any changed;
  uint64_t generation = 0;
  unsigned stalledThreads = 0; // Those that have seen this generation.
  Time lastActivity;
};

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_MACHINE_H
