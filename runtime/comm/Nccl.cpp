//===- Nccl.cpp - Collectives through NCCL --------------------------------===//
//
// Each rank has a communicator over all ranks, which also carries permutes, and
// one split from it for each kind of group that a program uses.
//
//===----------------------------------------------------------------------===//

#include "comm/Communicator.h"
#include "core/Artifact.h"
#include "core/Error.h"
#include "cuda/CudaDevice.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <future>
#include <map>
#include <mutex>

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
  NcclCommunicator(std::span<const Rank> ranks, const NcclApi &nccl)
      : ranks(ranks), nccl(nccl) {
    int count = static_cast<int>(ranks.size());
    world.append(1, count);
    ncclUniqueId id{};
    check(nccl.ncclGetUniqueId(&id));
    create(world, [&](int rank, ncclComm_t *comm) {
      return nccl.ncclCommInitRank(comm, count, id, rank);
    });
  }

  ~NcclCommunicator() override {
    if (!aborted)
      endAll(nccl.ncclCommDestroy);
  }

  const char *name() const override { return "nccl"; }

  void prepare(const std::set<Digits> &groups) override {
    Use use(*this);
    for (const Digits &group : groups)
      if (!comms.contains(group))
        create(group, [&](int rank, ncclComm_t *comm) {
          return nccl.ncclCommSplit(comms.at(world)[rank],
                                    group.withValue(rank, 0),
                                    group.valueAt(rank), comm, nullptr);
        });
  }

  void issue(const MeshAttnCollective &collective,
             const format::Collective &stored, const Kernel *) override {
    Use use(*this);
    CudaDevice::Scope scope(deviceOf(collective.rank));
    const auto *source = static_cast<const std::byte *>(collective.source);
    auto *target = static_cast<std::byte *>(collective.target);
    auto *stream = static_cast<CUstream>(collective.stream);
    ncclComm_t comm = comms.at(collective.kind == MeshAttnCollectivePermute
                                   ? world
                                   : groupOf(stored))[collective.rank];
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
      return grouped([&] {
        for (int peer = 0; peer < collective.memberCount; ++peer) {
          size_t offset =
              collective.sourceBytes / collective.memberCount * peer;
          check(nccl.ncclSend(source + offset, pieceCount, type, peer, comm,
                              stream),
                comm);
          check(nccl.ncclRecv(target + offset, pieceCount, type, peer, comm,
                              stream),
                comm);
        }
      });
    case MeshAttnCollectivePermute:
      return grouped([&] {
        if (collective.sendTo >= 0)
          check(nccl.ncclSend(source, count, type, collective.sendTo, comm,
                              stream),
                comm);
        if (collective.receiveFrom >= 0)
          check(nccl.ncclRecv(target, count, type, collective.receiveFrom, comm,
                              stream),
                comm);
      });
    }
  }

  void poll() override {
    Use use(*this);
    for (const auto &[group, members] : comms)
      for (ncclComm_t comm : members) {
        ncclResult_t state = ncclSuccess;
        check(nccl.ncclCommGetAsyncError(comm, &state), comm);
        if (state != ncclInProgress)
          check(state, comm);
      }
  }

  void interrupt() override {
    std::unique_lock lock(mutex);
    if (std::exchange(aborted, true))
      return;
    // Aborting frees the communicators, so calls under way get time to return.
    // One that does not is waiting for a failed peer, and only this can end it.
    unused.wait_for(lock, std::chrono::seconds(2), [&] { return users == 0; });
    endAll(nccl.ncclCommAbort);
  }

  void resume() override {
    std::lock_guard lock(mutex);
    if (aborted)
      fail(MeshAttnCodeCommunication,
           "the session's NCCL communicators were aborted when an earlier run "
           "failed or was cancelled; create a new session");
  }

private:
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

  const CudaDevice &deviceOf(int rank) const {
    return static_cast<const CudaDevice &>(*ranks[rank].device);
  }

  void check(ncclResult_t result, ncclComm_t comm = nullptr) const {
    if (result == ncclSuccess)
      return;
    const char *detail = nccl.ncclGetLastError(comm);
    fail(MeshAttnCodeCommunication,
         "NCCL failed: ", nccl.ncclGetErrorString(result),
         detail && *detail ? concat(": ", detail) : "");
  }

  template <typename Calls>
  void grouped(const Calls &calls) const {
    check(nccl.ncclGroupStart());
    try {
      calls();
    } catch (...) {
      nccl.ncclGroupEnd();
      throw;
    }
    check(nccl.ncclGroupEnd());
  }

  template <typename Make>
  void create(const Digits &group, const Make &make) {
    std::vector<ncclComm_t> members(ranks.size());
    grouped([&] {
      for (const Rank &rank : ranks) {
        CudaDevice::Scope scope(deviceOf(rank.number));
        check(make(rank.number, &members[rank.number]));
      }
    });
    std::lock_guard lock(mutex);
    comms.emplace(group, std::move(members));
  }

  /// All at once, since ending one may wait for work that another holds up.
  void endAll(ncclResult_t (*end)(ncclComm_t)) const {
    std::vector<std::future<ncclResult_t>> results;
    for (const auto &[group, members] : comms)
      for (ncclComm_t comm : members)
        results.push_back(std::async(end, comm));
    for (std::future<ncclResult_t> &result : results)
      result.wait();
  }

  std::span<const Rank> ranks;
  const NcclApi &nccl;
  Digits world;
  /// By kind of group, then by rank.
  std::map<Digits, std::vector<ncclComm_t>> comms;
  std::mutex mutex;
  std::condition_variable unused;
  int users = 0;
  bool aborted = false;
};

} // namespace

std::unique_ptr<Communicator>
createNcclCommunicator(std::span<const Rank> ranks, bool emulated) {
  return std::make_unique<NcclCommunicator>(ranks, getNccl(emulated));
}

} // namespace meshattn::runtime
