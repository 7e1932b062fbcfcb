// Each collective's result, and each rule of NCCL.

#include "EmulatorTest.h"

#include "cuda/NcclApi.h"

#include <bit>
#include <functional>
#include <thread>

namespace meshattn::cuda {

#define MESHATTN_DECLARE(result, name, parameters)                             \
  extern "C" result name parameters;
MESHATTN_NCCL_FUNCTIONS(MESHATTN_DECLARE)
MESHATTN_NCCL_OPTIONAL_FUNCTIONS(MESHATTN_DECLARE)
#undef MESHATTN_DECLARE

static std::string message(ncclResult_t status) {
  return status ? ncclGetLastError(nullptr) : "";
}

namespace {

/// One rank's buffers, of three words each, and its calls on them.
struct Rank {
  int number;
  ncclComm_t comm;
  uint32_t *source, *target;

  ncclResult_t reduce(size_t count = 3, ncclDataType_t type = ncclInt32,
                      ncclRedOp_t op = ncclSum) const {
    return ncclAllReduce(source, target, count, type, op, comm, nullptr);
  }
  ncclResult_t gather(size_t count = 1) const {
    return ncclAllGather(source, target, count, ncclInt32, comm, nullptr);
  }
  ncclResult_t send() const {
    return ncclSend(source, 3, ncclInt32, (number + 1) % 3, comm, nullptr);
  }
  ncclResult_t receive(size_t count = 3) const {
    return ncclRecv(target, count, ncclInt32, (number + 2) % 3, comm, nullptr);
  }
};
using Calls = std::function<void(Rank &)>;

class NcclTest : public EmulatorTest {
protected:
  void SetUp() override {
    EmulatorTest::SetUp();
    ncclUniqueId id = newId();
    EXPECT_OK(grouped([&](Rank &rank) {
      uint32_t base = 10 * rank.number;
      rank.source =
          std::bit_cast<uint32_t *>(upload({base, base + 1, base + 2}));
      rank.target = std::bit_cast<uint32_t *>(upload({0, 0, 0}));
      ncclCommInitRank(&rank.comm, kDevices, id, rank.number);
    }));
  }

  static ncclUniqueId newId() {
    ncclUniqueId id;
    EXPECT_OK(ncclGetUniqueId(&id));
    return id;
  }

  ncclResult_t grouped(const Calls &calls) {
    ncclGroupStart();
    for (Rank &rank : ranks) {
      use(rank.number);
      calls(rank);
    }
    return ncclGroupEnd();
  }

  /// The ranks' targets, end to end.
  Words targets() {
    Words all;
    for (Rank &rank : ranks) {
      use(rank.number);
      for (uint32_t word : download(std::bit_cast<CUdeviceptr>(rank.target), 3))
        all.push_back(word);
    }
    return all;
  }

  /// Gives each rank a thread of its own, and then waits for rank 0.
  CUresult threaded(const Calls &calls) {
    for (Rank &rank : ranks)
      std::thread(calls, std::ref(rank)).join();
    use(0);
    return cuStreamSynchronize(nullptr);
  }

  std::array<Rank, kDevices> ranks{{{0}, {1}, {2}}};
};

class CapturedNcclTest : public NcclTest {
protected:
  /// A graph for each rank that adds up the sources in place.
  std::array<CUgraphExec, kDevices> captureSums() {
    std::array<CUgraphExec, kDevices> graphs{};
    for (Rank &rank : ranks) {
      use(rank.number);
      graphs[rank.number] = capture(newStream(), [&](CUstream stream) {
        EXPECT_OK(ncclAllReduce(rank.source, rank.source, 3, ncclInt32, ncclSum,
                                rank.comm, stream));
      });
      rank.target = rank.source;
    }
    return graphs;
  }

  std::string launch(const Rank &rank, CUgraphExec graph) {
    use(rank.number);
    return message(cuGraphLaunch(graph, nullptr));
  }
};

TEST_F(CapturedNcclTest, EachLaunchIsACollective) {
  auto graphs = captureSums();
  EXPECT_EQ(targets(), (Words{0, 1, 2, 10, 11, 12, 20, 21, 22}));
  for (int turn = 0; turn < 2; ++turn)
    EXPECT_OK(threaded(
        [&](Rank &rank) { EXPECT_EQ(launch(rank, graphs[rank.number]), ""); }));
  EXPECT_EQ(targets(), (Words{90, 99, 108, 90, 99, 108, 90, 99, 108}));
}

TEST_F(CapturedNcclTest, ACommunicatorEndsOnlyAfterItsGraphs) {
  auto graphs = captureSums();
  EXPECT_OK(set("TIMEOUT", "0"));
  EXPECT_ERROR(ncclCommAbort(ranks[0].comm), "every graph that captured it");
  EXPECT_ERROR(ncclCommDestroy(ranks[1].comm), "every graph that captured it");
  EXPECT_OK(cuGraphExecDestroy(graphs[2]));
  EXPECT_OK(ncclCommDestroy(ranks[2].comm));
}

TEST_F(CapturedNcclTest, AThreadLaunchesForOneRank) {
  auto graphs = captureSums();
  EXPECT_EQ(launch(ranks[0], graphs[0]), "");
  EXPECT_THAT(launch(ranks[1], graphs[1]),
              HasSubstr("a thread that made another rank's call"));
}

TEST_F(CapturedNcclTest, AllRanksLaunchTheSameCapture) {
  auto first = captureSums(), second = captureSums();
  EXPECT_ERROR(threaded([&](Rank &rank) {
                 launch(rank, (rank.number ? second : first)[rank.number]);
               }),
               "captured call 2) does not match");
}

TEST_F(CapturedNcclTest, ACapturedCallMatchesNoOther) {
  auto graphs = captureSums();
  EXPECT_ERROR(threaded([&](Rank &rank) {
                 if (rank.number == 0)
                   launch(rank, graphs[0]);
                 else
                   rank.reduce();
               }),
               "does not match");
}

TEST_F(NcclTest, CollectivesGiveTheirResults) {
  // Rank r's source is {10r, 10r + 1, 10r + 2}.
  const std::tuple<const char *, Calls, Words> cases[] = {
      {"ncclAllGather",
       [](Rank &r) { r.gather(); },
       {0, 10, 20, 0, 10, 20, 0, 10, 20}},
      {"ncclAllReduce",
       [](Rank &r) { r.reduce(); },
       {30, 33, 36, 30, 33, 36, 30, 33, 36}},
      {"ncclAllReduce",
       [](Rank &r) {
         r.target = r.source;
         r.reduce(2, ncclInt32, ncclMax);
       },
       {20, 21, 2, 20, 21, 12, 20, 21, 22}},
      {"ncclReduceScatter",
       [](Rank &r) {
         ncclReduceScatter(r.source, r.target, 1, ncclInt32, ncclSum, r.comm,
                           nullptr);
       },
       {30, 0, 0, 33, 0, 0, 36, 0, 0}},
      {"ncclAlltoAll",
       [](Rank &r) {
         ncclAlltoAll(r.source, r.target, 1, ncclInt32, r.comm, nullptr);
       },
       {0, 10, 20, 1, 11, 21, 2, 12, 22}},
      {"ncclSend",
       [](Rank &r) {
         r.send();
         r.receive();
       },
       {20, 21, 22, 0, 1, 2, 10, 11, 12}}};
  for (const auto &[name, calls, expected] : cases) {
    SCOPED_TRACE(name);
    restart();
    EXPECT_OK(grouped(calls));
    EXPECT_EQ(targets(), expected);
    EXPECT_EQ(meshattnEmulatorNcclCount(name), 3U);
  }
}

TEST_F(NcclTest, SumsUseTheElementType) {
  // Every rank holds the same word, so the sum triples each element.
  const std::tuple<ncclDataType_t, size_t, uint32_t, uint32_t> cases[] = {
      {ncclUint8, 4, 0x010280ff, 0x030680fd},
      {ncclFloat16, 2, 0x3c00c000, 0x4200c600},
      {ncclBfloat16, 2, 0x3f80c000, 0x4040c0c0},
      {ncclFloat32, 1, 0x3f800000, 0x40400000}};
  for (auto [type, count, word, sum] : cases) {
    EXPECT_OK(grouped([&](Rank &rank) {
      rank.source = std::bit_cast<uint32_t *>(upload({word}));
      rank.reduce(count, type);
    }));
    EXPECT_EQ(targets()[0], sum);
  }
}

TEST_F(NcclTest, ASplitGroupsByColourAndOrdersByKey) {
  EXPECT_OK(grouped([](Rank &r) {
    ncclCommSplit(r.comm, r.number % 2, -r.number, &r.comm, nullptr);
  }));
  EXPECT_OK(grouped([](Rank &r) { r.gather(); }));
  EXPECT_EQ(targets(), (Words{20, 0, 0, 10, 0, 0, 20, 0, 0}));
}

TEST_F(NcclTest, BrokenRulesAreNamed) {
  const char *mismatch = "does not match";
  const std::pair<const char *, Calls> cases[] = {
      {mismatch, [](Rank &r) { r.number ? r.reduce(1) : r.gather(); }},
      {mismatch, [](Rank &r) { r.reduce(r.number + 1); }},
      {mismatch,
       [](Rank &r) { r.reduce(3, r.number ? ncclInt32 : ncclFloat32); }},
      {mismatch,
       [](Rank &r) { r.reduce(3, ncclInt32, r.number ? ncclSum : ncclMax); }},
      {mismatch,
       [](Rank &r) {
         r.reduce(r.number ? 1 : 2);
         r.reduce(r.number ? 2 : 1);
       }},
      {mismatch,
       [](Rank &r) {
         r.send();
         r.receive(2);
       }},
      {"out-of-bounds", [](Rank &r) { r.gather(2); }},
      {"overlap",
       [](Rank &r) {
         r.target = r.source + 1;
         r.reduce(2);
       }},
      {"uses memory of device 0",
       [&](Rank &r) {
         r.source = ranks[0].source;
         r.reduce();
       }},
      {"names no rank",
       [](Rank &r) { ncclSend(r.source, 1, ncclInt32, 3, r.comm, nullptr); }},
      {"cannot both make a communicator",
       [](Rank &r) {
         r.reduce();
         ncclCommSplit(r.comm, 0, 0, &r.comm, nullptr);
       }},
      {"both on device 0", [&, id = newId()](Rank &r) {
         use(0);
         ncclCommInitRank(&r.comm, kDevices, id, r.number);
       }}};
  for (const auto &[error, calls] : cases) {
    restart();
    EXPECT_ERROR(grouped(calls), error);
  }
  EXPECT_ERROR(ncclGroupEnd(), "no ncclGroupStart");
}

TEST_F(NcclTest, OnlySeparateThreadsMayLeaveCallsUngrouped) {
  EXPECT_OK(threaded([](Rank &r) { EXPECT_OK(r.reduce()); }));
  EXPECT_EQ(targets()[0], 30U);
  EXPECT_OK(ranks[0].reduce());
  EXPECT_ERROR(ranks[1].reduce(), "must put their calls in one group");
}

TEST_F(NcclTest, SomeReleasesTieGroupedCommunicatorsToTheirThread) {
  for (auto [version, blocking, races] :
       {std::tuple("21805", 0, false), std::tuple("21900", 0, true),
        std::tuple("22501", 0, true), std::tuple("22501", 1, false),
        std::tuple("22602", 0, false)}) {
    restart();
    EXPECT_OK(set("NCCL", version));
    ncclConfig_t config{.blocking = blocking};
    EXPECT_OK(grouped(
        [&](Rank &r) { ncclCommSplit(r.comm, 0, 0, &r.comm, &config); }));
    EXPECT_OK(threaded([&](Rank &r) {
      EXPECT_EQ(message(r.reduce()).find("races") != std::string::npos, races)
          << version;
    }));
  }
}

TEST_F(NcclTest, CountsSayHowEachGroupWouldRun) {
  EXPECT_OK(grouped([](Rank &r) { r.reduce(); }));
  EXPECT_EQ(meshattnEmulatorGroupCount("1 ncclAllReduce, 32 blocks"), 3);
  ncclConfig_t config{.blocking = 0, .maxCTAs = 12};
  EXPECT_OK(
      grouped([&](Rank &r) { ncclCommSplit(r.comm, 0, 0, &r.comm, &config); }));
  EXPECT_OK(grouped([](Rank &r) {
    CUstream urgent = nullptr;
    EXPECT_OK(cuStreamCreateWithPriority(&urgent, 0, -1));
    ncclSend(r.source, 3, ncclInt32, (r.number + 1) % 3, r.comm, urgent);
    ncclRecv(r.target, 3, ncclInt32, (r.number + 2) % 3, r.comm, urgent);
  }));
  EXPECT_EQ(meshattnEmulatorGroupCount(
                "1 ncclRecv + 1 ncclSend, 16 blocks, priority, new thread"),
            3);
}

TEST_F(NcclTest, AnUngroupedRingDeadlocks) {
  EXPECT_ERROR(threaded([](Rank &r) {
                 r.send();
                 r.receive();
               }),
               "NCCL deadlock");
  ncclResult_t status = ncclSuccess;
  EXPECT_OK(ncclCommGetAsyncError(ranks[0].comm, &status));
  EXPECT_ERROR(status, "NCCL deadlock");
}

TEST_F(NcclTest, AMissingRankDeadlocks) {
  EXPECT_OK(set("TIMEOUT", "0"));
  ncclComm_t comm = nullptr;
  EXPECT_ERROR(ncclCommInitRank(&comm, 2, newId(), 0), "only 1 of 2 ranks");
  EXPECT_ERROR(threaded([](Rank &r) {
                 if (r.number != 2)
                   r.reduce();
               }),
               "a call that rank 2 has not made");
}

} // namespace
} // namespace meshattn::cuda
