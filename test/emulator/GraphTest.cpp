// What a captured graph does, and each rule of capture.

#include "EmulatorTest.h"

#include <functional>
#include <thread>

namespace meshattn::cuda {
namespace {

class GraphTest : public EmulatorTest {
protected:
  void SetUp() override {
    EmulatorTest::SetUp();
    origin = newStream(0);
    side = newStream();
    data = upload({0, 0});
    EXPECT_OK(cuEventCreate(&event, 0));
    EXPECT_OK(load(
        "ld.global.u32 %r, [%g]; add.u32 %r, %r, 1; st.global.u32 [%g], %r;"));
  }

  CUresult increment(CUdeviceptr word, CUstream stream) {
    return launch(word, {1, 1, 1}, {1, 1, 1}, 0, stream);
  }
  CUresult order(CUstream first, CUstream second) {
    EXPECT_OK(cuEventRecord(event, first));
    return cuStreamWaitEvent(second, event, 0);
  }
  static CUresult
  begin(CUstream stream,
        CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL) {
    return cuStreamBeginCapture_v2(stream, mode);
  }
  static CUresult end(CUstream stream) {
    CUgraph graph = nullptr;
    return cuStreamEndCapture(stream, &graph);
  }
  static CUresult allocateMore() {
    CUdeviceptr more = 0;
    return cuMemAlloc_v2(&more, 4);
  }
  CUresult onAnotherThread(const std::function<CUresult()> &call) {
    CUresult status = CUDA_SUCCESS;
    std::thread([&] {
      use(0);
      status = call();
    }).join();
    return status;
  }

  CUstream origin = nullptr, side = nullptr;
  CUevent event = nullptr;
  CUdeviceptr data = 0;
};

TEST_F(GraphTest, OnlyALaunchRunsTheWorkWithItsArgumentsAsTheyWere) {
  CUgraphExec graph = capture(origin, [&](CUstream stream) {
    CUdeviceptr word = data;
    void *parameter = &word;
    EXPECT_OK(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, &parameter,
                             nullptr));
    word += 4;
  });
  EXPECT_EQ(download(data, 2, origin), (Words{0, 0}));
  // The second launch follows the first, though on another stream.
  EXPECT_OK(cuGraphLaunch(graph, origin));
  EXPECT_OK(cuGraphLaunch(graph, side));
  EXPECT_EQ(download(data, 2, side), (Words{2, 0}));
  EXPECT_OK(cuMemFree_v2(data));
  EXPECT_OK(cuGraphLaunch(graph, origin));
  EXPECT_ERROR(cuStreamSynchronize(origin), "use after free");
  EXPECT_OK(cuGraphExecDestroy(graph));
}

TEST_F(GraphTest, ForkedWorkHasOnlyTheOrderThatEventsGaveIt) {
  for (bool waits : {true, false}) {
    restart();
    CUgraphExec graph = capture(origin, [&](CUstream stream) {
      EXPECT_OK(order(stream, side));
      EXPECT_OK(increment(data, stream));
      EXPECT_OK(waits ? order(stream, side) : CUDA_SUCCESS);
      EXPECT_OK(cuMemcpyDtoDAsync_v2(data + 4, data, 4, side));
      EXPECT_OK(order(side, stream));
    });
    EXPECT_OK(cuGraphLaunch(graph, origin));
    EXPECT_EQ(download(data, 2, origin), (Words{1, waits}));
    EXPECT_ERROR(cuEventQuery(event), "last recorded in a capture");
    EXPECT_ERROR(cuStreamWaitEvent(side, event, 0),
                 "last recorded in a capture");
  }
}

TEST_F(GraphTest, AGraphDoesNotKeepItsKernelsLoaded) {
  CUgraphExec graph = capture(
      origin, [&](CUstream stream) { EXPECT_OK(increment(data, stream)); });
  EXPECT_OK(cuModuleUnload(module));
  EXPECT_ERROR(cuGraphLaunch(graph, origin), "destroyed");
}

TEST_F(GraphTest, AForkMustRejoin) {
  EXPECT_OK(begin(origin));
  EXPECT_OK(order(origin, side));
  EXPECT_OK(order(side, origin));
  EXPECT_OK(increment(data, side));
  EXPECT_EQ(end(origin), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
  EXPECT_EQ(download(data, 2, side), (Words{0, 0}));
}

TEST_F(GraphTest, ABrokenRuleFailsTheWholeCapture) {
  constexpr CUresult kUnsupported = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  uint32_t host = 0;
  auto afterRecord = [&](CUstream stream, CUresult (*call)(CUevent)) {
    EXPECT_OK(cuEventRecord(event, stream));
    return call(event);
  };
  const std::pair<std::function<CUresult()>, CUresult> cases[] = {
      {allocateMore, kUnsupported},
      {[&] { return cuMemFree_v2(data); }, kUnsupported},
      {[&] { return load(""); }, kUnsupported},
      {[&] { return cuStreamSynchronize(origin); }, kUnsupported},
      {[&] { return cuStreamQuery(side); }, kUnsupported},
      {[&] { return cuStreamDestroy_v2(origin); }, kUnsupported},
      {[&] { return afterRecord(side, cuEventQuery); }, kUnsupported},
      {[&] { return cuMemcpyHtoDAsync_v2(data, &host, 4, origin); },
       kUnsupported},
      {[&] { return cuMemcpyDtoHAsync_v2(&host, data, 4, origin); },
       kUnsupported},
      {[&] { return afterRecord(origin, cuEventSynchronize); },
       CUDA_ERROR_CAPTURED_EVENT},
      {[&] { return order(side, origin); },
       CUDA_ERROR_STREAM_CAPTURE_ISOLATION},
      {[&] { return increment(data, nullptr); },
       CUDA_ERROR_STREAM_CAPTURE_IMPLICIT},
      {[&] { return begin(side), order(side, origin); },
       CUDA_ERROR_STREAM_CAPTURE_MERGE},
      {[&] { return order(origin, side), end(side); },
       CUDA_ERROR_STREAM_CAPTURE_UNMATCHED},
      {[&] { return onAnotherThread([&] { return end(origin); }); },
       CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD}};
  for (const auto &[call, status] : cases) {
    restart();
    EXPECT_OK(begin(origin));
    EXPECT_EQ(call(), status);
    EXPECT_EQ(increment(data, origin), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    EXPECT_EQ(end(origin), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    EXPECT_OK(increment(data, origin));
  }
}

TEST_F(GraphTest, TheModeSaysWhichThreadsMayAllocate) {
  for (CUstreamCaptureMode mode :
       {CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        CU_STREAM_CAPTURE_MODE_RELAXED}) {
    EXPECT_OK(begin(origin, mode));
    EXPECT_EQ(onAnotherThread(allocateMore) == CUDA_SUCCESS,
              mode != CU_STREAM_CAPTURE_MODE_GLOBAL);
    EXPECT_EQ(allocateMore() == CUDA_SUCCESS,
              mode == CU_STREAM_CAPTURE_MODE_RELAXED);
    end(origin);
  }
}

TEST_F(GraphTest, CapturesBeginAndEndInPairs) {
  EXPECT_ERROR(begin(nullptr), "the default stream cannot capture");
  EXPECT_ERROR(end(origin), "not capturing");
  EXPECT_OK(begin(origin));
  EXPECT_ERROR(begin(origin), "already capturing");
  EXPECT_OK(end(origin));
}

} // namespace
} // namespace meshattn::cuda
