// Layouts, threads, failure and the C interface's own rules, on the CPU.

#include "Harness.h"

#include <atomic>
#include <bit>
#include <cstring>
#include <ctime>
#include <future>
#include <thread>

namespace meshattn::test {
namespace {

using enum CollectiveKind;
using testing::ElementsAre;

int64_t addressOf(void *pointer) { return reinterpret_cast<int64_t>(pointer); }

/// What each rank holds of 0, 1, 2, ..., with -1 for padding.
std::vector<Floats> shardsOf(int size, int ranks, Order order) {
  Builder b(ranks);
  b.argument({{size, {{1, ranks}}, order}});
  Loaded loaded(b);
  ok(meshattnBufferFill(loaded.arguments[0].get(), 0xFF));
  loaded.set(0, iota(size));
  MeshAttnTensorInfo info{sizeof info};
  ok(meshattnTensorGetInfo(loaded.info.arguments[0], &info));
  std::vector<Floats> shards;
  for (int rank = 0; rank < ranks; ++rank) {
    void *address = nullptr;
    ok(meshattnBufferGetShard(loaded.arguments[0].get(), rank, &address));
    Floats &shard =
        shards.emplace_back(static_cast<float *>(address),
                            static_cast<float *>(address) + info.shardShape[0]);
    std::ranges::replace_if(
        shard, [](float value) { return std::isnan(value); }, -1);
    std::vector<int64_t> indices(shard.size());
    ok(meshattnTensorGetIndices(loaded.info.arguments[0], rank, 0,
                                indices.data()));
    EXPECT_EQ(Floats(indices.begin(), indices.end()), shard);
  }
  return shards;
}

TEST(Buffer, CopiesABoxWithinItself) {
  Builder b(4);
  b.argument({{3, {{2, 2}}}, {5, {{1, 2}}, Order::Striped}});
  Loaded loaded(b);
  loaded.set(0, iota(15));
  using Pair = std::array<int64_t, 2>;
  auto copy = [&](Pair from, Pair to, Pair extents) {
    return meshattnBufferCopyWithin(loaded.arguments[0].get(), from.data(),
                                    to.data(), extents.data());
  };
  // On the same ranks, to others, and then along the striped dimension.
  ok(copy({0, 1}, {1, 1}, {1, 3}));
  ok(copy({0, 0}, {2, 0}, {1, 2}));
  ok(copy({1, 3}, {1, 4}, {2, 1}));
  Floats all(15);
  ok(meshattnBufferGather(loaded.arguments[0].get(), all.data(), nullptr));
  EXPECT_THAT(all, ElementsAre(0, 1, 2, 3, 4, 5, 1, 2, 3, 3, 0, 1, 12, 13, 13));
  expectFailure([&] { ok(copy({0, 3}, {1, 3}, {1, 3})); },
                MeshAttnCodeInvalidArgument, "is outside dimension 1");
  expectFailure([&] { ok(copy({0, 0}, {1, 0}, {2, 1})); },
                MeshAttnCodeInvalidArgument, "must be 1, not 2");
}

TEST(Layout, PlacesTokensInEachOrder) {
  using Shards = std::vector<Floats>;
  EXPECT_EQ(
      shardsOf(16, 4, Order::Zigzag),
      (Shards{{0, 1, 14, 15}, {2, 3, 12, 13}, {4, 5, 10, 11}, {6, 7, 8, 9}}));
  EXPECT_EQ(shardsOf(5, 4, Order::Contiguous),
            (Shards{{0, 1}, {2, 3}, {4, -1}, {-1, -1}}));
  EXPECT_EQ(shardsOf(5, 2, Order::Zigzag),
            (Shards{{0, 1, -1, -1}, {2, 3, 4, -1}}));
  EXPECT_EQ(shardsOf(7, 3, Order::Striped),
            (Shards{{0, 3, 6}, {1, 4, -1}, {2, 5, -1}}));
  EXPECT_EQ(shardsOf(3, 1, Order::Zigzag), (Shards{{0, 1, 2, -1}}));
}

TEST(Layout, ScattersAndGathersAnyStrides) {
  for (Order order : EnumValuesOrder()) {
    Builder b(12);
    std::vector<Axes> shape = {{3, {{6, 2}}}, {7, {{1, 3}}, order}, {2}};
    Buffer source = b.argument(shape);
    b.layout({{3}, {7}});
    b.copy(source, b.result(shape));
    Loaded loaded(b);
    const int32_t row[] = {4, 5, 6, 0, 3, 1, 2};
    const int64_t repeated[] = {0, 4};
    ok(meshattnBufferScatter(loaded.arguments[1].get(), row, repeated));
    loaded.setLayout(0);
    Floats host = iota(200);
    using Strides = std::array<int64_t, 3>;
    for (Strides strides : {Strides{14, 2, 1},
                            {1, 3, 21},
                            {-14, 2, -1},
                            {0, -2, 1},
                            {30, 4, 2}}) {
      Floats expected;
      for (int i = 0; i < 42; ++i)
        expected.push_back(host[100 + i / 14 * strides[0] +
                                i / 2 % 7 * strides[1] + i % 2 * strides[2]]);
      Strides bytes = {4 * strides[0], 4 * strides[1], 4 * strides[2]};
      ok(meshattnBufferScatter(loaded.arguments[0].get(), &host[100],
                               bytes.data()));
      loaded.run();
      EXPECT_EQ(loaded.get(0), expected);

      Floats back(200, -1), touched = back;
      for (float value : expected)
        touched[static_cast<size_t>(value)] = value;
      ok(meshattnBufferGather(loaded.results[0].get(), &back[100],
                              bytes.data()));
      EXPECT_EQ(back, touched);
    }
  }
}

TEST(Buffers, MustSuitTheirPlace) {
  Builder b(4), other(4);
  b.argument({{8, {{1, 4}}}});
  b.argument({{8, {{1, 4}}}});
  b.result({{8, {{1, 4}}}});
  b.result({{8, {{1, 4}}}}, /*alias=*/1);
  other.argument({{8, {{1, 4}}, Order::Striped}});
  other.argument({{8, {{2, 2}, {1, 2}}}});
  Loaded sound(b), others(other, sound.session), foreign(b);
  auto expect = [&](const char *message, const auto &spoil) {
    Loaded spoilt = sound;
    spoil(spoilt);
    expectFailure([&] { spoilt.run(); }, MeshAttnCodeInvalidArgument, message);
  };
  expect("argument 0 (in0) must be f32[8 over rank%4], but its buffer is f32[8 "
         "over rank%4 striped]",
         [&](Loaded &l) { l.arguments[0] = others.arguments[0]; });
  expect("another session",
         [&](Loaded &l) { l.results[0] = foreign.results[0]; });
  expect("result 0 (out0) is null", [](Loaded &l) { l.results[0] = nullptr; });
  expect("shares memory with argument 0",
         [](Loaded &l) { l.results[0] = l.arguments[0]; });
  expect("result 1 (out1) shares memory",
         [](Loaded &l) { l.arguments[0] = l.arguments[1]; });
  expect("is left in argument 1",
         [](Loaded &l) { l.results[1] = l.arguments[0]; });
  expect("was given 1 and 2", [](Loaded &l) { l.arguments.pop_back(); });

  // Two axes that number the ranks as one does are the same sharding.
  sound.arguments[0] = others.arguments[1];
  sound.run();

  alignas(16) char memory[32];
  void *shards[] = {memory, memory, memory, memory + 4};
  MeshAttnBuffer *wrapped = nullptr;
  expectFailure(
      [&] {
        ok(meshattnBufferWrap(sound.session.get(), sound.info.arguments[0],
                              shards, &wrapped));
      },
      MeshAttnCodeInvalidArgument, "not aligned to 16");
}

TEST(Threads, HundredsOfRanksFoldInMemberOrder) {
  constexpr int kRanks = 256;
  Builder b(kRanks);
  Buffer source = b.argument(b.rows(1));
  b.collective(AllReduce, {{1, kRanks}}, source, b.result(b.rows(1)));
  Floats input;
  float sum = 0;
  for (float i : iota(kRanks))
    sum += input.emplace_back(1 / (i + 1));
  EXPECT_EQ(Loaded(b)(input), Floats(kRanks, sum));
  expectFailure([] { openSession({.rankCount = 1025}); },
                MeshAttnCodeUnsupported, "limit of 1024");
}

TEST(Threads, AllRanksShareTheThreadCount) {
  for (int threads : {1, 3}) {
    std::atomic<int> counters[3] = {};
    Builder b(8);
    b.launch("watchOthers", 20, {}, {addressOf(counters)});
    b.program.kernels[0]->scratch_bytes = 4096;
    Loaded(b, openSession({.rankCount = 8, .threadCount = threads})).run();
    EXPECT_THAT(counters[1].load(),
                testing::AllOf(testing::Ge(1), testing::Le(threads)));
    EXPECT_EQ(counters[2], 0);
  }
}

TEST(Threads, AKernelOnFewBytesWakesOthersOnlyIfMuchIsLeft) {
  auto mostAtOnce = [](int tasks) {
    Builder b(1);
    b.launch("watchOthers", tasks, {b.result({{3}})}, {});
    b.program.kernels[0]->scratch_bytes = 4096;
    Loaded loaded(b, openSession({.threadCount = 3}));
    ok(meshattnBufferFill(loaded.results[0].get(), 0));
    loaded.run(0);
    return std::bit_cast<int>(loaded.get(0)[1]);
  };
  EXPECT_EQ(mostAtOnce(2), 1);
  EXPECT_GT(mostAtOnce(2000), 1);
}

TEST(Threads, TasksRunSideBySideAndStartInOrder) {
  std::atomic<int> met = 0, turn = 0;
  Builder b(1);
  b.launch("meet", 3, {}, {addressOf(&met), 3});
  b.launch("takeTurns", 100, {}, {addressOf(&turn)});
  Loaded(b, openSession({.threadCount = 3})).run();
  EXPECT_EQ(turn, 100);
}

TEST(Threads, WorkersServeRunAfterRunAndThenSleep) {
  std::atomic<int> met = 0;
  Builder b(1);
  b.launch("meet", 3, {}, {addressOf(&met), 3});
  Loaded loaded(b, openSession({.threadCount = 3}));
  // The gaps find the workers awake, falling asleep and asleep.
  for (int gap = 0; gap < 400; gap += 20) {
    met = 0;
    loaded.run();
    EXPECT_EQ(met, 3);
    std::this_thread::sleep_for(std::chrono::microseconds(gap));
  }
  std::clock_t before = std::clock();
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 200);
}

TEST(Threads, TheTwoStreamsOverlap) {
  std::atomic<int> met = 0;
  Builder b(1);
  for (Stream stream : EnumValuesStream()) {
    b.stream = stream;
    b.launch("meet", 1, {}, {addressOf(&met), 2});
  }
  Loaded(b, openSession({.threadCount = 2})).run();
  EXPECT_EQ(met, 2);
}

TEST(Threads, ASeatThatComesFreeJoinsARunningKernel) {
  // Rank 0 holds one of two seats until rank 1's kernel has started, and that
  // kernel ends only if both its tasks run at once.
  std::atomic<int> started = 0, met = 0;
  Builder b(2);
  Value isFirst = b.apply(Operator::Sub, 1, b.rank());
  b.launch("relay", isFirst, {}, {addressOf(&started), addressOf(&met)});
  b.launch("meet", b.rank(), {}, {addressOf(&started), 2});
  b.launch("meet", b.apply(Operator::Mul, b.rank(), 2), {},
           {addressOf(&met), 2});
  Loaded(b, openSession({.rankCount = 2, .threadCount = 2})).run();
  EXPECT_EQ(met, 2);
}

TEST(Threads, CallersTakeTurnsOnASession) {
  Builder b(2);
  Buffer source = b.argument(b.rows(1)), scratch = b.workspace(1);
  b.collective(AllReduce, {{1, 2}}, source, scratch);
  b.copy(scratch, b.result(b.rows(1)));
  SessionPtr session = openSession({.rankCount = 2});
  std::vector<std::future<void>> callers;
  for (float caller : iota(4))
    callers.push_back(std::async(std::launch::async, [&, caller] {
      for (float i : iota(20))
        EXPECT_EQ(Loaded(b, session)({caller, i}), Floats(2, caller + i));
    }));
  for (std::future<void> &caller : callers)
    caller.get();
}

TEST(Cancel, EndsKernelsAndCollectivesAndLeavesTheSessionUsable) {
  constexpr int kTasks = 1000, kGoal = 1'000'000;
  std::atomic<int> counter = 0;
  Builder b(2);
  Buffer source = b.argument(b.rows(1));
  b.launch("meet", b.apply(Operator::Mul, b.rank(), kTasks), {},
           {addressOf(&counter), kGoal});
  b.record(0);
  b.stream = Stream::Transfer;
  b.wait(0);
  b.collective(AllReduce, {{1, 2}}, source, b.result(b.rows(1)));
  Loaded loaded(b, openSession({.rankCount = 2, .threadCount = 2}));
  std::jthread canceller([&] {
    while (counter == 0)
      std::this_thread::yield();
    meshattnSessionCancel(loaded.session.get());
    counter += kGoal;
  });
  expectFailure([&] { loaded({1, 2}); }, MeshAttnCodeCancelled, "cancelled");
  canceller.join();
  EXPECT_LE(counter, kGoal + 2);
  meshattnSessionCancel(loaded.session.get());
  EXPECT_THAT(loaded({1, 2}), ElementsAre(3, 3));
}

TEST(Timeout, NamesTheCollectiveThatARankStallsBefore) {
  Builder b(2);
  b.ring([&](Value step) {
    if (b.stream == Stream::Transfer)
      b.launch("linger", b.apply(Operator::Mul, b.rank(), step), {}, {1000});
  });
  Loaded loaded(
      b,
      openSession({.rankCount = 2, .threadCount = 2, .timeoutSeconds = 0.2}));
  expectFailure([&] { loaded.run(); }, MeshAttnCodeCommunication,
                "rank 0 failed in 'test.collective': timed out after 0.2 s of "
                "waiting for rank 1");
}

TEST(Timeout, SparesARankThatIsSlowButWorking) {
  Builder b(2);
  Buffer source = b.argument(b.rows(1));
  b.launch("linger", b.apply(Operator::Mul, b.rank(), 100), {}, {10});
  b.collective(AllReduce, {{1, 2}}, source, b.result(b.rows(1)));
  Loaded loaded(
      b,
      openSession({.rankCount = 2, .threadCount = 1, .timeoutSeconds = 0.5}));
  EXPECT_THAT(loaded({1, 2}), ElementsAre(3, 3));
}

TEST(CallersCommunicator, ServesSomeOfTheRanks) {
  MeshAttnCommunicatorCallbacks callbacks{
      sizeof callbacks, nullptr,
      [](void *, const MeshAttnCollective *collective) -> MeshAttnStatus * {
        EXPECT_EQ(collective->kind, MeshAttnCollectiveAllGather);
        EXPECT_EQ(collective->members[collective->memberIndex],
                  collective->rank);
        std::copy_n(collective->members, collective->memberCount,
                    static_cast<float *>(collective->target));
        return nullptr;
      }};
  Builder b(4);
  Buffer source = b.argument(b.rows(1));
  b.collective(AllGather, {{2, 2}}, source, b.result(b.rows(2)));
  MeshAttnSessionOptions options{.rankCount = 4,
                                 .firstRank = 1,
                                 .localRankCount = 2,
                                 .callbacks = &callbacks};
  EXPECT_THAT(Loaded(b, openSession(options))(iota(4)),
              ElementsAre(0, 0, 1, 3, 0, 2, 0, 0));
  options.callbacks = nullptr;
  expectFailure([&] { openSession(options); }, MeshAttnCodeInvalidArgument,
                "need the caller's communicator");
}

TEST(CallersCommunicator, OneRanksFailureReleasesTheOthers) {
  std::atomic<bool> interrupted = false;
  MeshAttnCommunicatorCallbacks callbacks{sizeof callbacks, &interrupted};
  callbacks.collective = [](void *flag, const MeshAttnCollective *collective) {
    if (collective->rank != 1)
      static_cast<std::atomic<bool> *>(flag)->wait(false);
    return meshattnStatusCreate(MeshAttnCodeCommunication, collective->rank == 1
                                                               ? "link down"
                                                               : "interrupted");
  };
  callbacks.interrupt = [](void *flag) {
    *static_cast<std::atomic<bool> *>(flag) = true;
    static_cast<std::atomic<bool> *>(flag)->notify_all();
  };
  Builder b(3);
  b.collective(AllReduce, {{1, 3}}, b.workspace(1), b.workspace(1));
  Loaded loaded(b, openSession({.rankCount = 3, .callbacks = &callbacks}));
  expectFailure([&] { loaded.run(); }, MeshAttnCodeCommunication,
                "rank 1 failed in 'test.collective': link down");
}

TEST(Images, AreSharedByContentAndReleased) {
  auto mappings = [] {
    std::string maps = readFile("/proc/self/maps");
    int count = 0;
    for (size_t at = 0;
         (at = maps.find("meshattn-kernel", at + 1)) != std::string::npos;)
      ++count;
    return count;
  };
  Builder first(1), second(1);
  for (Builder *b : {&first, &second})
    b->launch("storeImageNumber", 1, {b->result({{1}})}, {});
  std::string image = readFile(SECOND_IMAGE);
  second.program.kernels[0]->image.assign(image.begin(), image.end());

  SessionPtr session = openSession({});
  {
    Loaded one(first, session);
    int alone = mappings();
    EXPECT_GT(alone, 0);
    Loaded again(first, session);
    EXPECT_EQ(mappings(), alone);
    // This reuses the descriptor that the first image was loaded through.
    Loaded two(second, session);
    one.run();
    two.run();
    EXPECT_THAT(one.get(0), ElementsAre(1));
    EXPECT_THAT(two.get(0), ElementsAre(2));
  }
  EXPECT_EQ(mappings(), 0);
}

TEST(Interface, HandlesKeepAliveWhatTheyNeed) {
  Builder b(2);
  Buffer source = b.argument(b.rows(1));
  b.collective(AllReduce, {{1, 2}}, source, b.result(b.rows(1)));
  Loaded loaded(b);
  loaded.session = nullptr;
  EXPECT_THAT(loaded({1, 2}), ElementsAre(3, 3));
  loaded.artifact = nullptr;
  loaded.run();
}

TEST(Interface, TakesOlderAndNewerStructs) {
  struct {
    MeshAttnSessionOptions known;
    int64_t future;
  } options{{.size = offsetof(MeshAttnSessionOptions, firstRank),
             .rankCount = 2,
             .firstRank = -5},
            0};
  auto open = [&] {
    MeshAttnSession *session = nullptr;
    ok(meshattnSessionCreate(&options.known, &session));
    return SessionPtr(session, meshattnSessionDestroy);
  };
  MeshAttnSessionInfo info{.size =
                               offsetof(MeshAttnSessionInfo, communicatorName)};
  ok(meshattnSessionGetInfo(open().get(), &info));
  EXPECT_EQ(info.localRankCount, 2);
  EXPECT_EQ(info.communicatorName, nullptr);

  options.known = {.size = sizeof options};
  open();
  options.future = 1;
  expectFailure(open, MeshAttnCodeUnsupported, "does not know");
  options.known.size = 0;
  expectFailure(open, MeshAttnCodeInvalidArgument, "sizeof");
  expectFailure([] { ok(meshattnSessionSynchronize(nullptr)); },
                MeshAttnCodeInvalidArgument, "'session' is null");
}

} // namespace
} // namespace meshattn::test
