// Settings, memory, launch limits, lazy streams and counts.

#include "EmulatorTest.h"

namespace meshattn::cuda {
namespace {

using DriverTest = EmulatorTest;

TEST_F(DriverTest, BadSettingsAreNamed) {
  for (auto [name, value] : {std::pair{"ARCH", "75"},
                             {"DEVICES", "0"},
                             {"MEMORY", "1G"},
                             {"MULTIPROCESSORS", "0"},
                             {"SEED", "-1"}}) {
    restart();
    EXPECT_ERROR(set(name, value), name);
  }
}

TEST_F(DriverTest, EachDeviceHasItsOwnMemoryLimit) {
  EXPECT_OK(set("MEMORY", "1024"));
  CUdeviceptr all = allocate(256), more = 0;
  EXPECT_EQ(cuMemAlloc_v2(&more, 1), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_ERROR(cuMemsetD8Async(all, 0, 1025, nullptr), "out-of-bounds");
  EXPECT_OK(cuMemFree_v2(all));
  EXPECT_ERROR(cuMemFree_v2(all), "already freed");
  EXPECT_OK(cuMemAlloc_v2(&more, 1024));
  use(1);
  EXPECT_OK(cuMemAlloc_v2(&more, 1024));
}

TEST_F(DriverTest, IllegalLaunchesAreRefused) {
  const struct {
    const char *attributes;
    Size block, grid;
    const char *error;
  } cases[] = {{"", {1, 1, 1}, {0, 1, 1}, "the grid (0, 1, 1)"},
               {"", {1, 1, 1}, {1, 65536, 1}, "the grid (1, 65536, 1)"},
               {"", {1, 1, 65}, {1, 1, 1}, "the block (1, 1, 65)"},
               {"", {64, 32, 1}, {1, 1, 1}, "2048 threads"},
               {".maxntid 32", {33, 1, 1}, {1, 1, 1}, ".maxntid"},
               {".reqntid 64", {32, 2, 1}, {1, 1, 1}, ".reqntid"}};
  for (auto [attributes, block, grid, error] : cases) {
    EXPECT_OK(load("", attributes));
    EXPECT_ERROR(launch(0, block, grid), error);
  }
}

TEST_F(DriverTest, SharedMemoryIsLimitedByArchitecture) {
  auto launchWith = [&](int bytes) {
    return launch(0, {1, 1, 1}, {1, 1, 1}, bytes);
  };
  auto allow = [&](int bytes) {
    return cuFuncSetAttribute(
        kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes);
  };
  for (auto [arch, kib] : {std::pair{"80", 163}, {"86", 99}, {"90", 227}}) {
    EXPECT_OK(set("ARCH", arch));
    EXPECT_OK(load("ld.shared.u32 %r, [s];")); // Only used variables count.
    int most = kib * 1024 - 256;
    EXPECT_ERROR(launchWith(48 * 1024 - 255), "dynamic shared memory");
    EXPECT_ERROR(allow(most + 1), "dynamic shared memory");
    EXPECT_OK(allow(most));
    EXPECT_OK(launchWith(most));
  }
}

TEST_F(DriverTest, StreamsAndFunctionsBelongToADevice) {
  EXPECT_OK(load(""));
  CUstream stream = newStream();
  use(1);
  EXPECT_ERROR(launch(0), "loaded on device 0");
  EXPECT_OK(load(""));
  EXPECT_ERROR(launch(0, {1, 1, 1}, {1, 1, 1}, 0, stream),
               "belongs to device 0");
}

TEST_F(DriverTest, AFaultSticksToItsDeviceUntilRelease) {
  EXPECT_ERROR(run("trap;", 0), "trapped");
  EXPECT_ERROR(run("", 0), "trapped");
  use(1);
  EXPECT_OK(run("", 0));
  restart();
  EXPECT_OK(run("", 0));
}

TEST_F(DriverTest, AWaitRunsOnlyWhatItDependsOn) {
  CUdeviceptr data = allocate(1);
  CUstream writer = newStream(), reader = newStream();
  CUevent event = nullptr;
  EXPECT_OK(cuEventCreate(&event, 0));
  EXPECT_OK(cuMemsetD8Async(data, 1, 4, writer));
  EXPECT_OK(cuEventRecord(event, writer));
  EXPECT_OK(cuMemsetD8Async(data, 2, 4, writer));
  EXPECT_EQ(download(data, 1, reader), Words{kPoison});
  EXPECT_OK(cuStreamWaitEvent(reader, event, 0));
  // A later record does not move a wait that is already queued.
  EXPECT_OK(cuEventRecord(event, writer));
  EXPECT_EQ(download(data, 1, reader), Words{0x01010101});
  EXPECT_OK(cuStreamQuery(writer));
  EXPECT_EQ(download(data, 1, reader), Words{0x02020202});
}

TEST_F(DriverTest, TheDefaultStreamFollowsOnlyBlockingStreams) {
  CUdeviceptr data = allocate(2);
  EXPECT_OK(cuMemsetD8Async(data, 0, 4, newStream(0)));
  EXPECT_OK(cuMemsetD8Async(data + 4, 0, 4, newStream()));
  EXPECT_EQ(download(data, 2), (Words{0, kPoison}));
}

TEST_F(DriverTest, CountsAreOfWarpsThatRan) {
  EXPECT_OK(load("popc.b32 %r, %t;"));
  EXPECT_OK(launch(0, {33, 1, 1}, {3, 1, 1}));
  EXPECT_EQ(meshattnEmulatorLaunchCount("k"), 0U);
  EXPECT_OK(cuStreamSynchronize(nullptr));
  EXPECT_EQ(meshattnEmulatorLaunchCount("k"), 1U);
  EXPECT_EQ(meshattnEmulatorInstructionCount("setp"), 12U);
  EXPECT_THAT(meshattnEmulatorReport(),
              testing::ContainsRegex("\"popc.b32\": ?6"));
  meshattnEmulatorResetCounts();
  EXPECT_EQ(meshattnEmulatorInstructionCount(""), 0U);
}

} // namespace
} // namespace meshattn::cuda
