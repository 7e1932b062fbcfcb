//===- Nccl.cpp - Collectives through NCCL --------------------------------===//
//
// Each rank has a root communicator over all ranks, which carries nothing. It
// is non-blocking, so that making it, and splitting it, are polls that can give
// up. Data goes through blocking ones, since a non-blocking one starts a thread
// for each call: one split for each kind of group that a program uses, and one
// for permutes and all-to-alls with counts, whose kernels take only the
// multiprocessors that ours leave.
//
// NCCL connects and allocates in the first call of each kind, and a kernel that
// another thread has launched can block that for ever. So `prepare` makes those
// calls for all local ranks in one group, where NCCL connects before it
// launches.
//
//===----------------------------------------------------------------------===//

#include "comm/Communicator.h"
#include "comm/Job.h"
#include "comm/NcclWatchdog.h"
#include "core/Artifact.h"
#include "core/Error.h"
#include "core/Polling.h"
#include "cuda/CudaDevice.h"

#include <future>
#include <map>
#include <set>

namespace meshattn::runtime {
using namespace cuda;
namespace {

ncclDataType_t toNccl(MeshAttnType type) {
  // fp8 and f64 are only moved, so integers of their sizes serve.
  constexpr std::array kTypes = {ncclFloat32, ncclFloat16, ncclBfloat16,
                                 ncclInt32,   ncclUint8,   ncclInt8,
                                 ncclInt64,   ncclUint8,   ncclInt64};
  static_assert(kTypes.size() == MeshAttnTypeF64 + 1);
  return kTypes[type];
}

void checkVersion(const NcclApi &nccl, size_t localRanks) {
  int version = 0;
  nccl.ncclGetVersion(&version);
  // Before that, communicators made in one group share that thread's state.
  constexpr int kFirstForThreads = 22600;
  if (localRanks > 1 && version < kFirstForThreads)
    fail(MeshAttnCodeUnsupported, "NCCL ", version / 10000, ".",
         version / 100 % 100, ".", version % 100, " cannot drive ", localRanks,
         " ranks in one process; install 2.26 or later, run a process for each "
         "rank, or choose the in-process communicator");
}

class NcclCommunicator : public Communicator {
public:
  NcclCommunicator(std::span<const Rank> ranks, const NcclApi &nccl,
                   int permuteBlocks, const Pulse &pulse, const Job *job)
      : ranks(ranks), nccl(nccl), permuteBlocks(permuteBlocks), pulse(pulse),
        root(ranks.size()), batches(ranks.size()),
        watchdog(pulse, [this] { revokeAll(); }, [this] { abortAll(); }) {
    checkVersion(nccl, ranks.size());
    int count = job ? job->size : static_cast<int>(ranks.size());
    world.append(1, count);
    ncclUniqueId id{};
    if (ranks.front().number == 0)
      check(nccl.ncclGetUniqueId(&id));
    if (job)
      id = job->allGather(id).front();
    for (const Rank &rank : ranks)
      scratch.push_back(rank.device->allocate(2 * scratchHalf()));
    ncclConfig_t config{.blocking = 0};
    try {
      Use use(watchdog);
      forAllRanks(root, [&](int rank) {
        check(nccl.ncclCommInitRankConfig(&root[local(rank)], count, id, rank,
                                          &config));
      });
    } catch (...) {
      watchdog.abort();
      throw;
    }
  }

  ~NcclCommunicator() override {
    if (!watchdog.isAborted())
      awaitEnds(endAll(with(root, carriers()), nccl.ncclCommDestroy));
  }

  const char *name() const override { return "nccl"; }

  void prepare(const Artifact &artifact,
               std::span<const Schedule> schedules) override {
    Use use(watchdog);
    // Every process must make these calls, even if its rank skips the command.
    std::set<Variant> variants;
    findVariants(Commands(artifact.program->commands()), variants);
    std::set<Link> links;
    for (const Schedule &schedule : schedules)
      for (const MeshAttnCollective &call : schedule.collectives) {
        if ((call.kind != MeshAttnCollectivePermute && !call.sendBytes) ||
            !movesData(call))
          continue;
        // Whatever this run's counts are, another's may join any two members.
        for (int receiver : receiversOf(call))
          links.emplace(call.rank, receiver);
        for (int sender : sendersOf(call))
          links.emplace(sender, call.rank);
      }
    for (const Variant &variant : variants) {
      if (!comms.contains(variant.group))
        split(variant.group);
      if (variant.group && warmVariants.insert(variant).second)
        warmUp(variant);
    }
    std::erase_if(links,
                  [&](Link link) { return !warmLinks.insert(link).second; });
    if (!links.empty())
      warmUp(links);
  }

  void issue(const MeshAttnCollective &collective,
             const format::Collective &stored, const Kernel *) override {
    std::vector<MeshAttnCollective> &batch = batches[local(collective.rank)];
    batch.push_back(collective);
    if (collective.followers > 0)
      return;
    Use use(watchdog);
    CudaDevice::Scope scope(deviceOf(collective.rank));
    ncclComm_t comm = comms.at(keyOf(stored))[local(collective.rank)];
    // Only once this returns is the kernel on its stream.
    grouped({&comm, 1}, [&] {
      for (const MeshAttnCollective &call : batch)
        if (call.kind == MeshAttnCollectiveAllToAll && isPointToPoint(stored))
          enqueuePieces(call, comm, call.members);
        else
          enqueue(call, comm);
    });
    batch.clear();
  }

  void poll() override {
    Use use(watchdog);
    for (const auto &[group, members] : comms)
      areReady(members);
  }

  void interrupt() override { watchdog.abort(); }

  void resume() override {
    if (watchdog.isAborted())
      fail(MeshAttnCodeCommunication,
           "the session's NCCL communicators were aborted when an earlier run "
           "failed or was cancelled; create a new session");
  }

private:
  using Use = NcclWatchdog::Use;
  /// A kind of group, or none for sends and receives.
  using Key = std::optional<Digits>;
  /// By local rank.
  using Members = std::vector<ncclComm_t>;
  using Ends = std::vector<std::future<void>>;
  /// A sender and its receiver.
  using Link = std::pair<int, int>;
  /// What, apart from its size, decides a collective's connections and kernel.
  struct Variant {
    Key group;
    MeshAttnCollectiveKind kind;
    MeshAttnType type;
    MeshAttnReduction reduction;
    auto operator<=>(const Variant &) const = default;
  };

  static Key keyOf(const format::Collective &call) {
    return isPointToPoint(call) ? Key() : groupOf(call);
  }

  static void findVariants(Commands commands, std::set<Variant> &variants) {
    for (const format::Command *command : commands) {
      if (const format::Loop *loop = command->action_as_Loop())
        findVariants(Commands(loop->body()), variants);
      if (const format::Collective *call = command->action_as_Collective())
        variants.insert({keyOf(*call),
                         static_cast<MeshAttnCollectiveKind>(call->kind()),
                         static_cast<MeshAttnType>(call->type()),
                         static_cast<MeshAttnReduction>(call->reduction())});
    }
  }

  size_t local(int rank) const { return rank - ranks.front().number; }

  template <typename IsDone>
  void await(const IsDone &isDone) {
    pollUntil(isDone);
    watchdog.noteProgress();
  }

  const CudaDevice &deviceOf(int rank) const {
    return static_cast<const CudaDevice &>(*ranks[local(rank)].device);
  }

  void check(ncclResult_t result, ncclComm_t comm = nullptr) const {
    if (result == ncclSuccess || result == ncclInProgress)
      return;
    const char *detail = nccl.ncclGetLastError(comm);
    fail(MeshAttnCodeCommunication,
         "NCCL failed: ", nccl.ncclGetErrorString(result),
         detail && *detail ? concat(": ", detail) : "");
  }

  /// Whether their calls are complete. Fails if one has failed.
  bool areReady(std::span<const ncclComm_t> members) const {
    watchdog.check();
    bool ready = true;
    for (ncclComm_t comm : members) {
      ncclResult_t state = ncclSuccess;
      check(nccl.ncclCommGetAsyncError(comm, &state), comm);
      check(state, comm);
      ready &= state == ncclSuccess;
    }
    return ready;
  }

  /// Makes `calls` on `members` as one group, and waits until it is complete.
  template <typename Calls>
  void grouped(std::span<const ncclComm_t> members, const Calls &calls) {
    check(nccl.ncclGroupStart());
    try {
      calls();
    } catch (...) {
      watchdog.callBlocking([&] { nccl.ncclGroupEnd(); });
      throw;
    }
    ncclResult_t result = ncclSuccess;
    watchdog.callBlocking([&] { result = nccl.ncclGroupEnd(); });
    check(result);
    await([&] { return areReady(members); });
  }

  template <typename Call>
  void forAllRanks(const Members &members, const Call &call) {
    grouped(members, [&] {
      for (const Rank &rank : ranks) {
        CudaDevice::Scope scope(deviceOf(rank.number));
        call(rank.number);
      }
    });
  }

  /// An all-to-all as sends and receives, inside a group. `peers` has each
  /// member's number in `comm`, or is null if that is its position.
  void enqueuePieces(const MeshAttnCollective &call, ncclComm_t comm,
                     const int32_t *peers) const {
    const auto *source = static_cast<const std::byte *>(call.source);
    auto *target = static_cast<std::byte *>(call.target);
    auto *stream = static_cast<CUstream>(call.stream);
    ncclDataType_t type = toNccl(call.type);
    size_t piece = call.sourceBytes / call.memberCount,
           element = elementBytes(call.type);
    for (int member = 0; member < call.memberCount; ++member) {
      int peer = peers ? peers[member] : member;
      if (size_t bytes = call.sendBytes ? call.sendBytes[member] : piece)
        check(nccl.ncclSend(source + member * piece, bytes / element, type,
                            peer, comm, stream),
              comm);
      if (size_t bytes = call.receiveBytes ? call.receiveBytes[member] : piece)
        check(nccl.ncclRecv(target + member * piece, bytes / element, type,
                            peer, comm, stream),
              comm);
    }
  }

  /// Inside a group.
  void enqueue(const MeshAttnCollective &collective, ncclComm_t comm) const {
    const auto *source = static_cast<const std::byte *>(collective.source);
    auto *target = static_cast<std::byte *>(collective.target);
    auto *stream = static_cast<CUstream>(collective.stream);
    ncclDataType_t type = toNccl(collective.type);
    ncclRedOp_t op =
        collective.reduction == MeshAttnReductionSum ? ncclSum : ncclMax;
    size_t count = collective.sourceBytes / elementBytes(collective.type),
           pieceCount = count / collective.memberCount;

    switch (collective.kind) {
    case MeshAttnCollectiveAllGather:
      return check(
          nccl.ncclAllGather(source, target, count, type, comm, stream), comm);
    case MeshAttnCollectiveAllReduce:
      return check(
          nccl.ncclAllReduce(source, target, count, type, op, comm, stream),
          comm);
    case MeshAttnCollectiveReduceScatter:
      return check(nccl.ncclReduceScatter(source, target, pieceCount, type, op,
                                          comm, stream),
                   comm);
    case MeshAttnCollectiveAllToAll:
      if (nccl.ncclAlltoAll)
        return check(
            nccl.ncclAlltoAll(source, target, pieceCount, type, comm, stream),
            comm);
      return enqueuePieces(collective, comm, nullptr);
    case MeshAttnCollectivePermute:
      if (collective.sendTo >= 0)
        check(
            nccl.ncclSend(source, count, type, collective.sendTo, comm, stream),
            comm);
      if (collective.receiveFrom >= 0)
        check(nccl.ncclRecv(target, count, type, collective.receiveFrom, comm,
                            stream),
              comm);
      return;
    }
  }

  void split(const Key &key) {
    const Digits &group = key.value_or(world);
    ncclConfig_t config{.blocking = 1};
    if (!key && permuteBlocks > 0) {
      config.maxCTAs = permuteBlocks;
      // A cluster would need its free multiprocessors side by side.
      config.cgaClusterSize = 0;
    }
    splitting->assign(ranks.size(), nullptr);
    forAllRanks(root, [&](int rank) {
      check(nccl.ncclCommSplit(root[local(rank)], group.withValue(rank, 0),
                               group.valueAt(rank), &(*splitting)[local(rank)],
                               &config),
            root[local(rank)]);
    });
    await([&] { return areReady(*splitting); });
    comms.emplace(key, std::exchange(*splitting, {}));
  }

  /// Holds an element of any type for each rank.
  size_t scratchHalf() const { return world.count() * sizeof(int64_t); }

  /// Issues `calls(rank, stream)` for all ranks, and waits for the GPUs. The
  /// transfer streams are never the caller's.
  template <typename Calls>
  void runOnAllRanks(const Members &members, const Calls &calls) {
    forAllRanks(members, [&](int rank) {
      calls(rank, static_cast<CUstream>(
                      ranks[local(rank)].streams[kTransfer]->handle()));
    });
    for (const Rank &rank : ranks)
      await([&] {
        return areReady(members) && rank.streams[kTransfer]->isIdle();
      });
  }

  void warmUp(const Variant &variant) {
    const Members &members = comms.at(variant.group);
    int count = variant.group.value_or(world).count();
    size_t elements = variant.kind == MeshAttnCollectiveAllGather ? 1 : count;
    runOnAllRanks(members, [&](int rank, CUstream stream) {
      enqueue({.kind = variant.kind,
               .type = variant.type,
               .reduction = variant.reduction,
               .memberCount = count,
               .source = scratch[local(rank)].get(),
               .sourceBytes = elements * elementBytes(variant.type),
               .target = scratch[local(rank)].get() + scratchHalf(),
               .stream = stream},
              members[local(rank)]);
    });
  }

  void warmUp(const std::set<Link> &links) {
    const Members &members = comms.at(Key());
    runOnAllRanks(members, [&](int rank, CUstream stream) {
      std::byte *source = scratch[local(rank)].get(),
                *targets = source + scratchHalf();
      ncclComm_t comm = members[local(rank)];
      for (auto [from, to] : links) {
        if (from == rank)
          check(nccl.ncclSend(source, 1, ncclUint8, to, comm, stream), comm);
        if (to == rank)
          check(nccl.ncclRecv(targets + from, 1, ncclUint8, from, comm, stream),
                comm);
      }
    });
  }

  static Members with(Members first, const Members &second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
  }

  Members carriers() const {
    Members all;
    for (const auto &[group, members] : comms)
      all = with(std::move(all), members);
    return all;
  }

  /// All at once, since ending one may wait for work that another holds up.
  Ends endAll(const Members &all,
              const std::function<ncclResult_t(ncclComm_t)> &end) const {
    Ends ends;
    for (ncclComm_t comm : all)
      if (comm) {
        std::packaged_task<void()> task(
            [end, comm, keepAlive = splitting] { end(comm); });
        ends.push_back(task.get_future());
        std::thread(std::move(task)).detach();
      }
    return ends;
  }

  /// NCCL waits for every CUDA graph that holds a communicator to be destroyed,
  /// so a late thread is left to finish by itself. Returns whether none is
  /// late.
  bool awaitEnds(const Ends &ends) const {
    auto deadline = std::chrono::steady_clock::now() +
                    std::chrono::duration<double>(
                        std::clamp(pulse.timeoutSeconds, 1.0, 10.0));
    return std::ranges::all_of(ends, [&](const std::future<void> &end) {
      return end.wait_until(deadline) == std::future_status::ready;
    });
  }

  void revokeAll() {
    if (auto *revoke = nccl.ncclCommRevoke)
      awaitEnds(endAll(carriers(),
                       [revoke](ncclComm_t comm) { return revoke(comm, 0); }));
  }

  void abortAll() {
    Ends ends = endAll(carriers(), nccl.ncclCommAbort);
    // A split cannot outlast its parent, which has then given all it will.
    if (awaitEnds(endAll(root, nccl.ncclCommAbort)))
      awaitEnds(endAll(*splitting, nccl.ncclCommAbort));
    awaitEnds(ends);
  }

  std::span<const Rank> ranks;
  const NcclApi &nccl;
  int permuteBlocks;
  const Pulse &pulse;
  Digits world;
  Members root;
  std::map<Key, Members> comms;
  /// NCCL writes these from its own threads, at the end of a split.
  std::shared_ptr<Members> splitting = std::make_shared<Members>();
  std::set<Variant> warmVariants;
  std::set<Link> warmLinks;
  /// By local rank, for warming up: a source half, then a target half.
  std::vector<Memory> scratch;
  /// By local rank: the calls that wait for the last of their batch.
  std::vector<std::vector<MeshAttnCollective>> batches;
  NcclWatchdog watchdog;
};

} // namespace

std::unique_ptr<Communicator>
createNcclCommunicator(std::span<const Rank> ranks, bool emulated,
                       int permuteBlocks, const Pulse &pulse, const Job *job) {
  return std::make_unique<NcclCommunicator>(ranks, getNccl(emulated),
                                            permuteBlocks, pulse, job);
}

} // namespace meshattn::runtime
