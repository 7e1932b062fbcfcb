#include "core/Session.h"

#include "core/Artifact.h"
#include "core/Error.h"
#include "core/Polling.h"
#include "cpu/CpuDevice.h"
#include "cpu/Host.h"
#include "cuda/CudaDevice.h"

#include <algorithm>
#include <map>
#include <set>

namespace meshattn::runtime {
namespace {

constexpr int kMaxThreads = 4096;

/// Gives each of `rankCount` ranks a GPU.
std::vector<int> placeRanks(const Driver &driver, const int32_t *chosen,
                            int rankCount) {
  int gpuCount = driver.deviceCount();
  std::vector<int> ordinals;
  for (int i = 0; i < rankCount; ++i) {
    int ordinal = chosen ? chosen[i] : i % gpuCount;
    require(ordinal >= 0 && ordinal < gpuCount, "there is no GPU ", ordinal,
            ": the driver sees ", gpuCount);
    ordinals.push_back(ordinal);
  }
  return ordinals;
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
  int localCount = options.localRankCount ? options.localRankCount
                                          : totalRanks - options.firstRank;
  checkLimit(totalRanks, kMaxRanks, "ranks");
  checkLimit(localCount, kMaxLocalRanks, "ranks in one process");
  checkLimit(options.threadCount, kMaxThreads, "threads");
  if (comm && chosenKind == MeshAttnCommunicatorAuto)
    chosenKind = MeshAttnCommunicatorCaller;
  require((chosenKind == MeshAttnCommunicatorCaller) == (comm != nullptr),
          "callbacks go with the caller's communicator, and with no other");
  require(comm || localCount == totalRanks,
          "ranks in other processes need the caller's communicator; give its "
          "callbacks");

  for (int i = 0; i < localCount; ++i)
    localRanks.push_back({options.firstRank + i});
  bytesSent.resize(localCount);
  if (isAsynchronous()) {
    openGpus(options);
  } else {
    require(chosenKind != MeshAttnCommunicatorNccl,
            "NCCL needs GPUs, but this runs on the CPU; choose the in-process "
            "communicator");
    devices.push_back(createCpuDevice(
        options.threadCount ? options.threadCount : allowedCores(), stopped));
    for (Rank &rank : localRanks)
      rank.device = devices.front().get();
  }
  for (Rank &rank : localRanks)
    rank.streams = {rank.device->createStream(), rank.device->createStream()};

  if (chosenKind == MeshAttnCommunicatorNccl) {
    comm = createNcclCommunicator(localRanks,
                                  deviceKind == MeshAttnDeviceEmulatedCuda);
  } else if (!comm) {
    chosenKind = MeshAttnCommunicatorInProcess;
    comm = createInProcessCommunicator(localRanks, isAsynchronous());
  }
}

Session::~Session() { drain(); }

void Session::openGpus(const MeshAttnSessionOptions &options) {
  const Driver &driver = Driver::get(deviceKind == MeshAttnDeviceEmulatedCuda);
  std::vector<int> ordinals = placeRanks(driver, options.deviceOrdinals,
                                         static_cast<int>(localRanks.size()));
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
  checkMemory(bytes, 0);
  Shards shards{bytes};
  // Even an empty shard has an address of its own.
  for (const Rank &rank : localRanks)
    shards.memory.push_back(
        rank.device->allocate(std::max<uint64_t>(bytes, 1)));
  return shards;
}

std::shared_ptr<Shards> Session::shareWorkspace(uint64_t bytes) {
  std::shared_ptr<Shards> shared = workspace.lock();
  if (!shared || shared->bytes < bytes)
    workspace = shared = std::make_shared<Shards>(allocate(bytes));
  return shared;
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
  if (stopped)
    comm->resume();
  stopped = false;
  active = true;
}

void Session::end() {
  std::lock_guard guard(stopMutex);
  active = false;
  if (failure)
    std::rethrow_exception(std::exchange(failure, nullptr));
}

void Session::stop(std::exception_ptr cause) noexcept {
  std::lock_guard guard(stopMutex);
  if (!active || failure)
    return;
  failure = std::move(cause);
  stopped = true;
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
  stop(std::move(cause));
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

void Session::prepare(std::span<const Schedule> schedules) {
  runTogether(1, [&](size_t) { comm->prepare(schedules); });
}

void Session::synchronize() {
  if (unreported)
    std::rethrow_exception(std::exchange(unreported, nullptr));
  if (!busy)
    return;
  runTogether(1, [&](size_t) {
    for (const Rank &rank : localRanks)
      for (const auto &stream : rank.streams)
        pollUntil([&] {
          if (stream->isIdle())
            return true;
          if (isStopped())
            failCancelled();
          comm->poll();
          return false;
        });
    comm->poll();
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
