#include "Transports.h"

#include "comm/MpiApi.h"

#include <algorithm>
#include <condition_variable>
#include <dlfcn.h>
#include <gtest/gtest.h>
#include <map>
#include <mutex>

namespace meshattn::test {
namespace {

std::mutex mutex;
std::condition_variable changed;
/// Sources not yet read, by stream, sender and receiver.
std::map<std::tuple<int, int, int>, const float *> offers;

MeshAttnStatus *exchange(void *, const MeshAttnCollective *pointer) {
  const MeshAttnCollective &call = *pointer;
  std::vector<int> senders(call.members, call.members + call.memberCount),
      receivers = senders;
  if (call.kind == MeshAttnCollectivePermute) {
    senders.assign(call.receiveFrom >= 0, call.receiveFrom);
    receivers.assign(call.sendTo >= 0, call.sendTo);
  }
  bool splits = call.kind == MeshAttnCollectiveAllToAll ||
                call.kind == MeshAttnCollectiveReduceScatter,
       reduces = call.kind == MeshAttnCollectiveAllReduce ||
                 call.kind == MeshAttnCollectiveReduceScatter;
  size_t count =
      call.sourceBytes / sizeof(float) / (splits ? call.memberCount : 1);

  std::unique_lock lock(mutex);
  for (int receiver : receivers)
    offers[{call.streamIndex, call.rank, receiver}] =
        static_cast<const float *>(call.source);
  changed.notify_all();
  for (size_t i = 0; i < senders.size(); ++i) {
    std::tuple key(call.streamIndex, senders[i], call.rank);
    changed.wait(lock, [&] { return offers.contains(key); });
    const float *source =
        offers.extract(key).mapped() + (splits ? call.memberIndex * count : 0);
    float *target =
        static_cast<float *>(call.target) + (reduces ? 0 : i * count);
    std::transform(source, source + count, target, target,
                   [&](float given, float total) {
                     return !reduces || i == 0 ? given
                            : call.reduction == MeshAttnReductionSum
                                ? total + given
                                : std::max(total, given);
                   });
    changed.notify_all();
  }
  for (int receiver : receivers)
    changed.wait(lock, [&] {
      return !offers.contains({call.streamIndex, call.rank, receiver});
    });
  return nullptr;
}

/// Opens MPI as the runtime does, so that the tests build without it.
struct Processes : testing::Environment {
  template <typename... Arguments>
  static void call(const char *name, Arguments... arguments) {
    auto function =
        reinterpret_cast<int (*)(Arguments...)>(dlsym(RTLD_DEFAULT, name));
    ASSERT_EQ(function(arguments...), 0) << name;
  }

  void SetUp() override {
    ASSERT_NE(dlopen(mpi::kLibrary, RTLD_NOW | RTLD_GLOBAL), nullptr);
    auto *world =
        static_cast<mpi::Comm>(dlsym(RTLD_DEFAULT, "ompi_mpi_comm_world"));
    int level = 0, size = 0;
    call("MPI_Init_thread", nullptr, nullptr, mpi::kThreadSerialized, &level);
    call("MPI_Comm_rank", world, &rank);
    call("MPI_Comm_size", world, &size);
    for (int count = 1; count <= size; ++count)
      call("MPI_Comm_split", world, rank < count ? 0 : 1, rank, &firsts[count]);
  }
  void TearDown() override { call("MPI_Finalize"); }

  static inline int rank = 0;
  static inline std::map<int, mpi::Comm> firsts;
};

[[maybe_unused]] const testing::Environment *const kProcesses =
    isLaunched() ? testing::AddGlobalTestEnvironment(new Processes) : nullptr;

} // namespace

const MeshAttnCommunicatorCallbacks *unbufferedCallbacks() {
  static constexpr MeshAttnCommunicatorCallbacks kCallbacks{sizeof kCallbacks,
                                                            nullptr, exchange};
  return &kCallbacks;
}

bool isLaunched() { return std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr; }

const void *firstProcesses(int count) {
  return Processes::rank < count
             ? static_cast<const void *>(&Processes::firsts.at(count))
             : nullptr;
}

} // namespace meshattn::test
