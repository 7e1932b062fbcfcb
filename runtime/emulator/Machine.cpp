#include "emulator/Machine.h"

#include <dirent.h>

#include <algorithm>
#include <charconv>
#include <unordered_set>

namespace meshattn::emulator {
namespace {

Time now() { return std::chrono::steady_clock::now(); }

uint64_t readSetting(const char *name, uint64_t fallback, uint64_t most) {
  const char *found = std::getenv(name);
  std::string_view text = found ? found : "";
  if (text.empty())
    return fallback;
  uint64_t value = 0;
  auto [end, error] =
      std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || *end || value > most)
    fail(CUDA_ERROR_INVALID_VALUE, name, " is '", text,
         "', not a whole number up to ", most);
  return value;
}

/// Zero if the system does not say.
unsigned countProcessThreads() {
  unsigned count = 0;
  if (DIR *tasks = opendir("/proc/self/task")) {
    while (const dirent *entry = readdir(tasks))
      count += entry->d_name[0] != '.';
    closedir(tasks);
  }
  return count;
}

bool hasStarted(const WorkRef &work) {
  return work && std::ranges::all_of(work->after, [](const WorkRef &earlier) {
           return earlier->finished.has_value();
         });
}

std::vector<std::shared_ptr<Meeting>>
openMeetings(const std::vector<WorkRef> &works) {
  std::vector<std::shared_ptr<Meeting>> open;
  std::unordered_set<const Meeting *> seen;
  for (const WorkRef &work : works)
    for (const std::shared_ptr<Meeting> &meeting : work->meetings)
      if (!meeting->done && seen.insert(meeting.get()).second)
        open.push_back(meeting);
  return open;
}

} // namespace

Settings Settings::fromEnvironment() {
  Settings settings{
      .devices = readSetting("MESHATTN_EMULATOR_DEVICES", 64, 65536),
      .memory = readSetting("MESHATTN_EMULATOR_MEMORY", uint64_t{16} << 30,
                            UINT64_MAX),
      .arch = readSetting("MESHATTN_EMULATOR_ARCH", 90, UINT64_MAX),
      .multiprocessors =
          readSetting("MESHATTN_EMULATOR_MULTIPROCESSORS", 3, 65536),
      .seed = readSetting("MESHATTN_EMULATOR_SEED", 0, UINT64_MAX),
      .timeoutSeconds = readSetting("MESHATTN_EMULATOR_TIMEOUT", 60, 1000000),
      .ncclVersion = readSetting("MESHATTN_EMULATOR_NCCL", 22809, INT32_MAX)};
  if (settings.arch != 80 && settings.arch != 86 && settings.arch != 90 &&
      settings.arch != 100)
    fail(CUDA_ERROR_INVALID_VALUE, "MESHATTN_EMULATOR_ARCH is ", settings.arch,
         ", not 80, 86, 90 or 100");
  if (settings.multiprocessors == 0)
    fail(CUDA_ERROR_INVALID_VALUE, "MESHATTN_EMULATOR_MULTIPROCESSORS is 0");
  if (settings.devices == 0)
    fail(CUDA_ERROR_NO_DEVICE, "no device: MESHATTN_EMULATOR_DEVICES is 0");
  return settings;
}

void Device::checkUsable() const {
  if (!retains)
    fail(CUDA_ERROR_INVALID_CONTEXT, "the context of device ", ordinal,
         " has been destroyed");
  if (failure)
    throw Failure(*failure);
}

Machine &Machine::get() {
  // Never destroyed: callers free their resources in static destructors.
  static auto *machine = new Machine;
  return *machine;
}

void Machine::initialize() {
  current = Settings::fromEnvironment();
  random.seed(current->seed);
}

const Settings &Machine::settings() const {
  if (!current)
    fail(CUDA_ERROR_NOT_INITIALIZED, "cuInit has not been called");
  return *current;
}

Device &Machine::device(int ordinal) {
  if (static_cast<uint64_t>(ordinal) >= settings().devices)
    fail(CUDA_ERROR_INVALID_DEVICE, "there is no device ", ordinal, " among ",
         settings().devices);
  return devices.try_emplace(ordinal, ordinal).first->second;
}

Device *&Machine::currentContext() {
  thread_local Device *context = nullptr;
  return context;
}

Device &Machine::currentDevice() const {
  settings();
  Device *device = currentContext();
  if (!device)
    fail(CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
  device->checkUsable();
  return *device;
}

Stream &Machine::stream(cuda::CUstream handle, Device &device) {
  constexpr uintptr_t kLegacyStream = 1;
  if (reinterpret_cast<uintptr_t>(handle) <= kLegacyStream)
    return device.defaultStream;
  Stream &found = *streams.at(handle);
  if (&found.device != &device)
    fail(CUDA_ERROR_INVALID_HANDLE, "the stream belongs to device ",
         found.device.ordinal, ", not to device ", device.ordinal);
  return found;
}

WorkRef Machine::enqueue(Stream &stream, std::function<void()> run) {
  auto work = std::make_shared<Work>(
      Work{stream.device, nextSerial++, {}, std::move(run)});
  stream.device.pending[work->serial] = work;
  append(stream, work);
  return work;
}

void Machine::append(Stream &stream, const WorkRef &work) {
  Device &device = stream.device;
  auto follow = [&](const WorkRef &earlier) {
    if (earlier && earlier != work && !earlier->finished)
      work->after.push_back(earlier);
  };
  follow(std::exchange(stream.last, work));
  if (stream.followsDefault) {
    follow(device.defaultStream.last);
    device.beforeDefault.push_back(work);
  } else if (&stream == &device.defaultStream) {
    std::ranges::for_each(std::exchange(device.beforeDefault, {}), follow);
  }
}

/// The unfinished work that `target` needs, dependencies first. Where there is
/// a choice the newest goes first, which is the order least expected.
std::vector<WorkRef> Machine::schedule(const WorkRef &target) {
  std::vector<WorkRef> order;
  std::unordered_set<const void *> seen;
  std::vector<std::pair<WorkRef, bool>> stack = {{target, false}};
  while (!stack.empty()) {
    auto [work, isExpanded] = std::move(stack.back());
    stack.pop_back();
    if (isExpanded)
      order.push_back(work);
    if (!work || work->finished || !seen.insert(work.get()).second)
      continue;
    std::vector<WorkRef> needs = work->after;
    for (const std::shared_ptr<Meeting> &meeting : work->meetings)
      if (!meeting->done && seen.insert(meeting.get()).second)
        needs.insert(needs.end(), meeting->members.begin(),
                     meeting->members.end());
    std::erase(needs, nullptr);
    if (settings().seed)
      std::ranges::shuffle(needs, random);
    else
      std::ranges::sort(needs, {}, &Work::serial);
    stack.emplace_back(work, true);
    for (WorkRef &need : needs)
      stack.emplace_back(std::move(need), false);
  }
  return order;
}

void Machine::finish(Work &work) {
  work.finished = now();
  work.after.clear();
  work.run = nullptr;
  work.meetings.clear();
  wake();
  work.device.pending.erase(work.serial);
}

void Machine::discardWork(Device &device) {
  while (!device.pending.empty()) {
    WorkRef work = device.pending.begin()->second;
    finish(*work);
  }
}

void Machine::failDevice(Device &device, const Failure &failure) {
  if (!device.failure)
    device.failure = failure;
  discardWork(device);
}

void Machine::failMeeting(Meeting &meeting, const Failure &failure) {
  meeting.done = true;
  meeting.noteFailure(failure);
  for (const WorkRef &member : meeting.members)
    if (member && !member->finished)
      failDevice(member->device, failure);
}

bool Machine::step(Meeting &meeting) {
  if (meeting.done)
    return false;
  try {
    if (!meeting.isCancelled()) {
      if (!std::ranges::all_of(meeting.members, hasStarted) ||
          !meeting.meetElsewhere())
        return false;
      meeting.transfer();
    }
    meeting.done = true;
    wake();
  } catch (const Failure &failure) {
    failMeeting(meeting, failure);
  }
  return true;
}

/// Takes `work`, whose dependencies are finished, as far as it goes.
bool Machine::step(Work &work) {
  bool moved = false, isMet = true;
  for (const std::shared_ptr<Meeting> &meeting : std::vector(work.meetings)) {
    moved |= step(*meeting);
    isMet &= meeting->done;
  }
  if (!isMet || work.finished)
    return moved;
  try {
    if (work.run)
      work.run();
    finish(work);
  } catch (const Failure &failure) {
    failDevice(work.device, failure);
  }
  return true;
}

void Machine::failDeadlock(const WorkRef &target) {
  constexpr size_t kMostListed = 4;
  std::vector<std::shared_ptr<Meeting>> open = openMeetings(schedule(target));
  std::string message = "NCCL deadlock";
  for (size_t i = 0; i < std::min(open.size(), kMostListed); ++i)
    message += (i ? "; " : ": ") + open[i]->describe();
  message +=
      ". All ranks must issue calls in one order, and group a send and a "
      "receive that progress together";
  Failure failure(CUDA_ERROR_LAUNCH_FAILED, message);
  for (const std::shared_ptr<Meeting> &meeting : open)
    failMeeting(*meeting, failure);
  failDevice(target->device, failure);
}

/// Returns false if `target` needs a call that has not been made yet.
bool Machine::advance(const WorkRef &target) {
  std::vector<WorkRef> order = schedule(target);
  for (bool moved = true; moved && !target->finished;) {
    moved = false;
    for (const WorkRef &work : order)
      if (!work->finished && hasStarted(work))
        moved |= step(*work);
  }
  if (target->finished)
    return true;
  for (const std::shared_ptr<Meeting> &meeting : openMeetings(order))
    if (meeting->awaitsOthers())
      return false;
  failDeadlock(target);
  return true;
}

Time Machine::deadline(Time since) const {
  return std::max(since, lastActivity) +
         std::chrono::seconds(settings().timeoutSeconds);
}

bool Machine::poll(const WorkRef &work) {
  // Another process's work cannot be seen, so a caller that polls keeps time.
  if (!advance(work) && !spansProcesses) {
    work->stalledSince = work->stalledSince.value_or(now());
    if (now() > deadline(*work->stalledSince))
      failDeadlock(work);
  }
  work->device.checkUsable();
  return work->finished.has_value();
}

void Machine::synchronize(WorkRef work) {
  if (!waitForOtherThreads([&] { return advance(work); }))
    failDeadlock(work);
  work->device.checkUsable();
}

void Machine::synchronize(Device &device) {
  Stream all{device};
  std::vector<WorkRef> earlier;
  earlier.reserve(device.pending.size());
  for (const auto &[serial, work] : device.pending)
    earlier.push_back(work);
  WorkRef marker = enqueue(all);
  marker->after = std::move(earlier);
  synchronize(marker);
}

void Machine::wake() {
  ++generation;
  stalledThreads = 0;
  lastActivity = now();
  changed.notify_all();
}

bool Machine::waitForOtherThreads(const std::function<bool()> &isReady) {
  // A thread that exits tells nobody, so the threads are counted now and then.
  constexpr std::chrono::milliseconds kRecount(250);
  Time start = now();
  while (!isReady()) {
    if (spansProcesses) {
      if (now() > deadline(start))
        return false;
      changed.wait_for(mutex, std::chrono::milliseconds(1));
      continue;
    }
    ++stalledThreads;
    for (uint64_t seen = generation; seen == generation;
         changed.wait_for(mutex, kRecount))
      if (stalledThreads == countProcessThreads() || now() > deadline(start)) {
        --stalledThreads;
        return false;
      }
  }
  return true;
}

} // namespace meshattn::emulator
