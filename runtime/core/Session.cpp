#include "core/Session.h"

#include "core/Artifact.h"
#include "core/Library.h"
#include "core/Polling.h"
#include "cpu/CpuDevice.h"
#include "cpu/Host.h"
#include "cuda/CudaDevice.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <map>
#include <set>

namespace meshattn::runtime {
namespace {

constexpr int kMaxThreads = 4096;

double chooseTimeout(double given) {
  constexpr double kForEver = 1e9;
  if (given == 0) {
    std::string_view text = getSetting("MESHATTN_TIMEOUT", "300");
    auto [end, error] = std::from_chars(text.begin(), text.end(), given);
    require(error == std::errc() && end == text.end() && given > 0,
            "MESHATTN_TIMEOUT is '", text,
            "', not a positive number of seconds");
  }
  require(given > 0, "the timeout is ", given, " seconds");
  return std::min(given, kForEver);
}

int64_t requestedSpare(int64_t given, MeshAttnCommunicatorKind communicator) {
  if (given != 0)
    return std::max<int64_t>(given, 0);
  // The in-process communicator permutes by copies, which take none.
  std::string_view text =
      getSetting("MESHATTN_SPARE_MULTIPROCESSORS",
                 communicator == MeshAttnCommunicatorInProcess ? "0" : "16");
  auto [end, error] = std::from_chars(text.begin(), text.end(), given);
  require(error == std::errc() && end == text.end() && given >= 0,
          "MESHATTN_SPARE_MULTIPROCESSORS is '", text, "', not a count");
  return given;
}

int64_t chooseSpare(int64_t given, MeshAttnCommunicatorKind communicator) {
  int64_t count = requestedSpare(given, communicator);
  if (communicator != MeshAttnCommunicatorNccl)
    return count;
  // NCCL would round a message's blocks up to a power of two.
  constexpr uint64_t kMostBlocks = 32;
  return static_cast<int64_t>(
      std::bit_floor(std::min<uint64_t>(count, kMostBlocks)));
}

/// Gives each of `rankCount` ranks a GPU, by default from `first` on.
std::vector<int> placeRanks(const Driver &driver, const int32_t *chosen,
                            int rankCount, int first) {
  int gpuCount = driver.deviceCount();
  std::vector<int> ordinals;
  for (int i = 0; i < rankCount; ++i) {
    int ordinal = chosen ? chosen[i] : (first + i) % gpuCount;
    require(ordinal >= 0 && ordinal < gpuCount, "there is no GPU ", ordinal,
            ": the driver sees ", gpuCount);
    ordinals.push_back(ordinal);
  }
  return ordinals;
}

std::string describeFirstCollective(const Schedule &schedule) {
  for (const Step &step : schedule.steps)
    if (step.command->action_as_Collective())
      return concat("'", labelOf(*step.command), "'");
  return "their results";
}

bool allReachEachOther(const Driver &driver, const std::set<int> &ordinals) {
  for (int ordinal : ordinals)
    for (int peer : ordinals)
      if (!CudaDevice::canReach(driver, ordinal, peer))
        return false;
  return true;
}

} // namespace

Session::Session(const MeshAttnSessionOptions &options,
                 std::unique_ptr<Communicator> callers)
    : deviceKind(options.device), chosenKind(options.communicator),
      totalRanks(options.rankCount ? options.rankCount : 1),
      comm(std::move(callers)) {
  require(totalRanks > 0 && options.firstRank >= 0 &&
              options.firstRank < totalRanks && options.localRankCount >= 0 &&
              options.localRankCount <= totalRanks - options.firstRank,
          options.localRankCount, " local ranks from rank ", options.firstRank,
          " on are not among ", totalRanks, " ranks");
  require(options.threadCount >= 0, "the thread count is ",
          options.threadCount);
  checkLimit(totalRanks, kMaxRanks, "ranks");
  checkLimit(options.threadCount, kMaxThreads, "threads");
  pulse.timeoutSeconds = chooseTimeout(options.timeoutSeconds);
  if (comm && chosenKind == MeshAttnCommunicatorAuto)
    chosenKind = MeshAttnCommunicatorCaller;
  require((chosenKind == MeshAttnCommunicatorCaller) == (comm != nullptr),
          "callbacks go with the caller's communicator, and with no other");
  require(isAsynchronous() || chosenKind != MeshAttnCommunicatorNccl,
          "NCCL needs GPUs, but this runs on the CPU; leave the choice of "
          "communicator open");
  require(!isAsynchronous() || chosenKind != MeshAttnCommunicatorMpi,
          "the MPI communicator is for the CPU; GPUs in an MPI job use NCCL");
  if (options.mpiJob || options.mpiCommunicator ||
      chosenKind == MeshAttnCommunicatorMpi)
    joinJob(options);
  else
    chooseRanks(options);

  bytesSent.resize(localRanks.size());
  watched.resize(localRanks.size());
  if (isAsynchronous()) {
    openGpus(options);
    spare = chooseSpare(options.spareMultiprocessors, chosenKind);
  } else {
    int share = std::max(1, allowedCores() / (job() ? job()->coreSharers : 1));
    devices.push_back(
        createCpuDevice(options.threadCount ? options.threadCount : share,
                        pulse, totalRanks == 1 ? options.parallel : nullptr));
    for (Rank &rank : localRanks)
      rank.device = devices.front().get();
  }
  for (Rank &rank : localRanks)
    rank.streams = {rank.device->createStream(/*urgent=*/false),
                    rank.device->createStream(/*urgent=*/true)};

  if (chosenKind == MeshAttnCommunicatorNccl) {
    comm = createNcclCommunicator(localRanks,
                                  deviceKind == MeshAttnDeviceEmulatedCuda,
                                  static_cast<int>(spare), pulse, job());
  } else if (chosenKind == MeshAttnCommunicatorMpi) {
    comm = createMpiCommunicator(localRanks.front(), *job());
  } else if (!comm) {
    chosenKind = MeshAttnCommunicatorInProcess;
    comm = createInProcessCommunicator(localRanks, isAsynchronous(), pulse);
  }
}

void Session::chooseRanks(const MeshAttnSessionOptions &options) {
  int localCount = options.localRankCount ? options.localRankCount
                                          : totalRanks - options.firstRank;
  checkLimit(localCount, kMaxLocalRanks, "ranks in one process");
  require(comm || localCount == totalRanks,
          "ranks in other processes need the caller's communicator, or an MPI "
          "job; give its callbacks, or set 'mpiJob'");
  for (int i = 0; i < localCount; ++i)
    localRanks.push_back({options.firstRank + i});
}

void Session::joinJob(const MeshAttnSessionOptions &options) {
  require(options.firstRank == 0 && options.localRankCount == 0,
          "in an MPI job each process has the rank that MPI gave it; leave "
          "'firstRank' and 'localRankCount' unset");
  require(
      chosenKind != MeshAttnCommunicatorInProcess,
      "the in-process communicator cannot join the processes of an MPI job");
  if (chosenKind == MeshAttnCommunicatorAuto)
    chosenKind =
        isAsynchronous() ? MeshAttnCommunicatorNccl : MeshAttnCommunicatorMpi;
  processes = std::make_unique<Job>(
      pulse, static_cast<const mpi::Comm *>(options.mpiCommunicator),
      totalRanks);
  localRanks.push_back({job()->rank});
  std::vector<MeshAttnDeviceKind> kinds = job()->allGather(deviceKind);
  if (std::ranges::count(kinds, deviceKind) != totalRanks)
    fail(MeshAttnCodeCommunication,
         "the processes use different kinds of device, so no collective could "
         "match; give each the same artifact and options");
}

Session::~Session() { drain(); }

void Session::openGpus(const MeshAttnSessionOptions &options) {
  const Driver &driver = Driver::get(deviceKind == MeshAttnDeviceEmulatedCuda);
  std::vector<int> ordinals = placeRanks(driver, options.deviceOrdinals,
                                         static_cast<int>(localRanks.size()),
                                         job() ? job()->nodeRank : 0);
  std::set<int> distinct(ordinals.begin(), ordinals.end());
  bool shared = distinct.size() < ordinals.size();
  if (chosenKind == MeshAttnCommunicatorAuto)
    chosenKind = shared || totalRanks == 1 ? MeshAttnCommunicatorInProcess
                                           : MeshAttnCommunicatorNccl;
  if (chosenKind == MeshAttnCommunicatorNccl && shared)
    fail(MeshAttnCodeUnavailable, "NCCL needs a GPU for each rank, but ",
         ordinals.size(), " ranks share ", distinct.size(),
         "; choose the in-process communicator");
  bool inProcess = chosenKind == MeshAttnCommunicatorInProcess;
  if (inProcess && !options.deviceOrdinals &&
      !allReachEachOther(driver, distinct))
    std::ranges::fill(ordinals, 0);

  std::map<int, CudaDevice *> opened;
  for (size_t i = 0; i < ordinals.size(); ++i) {
    CudaDevice *&device = opened[ordinals[i]];
    if (!device)
      device = static_cast<CudaDevice *>(
          devices
              .emplace_back(std::make_unique<CudaDevice>(driver, ordinals[i]))
              .get());
    localRanks[i].device = device;
  }
  if (inProcess)
    for (const auto &device : opened)
      for (const auto &peer : opened)
        device.second->enableAccessTo(*peer.second);
}

size_t Session::localIndex(int rank) const {
  int first = localRanks.front().number, last = localRanks.back().number;
  require(rank >= first && rank <= last, "rank ", rank,
          " is not in this process, which has ranks ", first, " to ", last);
  return rank - first;
}

void Session::checkMemory(uint64_t bytesPerRank, uint64_t hostBytes) const {
  auto forRanks = [&](size_t count) {
    return static_cast<double>(bytesPerRank) * static_cast<double>(count);
  };
  bool inHostMemory = deviceKind != MeshAttnDeviceCuda;
  checkHostMemory(static_cast<double>(hostBytes) +
                  forRanks(inHostMemory ? localRanks.size() : 0));
  if (isAsynchronous())
    for (const auto &device : devices)
      device->checkMemory(forRanks(
          std::ranges::count(localRanks, device.get(), &Rank::device)));
}

Shards Session::allocate(uint64_t bytes) const {
  Shards shards{bytes};
  for (const Rank &rank : localRanks)
    shards.memory.push_back(rank.device->reuse(bytes));
  if (!shards.memory.back())
    checkMemory(bytes, 0);
  // Even an empty shard has an address of its own.
  for (size_t i = 0; i < localRanks.size(); ++i)
    if (!shards.memory[i])
      shards.memory[i] =
          localRanks[i].device->allocate(std::max<uint64_t>(bytes, 1));
  return shards;
}

struct Session::LoadedImage {
  Device *device;
  std::string code;
  std::unique_ptr<Image> image;
};

std::shared_ptr<Image> Session::shareImage(Device &device,
                                           std::string_view code) {
  size_t hash = std::hash<std::string_view>()(code);
  for (auto [entry, last] = images.equal_range(hash); entry != last; ++entry)
    if (auto loaded = entry->second.lock();
        loaded && loaded->device == &device && loaded->code == code)
      return {loaded, loaded->image.get()};
  std::erase_if(images,
                [](const auto &entry) { return entry.second.expired(); });
  auto loaded =
      std::make_shared<LoadedImage>(LoadedImage{&device, std::string(code)});
  loaded->image = device.loadImage(loaded->code);
  images.emplace(hash, loaded);
  return {loaded, loaded->image.get()};
}

void Session::begin() {
  std::lock_guard guard(stopMutex);
  if (isStopped() && job())
    fail(MeshAttnCodeCommunication,
         "the processes fell out of step when an earlier call failed or was "
         "cancelled; start the job again");
  if (isStopped())
    comm->resume();
  pulse.stopped = false;
  active = true;
}

void Session::end() {
  std::lock_guard guard(stopMutex);
  active = false;
  if (failure)
    std::rethrow_exception(std::exchange(failure, nullptr));
}

void Session::stop(std::exception_ptr cause, bool isRequest) noexcept {
  std::lock_guard guard(stopMutex);
  if (!active || (failure && isRequest))
    return;
  if (failure) {
    // The first thread that notices a cancellation can say where it was.
    if (std::exchange(cancelled, false))
      failure = std::move(cause);
    return;
  }
  cancelled = isRequest;
  failure = std::move(cause);
  pulse.stopped = true;
  comm->interrupt();
}

void Session::cancel() {
  // Handing over the only reference orders the exception's end by `stopMutex`.
  // ThreadSanitizer cannot see the standard library's own reference count.
  std::exception_ptr cause;
  try {
    failCancelled();
  } catch (...) {
    cause = std::current_exception();
  }
  stop(std::move(cause), /*isRequest=*/true);
}

void Session::runTogether(size_t count,
                          const std::function<void(size_t)> &work) {
  begin();
  auto guarded = [&](size_t member) {
    try {
      work(member);
    } catch (...) {
      stop(std::current_exception());
    }
  };
  try {
    team.run(count, guarded);
  } catch (...) {
    stop(std::current_exception());
  }
  end();
}

void Session::confer(const char *purpose,
                     const std::function<void(const Job &)> &talk) {
  synchronize();
  useJob(purpose, talk);
}

void Session::useJob(const char *purpose,
                     const std::function<void(const Job &)> &talk) {
  runTogether(1, [&](size_t) {
    try {
      talk(*job());
    } catch (const Error &error) {
      fail(error.code, "rank ", job()->rank, " failed to ", purpose, ": ",
           error.what());
    }
  });
}

void Session::compareArtifacts(const Artifact &artifact,
                               const Schedule &schedule) {
  std::vector<uint64_t> checksums;
  if (job())
    confer("compare artifacts", [&](const Job &job) {
      checksums = job.allGather(artifact.checksum());
    });
  for (size_t other = 0; other < checksums.size(); ++other)
    if (checksums[other] != artifact.checksum())
      fail(MeshAttnCodeCommunication, "rank ", other,
           " holds a different artifact than rank ", job()->rank, ", so ",
           describeFirstCollective(schedule),
           " could not match; give every process the same file");
}

void Session::compareSizes(const Artifact &artifact, const Sizes *sizes,
                           const Permutation *layout) {
  if (!job() || (artifact.sizeNames.empty() && artifact.program->layout() < 0))
    return;
  // The layout's hash follows the sizes.
  size_t count = artifact.sizeNames.size() + 1;
  Sizes mine(count, -1), all(count * totalRanks);
  if (sizes)
    *std::ranges::copy(*sizes, mine.begin()).out = layout ? layout->hash : 0;
  useJob("compare sizes", [&](const Job &job) {
    std::string bytes = job.allGatherBytes(
        mine.data(), static_cast<int>(count * sizeof(int64_t)));
    std::memcpy(all.data(), bytes.data(), bytes.size());
  });
  for (size_t i = 0; sizes && i < all.size(); ++i) {
    if (all[i] < 0)
      fail(MeshAttnCodeCommunication, "rank ", i / count,
           " has refused this run, and its error says why");
    if (all[i] == mine[i % count])
      continue;
    require(i % count != count - 1,
            "the processes disagree on the layout: ranks ", job()->rank,
            " and ", i / count,
            " hold different ones; give every process the same");
    require(false, "the processes disagree on the size ",
            artifact.sizeNames[i % count], ": it is ", mine[i % count],
            " on rank ", job()->rank, " and ", all[i], " on rank ", i / count);
  }
}

void Session::prepare(const Artifact &artifact,
                      std::span<const Schedule> schedules) {
  runTogether(1, [&](size_t) { comm->prepare(artifact, schedules); });
}

bool Session::isCapturing() const {
  auto count = std::ranges::count_if(localRanks, [](const Rank &rank) {
    return rank.streams[kCompute]->isCapturing();
  });
  require(count == 0 || count == std::ssize(localRanks), "the streams of only ",
          count, " of ", localRanks.size(),
          " ranks are capturing a CUDA graph; capture them all");
  return count > 0;
}

void Session::watch(size_t rank, Stream &stream, const char *label) {
  // A caller that waits on its own streams never lets the events be reused.
  constexpr size_t kMostWatched = 4096;
  Watched &mine = watched[rank];
  size_t index = mine.issued++;
  if (index >= kMostWatched)
    return;
  if (index == mine.marks.size())
    mine.marks.emplace_back("", localRanks[rank].device->createEvent(false));
  mine.marks[index].first = label;
  stream.record(*mine.marks[index].second);
}

void Session::pollRank(size_t rank, const std::function<bool()> &isDone) {
  Watched &mine = watched[rank];
  StallTimer stall(pulse);
  pollUntil([&] {
    if (isDone())
      return true;
    // Stopping aborts NCCL, whose collectives then seem to pass.
    if (isStopped())
      failCancelled();
    while (mine.isNamed() && localRanks[rank].device->isReached(
                                 *mine.marks[mine.passed].second)) {
      ++mine.passed;
      pulse.beat();
    }
    comm->poll();
    if (mine.passed < mine.issued)
      stall.check([] { return "the other ranks"; });
    return false;
  });
  comm->poll();
}

void Session::awaitStream(size_t rank, Stream &stream) {
  pollRank(rank, [&] { return stream.isIdle(); });
}

void Session::awaitStreams(size_t index) {
  const Rank &rank = localRanks[index];
  Watched &mine = watched[index];
  try {
    pollRank(index, [&] {
      return std::ranges::all_of(rank.streams, &Stream::isIdle);
    });
  } catch (const Error &error) {
    if (error.code == MeshAttnCodeDevice || !mine.isNamed())
      throw;
    failIn(rank.number, mine.marks[mine.passed].first.c_str(), error);
  }
  mine.issued = mine.passed = 0;
}

void Session::synchronize() {
  if (unreported)
    std::rethrow_exception(std::exchange(unreported, nullptr));
  if (!busy)
    return;
  require(!isCapturing(),
          "cannot wait for the GPUs while their streams capture a CUDA graph");
  runTogether(1, [&](size_t) {
    for (size_t rank = 0; rank < localRanks.size(); ++rank)
      awaitStreams(rank);
  });
  busy = false;
}

void Session::drain() noexcept {
  try {
    synchronize();
  } catch (...) {
    unreported = std::current_exception();
  }
}

} // namespace meshattn::runtime
