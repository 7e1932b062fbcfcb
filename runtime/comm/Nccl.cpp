//===- Nccl.cpp - Collectives through NCCL --------------------------------===//
//
// Each rank has a communicator over all ranks, which also carries permutes, and
// one split from it for each kind of group that a program uses.
//
// NCCL connects and allocates in the first call of each kind, and a kernel that
// another thread has launched can block that for ever. So `prepare` makes those
// calls for all local ranks in one group, where NCCL connects before it
// launches.
//
// Aborting frees a communicator, so no thread may be inside NCCL then. The
// communicators are non-blocking: every wait is a poll here, which an
// interruption ends.
//
//===----------------------------------------------------------------------===//

#include "comm/Communicator.h"
#include "comm/Job.h"
#include "core/Artifact.h"
#include "core/Error.h"
#include "core/Polling.h"
#include "cuda/CudaDevice.h"

#include <atomic>
#include <condition_variable>
#include <future>
#include <map>
#include <mutex>
#include <set>

namespace meshattn::runtime {
using namespace cuda;
namespace {

ncclDataType_t toNccl(MeshAttnType type) {
  constexpr std::array kTypes = {ncclFloat32, ncclFloat16, ncclBfloat16,
                                 ncclInt32,   ncclUint8,   ncclInt8,
                                 ncclInt64};
  return kTypes[type];
}

class NcclCommunicator : public Communicator {
public:
  NcclCommunicator(std::span<const Rank> ranks, const NcclApi &nccl,
                   const Pulse &pulse, const Job *job)
      : ranks(ranks), nccl(nccl), pulse(pulse) {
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
    Members &members = comms[world] = Members(ranks.size());
    try {
      forAllRanks(members, [&](int rank) {
        check(nccl.ncclCommInitRankConfig(&members[local(rank)], count, id,
                                          rank, &config));
      });
    } catch (...) {
      endAll(nccl.ncclCommAbort);
      throw;
    }
  }

  ~NcclCommunicator() override {
    if (!aborted)
      endAll(nccl.ncclCommDestroy);
  }

  const char *name() const override { return "nccl"; }

  void prepare(const Artifact &artifact,
               std::span<const Schedule> schedules) override {
    Use use(*this);
    // Every process must make these calls, even if its rank skips the command.
    std::set<Variant> variants;
    findVariants(Commands(artifact.program->commands()), variants);
    std::set<Link> links;
    for (const Schedule &schedule : schedules)
      for (const MeshAttnCollective &call : schedule.collectives) {
        if (call.kind != MeshAttnCollectivePermute || !movesData(call))
          continue;
        if (call.sendTo >= 0)
          links.emplace(call.rank, call.sendTo);
        if (call.receiveFrom >= 0)
          links.emplace(call.receiveFrom, call.rank);
      }
    for (const Variant &variant : variants) {
      if (!comms.contains(variant.group))
        split(variant.group);
      if (warmVariants.insert(variant).second)
        warmUp(variant);
    }
    std::erase_if(links,
                  [&](Link link) { return !warmLinks.insert(link).second; });
    if (!links.empty())
      warmUp(links);
  }

  void issue(const MeshAttnCollective &collective,
             const format::Collective &stored, const Kernel *) override {
    Use use(*this);
    CudaDevice::Scope scope(deviceOf(collective.rank));
    ncclComm_t comm = comms.at(collective.kind == MeshAttnCollectivePermute
                                   ? world
                                   : groupOf(stored))[local(collective.rank)];
    // Only once this returns is the kernel on its stream.
    grouped({&comm, 1}, [&] { enqueue(collective, comm); });
  }

  void poll() override {
    Use use(*this);
    for (const auto &[group, members] : comms)
      areReady(members);
  }

  void interrupt() override {
    std::unique_lock lock(mutex);
    if (aborted.exchange(true))
      return;
    unused.wait(lock, [&] { return users == 0; });
    endAll(nccl.ncclCommAbort);
    // A split cannot outlast its parent, so by now it has given all it will.
    comms = {{world, std::move(splitting)}};
    endAll(nccl.ncclCommAbort);
  }

  void resume() override {
    if (aborted)
      fail(MeshAttnCodeCommunication,
           "the session's NCCL communicators were aborted when an earlier run "
           "failed or was cancelled; create a new session");
  }

private:
  /// By local rank.
  using Members = std::vector<ncclComm_t>;
  /// A sender and its receiver.
  using Link = std::pair<int, int>;
  /// What, apart from its size, decides a collective's connections and kernel.
  struct Variant {
    Digits group;
    MeshAttnCollectiveKind kind;
    MeshAttnType type;
    MeshAttnReduction reduction;
    auto operator<=>(const Variant &) const = default;
  };

  /// Marks a thread as using the communicators.
  class Use {
  public:
    explicit Use(NcclCommunicator &owner) : owner(owner) {
      std::lock_guard lock(owner.mutex);
      if (owner.aborted)
        failCancelled();
      ++owner.users;
    }
    Use(const Use &) = delete;
    ~Use() {
      std::lock_guard lock(owner.mutex);
      if (--owner.users == 0)
        owner.unused.notify_all();
    }

  private:
    NcclCommunicator &owner;
  };

  static void findVariants(Commands commands, std::set<Variant> &variants) {
    for (const format::Command *command : commands) {
      if (const format::Loop *loop = command->action_as_Loop())
        findVariants(Commands(loop->body()), variants);
      const format::Collective *call = command->action_as_Collective();
      if (call && call->kind() != format::CollectiveKind::Permute)
        variants.insert({groupOf(*call),
                         static_cast<MeshAttnCollectiveKind>(call->kind()),
                         static_cast<MeshAttnType>(call->type()),
                         static_cast<MeshAttnReduction>(call->reduction())});
    }
  }

  size_t local(int rank) const { return rank - ranks.front().number; }

  template <typename IsDone>
  void await(const IsDone &isDone) const {
    Patience patience(pulse);
    pollUntil([&] {
      if (isDone())
        return true;
      patience.check([] { return "NCCL to reach the other ranks"; });
      return false;
    });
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
    if (aborted)
      failCancelled();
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
  void grouped(std::span<const ncclComm_t> members, const Calls &calls) const {
    check(nccl.ncclGroupStart());
    try {
      calls();
    } catch (...) {
      nccl.ncclGroupEnd();
      throw;
    }
    check(nccl.ncclGroupEnd());
    await([&] { return areReady(members); });
  }

  template <typename Call>
  void forAllRanks(const Members &members, const Call &call) const {
    grouped(members, [&] {
      for (const Rank &rank : ranks) {
        CudaDevice::Scope scope(deviceOf(rank.number));
        call(rank.number);
      }
    });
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
      for (int peer = 0; peer < collective.memberCount; ++peer) {
        size_t offset = collective.sourceBytes / collective.memberCount * peer;
        check(nccl.ncclSend(source + offset, pieceCount, type, peer, comm,
                            stream),
              comm);
        check(nccl.ncclRecv(target + offset, pieceCount, type, peer, comm,
                            stream),
              comm);
      }
      return;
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

  void split(const Digits &group) {
    const Members &parents = comms.at(world);
    splitting.assign(ranks.size(), nullptr);
    forAllRanks(parents, [&](int rank) {
      check(nccl.ncclCommSplit(parents[local(rank)], group.withValue(rank, 0),
                               group.valueAt(rank), &splitting[local(rank)],
                               nullptr),
            parents[local(rank)]);
    });
    await([&] { return areReady(splitting); });
    comms.emplace(group, std::exchange(splitting, {}));
  }

  /// Holds an element of any type for each rank.
  size_t scratchHalf() const { return world.count() * sizeof(int64_t); }

  /// Issues `calls(rank, stream)` for all ranks, and waits for the GPUs. The
  /// transfer streams are never the caller's.
  template <typename Calls>
  void runOnAllRanks(const Members &members, const Calls &calls) const {
    forAllRanks(members, [&](int rank) {
      calls(rank, static_cast<CUstream>(
                      ranks[local(rank)].streams[kTransfer]->handle()));
    });
    for (const Rank &rank : ranks)
      await([&] {
        return areReady(members) && rank.streams[kTransfer]->isIdle();
      });
  }

  void warmUp(const Variant &variant) const {
    const Members &members = comms.at(variant.group);
    int count = variant.group.count();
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

  void warmUp(const std::set<Link> &links) const {
    const Members &members = comms.at(world);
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

  /// All at once, since ending one may wait for work that another holds up.
  void endAll(ncclResult_t (*end)(ncclComm_t)) const {
    std::vector<std::future<ncclResult_t>> results;
    for (const auto &[group, members] : comms)
      for (ncclComm_t comm : members)
        if (comm)
          results.push_back(std::async(end, comm));
    for (std::future<ncclResult_t> &result : results)
      result.wait();
  }

  std::span<const Rank> ranks;
  const NcclApi &nccl;
  const Pulse &pulse;
  Digits world;
  std::map<Digits, Members> comms;
  /// NCCL writes these from its own threads, at the end of a split.
  Members splitting;
  std::set<Variant> warmVariants;
  std::set<Link> warmLinks;
  /// By local rank, for warming up: a source half, then a target half.
  std::vector<Memory> scratch;
  std::mutex mutex;
  std::condition_variable unused;
  int users = 0;
  std::atomic<bool> aborted = false;
};

} // namespace

std::unique_ptr<Communicator>
createNcclCommunicator(std::span<const Rank> ranks, bool emulated,
                       const Pulse &pulse, const Job *job) {
  return std::make_unique<NcclCommunicator>(ranks, getNccl(emulated), pulse,
                                            job);
}

} // namespace meshattn::runtime
