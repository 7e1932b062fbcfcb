#include "comm/NcclWatchdog.h"

#include <optional>
#include <utility>

namespace meshattn::runtime {

NcclWatchdog::NcclWatchdog(const Pulse &pulse, std::function<void()> revokeAll,
                           std::function<void()> abortAll)
    : pulse(pulse), revokeAll(std::move(revokeAll)),
      abortAll(std::move(abortAll)),
      thread(std::bind_front(&NcclWatchdog::watch, this)) {}

NcclWatchdog::Use::Use(NcclWatchdog &owner) : owner(owner) {
  std::lock_guard lock(owner.mutex);
  owner.check();
  ++owner.users;
}

NcclWatchdog::Use::~Use() {
  owner.noteProgress();
  std::lock_guard lock(owner.mutex);
  --owner.users;
  owner.usersChanged.notify_all();
}

void NcclWatchdog::callBlocking(const std::function<void()> &call) {
  std::unique_lock lock(mutex);
  ++blockedUsers;
  usersChanged.notify_all();
  lock.unlock();
  call();
  lock.lock();
  --blockedUsers;
  check();
}

void NcclWatchdog::check() const {
  if (aborted && causeCode == MeshAttnCodeCancelled)
    failCancelled();
  if (aborted)
    throw Error(causeCode, causeMessage);
}

void NcclWatchdog::abort() { abort(MeshAttnCodeCancelled, ""); }

void NcclWatchdog::abort(MeshAttnCode code, const std::string &message) {
  std::call_once(abortOnce, [&] {
    // Far longer than a call takes that only launches a kernel.
    constexpr std::chrono::seconds kGrace(1);
    std::unique_lock lock(mutex);
    causeCode = code;
    causeMessage = message;
    aborted = true;
    auto isUnused = [&] { return users == 0; };
    usersChanged.wait_for(lock, kGrace, isUnused);
    usersChanged.wait(lock, [&] { return users == blockedUsers; });
    if (!isUnused()) {
      lock.unlock();
      revokeAll();
      lock.lock();
      usersChanged.wait_for(lock, kGrace, isUnused);
    }
    lock.unlock();
    abortAll();
  });
}

void NcclWatchdog::watch(const std::stop_token &ended) {
  std::chrono::duration<double> period(std::min(pulse.timeoutSeconds / 4, 1.0));
  std::condition_variable_any alarm;
  std::optional<StallTimer> stall;
  try {
    std::unique_lock lock(mutex);
    for (uint64_t seen = 0; !alarm.wait_for(
             lock, ended, period, [&] { return ended.stop_requested(); });) {
      uint64_t now = progress;
      if (std::exchange(seen, now) != now || users == 0)
        stall.reset();
      else if (stall)
        stall->check([] { return "NCCL to reach the other ranks"; });
      else
        stall.emplace(pulse);
    }
  } catch (const Error &error) {
    abort(error.code, error.what());
  }
}

} // namespace meshattn::runtime
