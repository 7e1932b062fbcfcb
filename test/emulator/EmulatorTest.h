// The tests call the emulator's exported functions, as a CUDA program would.
// Each starts with fresh devices and counts, and with device 0 current.

#ifndef MESHATTN_TEST_EMULATOR_EMULATORTEST_H
#define MESHATTN_TEST_EMULATOR_EMULATORTEST_H

#include "cuda/DriverApi.h"
#include "emulator/Counts.h"

#include <gmock/gmock.h>

#include <array>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

namespace meshattn::cuda {

#define MESHATTN_DECLARE(name, parameters) extern "C" CUresult name parameters;
MESHATTN_CUDA_FUNCTIONS(MESHATTN_DECLARE)
MESHATTN_CUDA_OPTIONAL_FUNCTIONS(MESHATTN_DECLARE)
MESHATTN_CUDA_GRAPH_FUNCTIONS(MESHATTN_DECLARE)
#undef MESHATTN_DECLARE

using testing::AllOf;
using testing::HasSubstr;
using Words = std::vector<uint32_t>;

constexpr uint32_t kPoison = 0x7ffd7ffd;

/// Empty for success.
inline std::string message(CUresult status) {
  const char *text = "";
  if (status)
    cuGetErrorString(status, &text);
  return text;
}

#define EXPECT_OK(call) EXPECT_EQ(message(call), "")
#define EXPECT_ERROR(call, text) EXPECT_THAT(message(call), HasSubstr(text))

class EmulatorTest : public testing::Test {
protected:
  static constexpr int kDevices = 3;
  /// The PTX line on which a kernel's body starts.
  static constexpr int kFirstLine = 10;

  void SetUp() override {
    EXPECT_OK(cuInit(0));
    for (int device = 0; device < kDevices; ++device)
      EXPECT_OK(cuDevicePrimaryCtxRetain(&contexts[device], device));
    use(0);
    meshattnEmulatorResetCounts();
  }

  void TearDown() override {
    for (int device = 0; device < kDevices; ++device)
      EXPECT_OK(cuDevicePrimaryCtxRelease_v2(device));
    for (const std::string &name : std::exchange(settings, {}))
      unsetenv(name.c_str());
  }

  /// Gives a row of a table fresh devices.
  void restart() {
    TearDown();
    SetUp();
  }

  CUresult set(const std::string &name, const char *value) {
    settings.push_back("MESHATTN_EMULATOR_" + name);
    setenv(settings.back().c_str(), value, 1);
    return cuInit(0);
  }

  void use(int device) { EXPECT_OK(cuCtxSetCurrent(contexts[device])); }

  static CUdeviceptr allocate(size_t words) {
    CUdeviceptr pointer = 0;
    EXPECT_OK(cuMemAlloc_v2(&pointer, 4 * words));
    return pointer;
  }

  static CUdeviceptr upload(const Words &words) {
    CUdeviceptr pointer = allocate(words.size());
    EXPECT_OK(
        cuMemcpyHtoDAsync_v2(pointer, words.data(), 4 * words.size(), nullptr));
    EXPECT_OK(cuStreamSynchronize(nullptr));
    return pointer;
  }

  static Words download(CUdeviceptr pointer, size_t size,
                        CUstream stream = nullptr) {
    Words words(size);
    EXPECT_OK(cuMemcpyDtoHAsync_v2(words.data(), pointer, 4 * size, stream));
    EXPECT_OK(cuStreamSynchronize(stream));
    return words;
  }

  static CUstream newStream(unsigned flags = CU_STREAM_NON_BLOCKING) {
    CUstream stream = nullptr;
    EXPECT_OK(cuStreamCreate(&stream, flags));
    return stream;
  }

  /// An executable graph of what `calls` does with `stream`.
  template <typename Calls>
  static CUgraphExec capture(CUstream stream, Calls calls) {
    CUgraph graph = nullptr;
    CUgraphExec instance = nullptr;
    EXPECT_OK(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    calls(stream);
    EXPECT_OK(cuStreamEndCapture(stream, &graph));
    EXPECT_OK(cuGraphInstantiateWithFlags(&instance, graph, 0));
    EXPECT_OK(cuGraphDestroy(graph));
    return instance;
  }

  /// Loads a kernel `k` with 256 bytes of shared memory, `s`. `body` finds the
  /// argument in %g and the thread's number in %t. %first holds in thread 0,
  /// and %low in warp 0.
  CUresult load(const std::string &body, const std::string &attributes = "",
                const std::string &target = "sm_80") {
    std::string text = ".version 8.0\n.target " + target + R"(
        .address_size 64
        .visible .entry k(.param .u64 argument) )" +
                       attributes + R"( {
        .shared .align 16 .b8 s[256];
        .reg .pred %p, %first, %low; .reg .b16 %h, %i;
        .reg .b32 %r, %t; .reg .b64 %g, %d;
        ld.param.u64 %g, [argument]; mov.u32 %t, %tid.x;
        setp.eq.u32 %first, %t, 0; setp.lt.u32 %low, %t, 32;
        )" + body + "\nret;\n}";
    CUresult status =
        cuModuleLoadDataEx(&module, text.c_str(), 0, nullptr, nullptr);
    return status ? status : cuModuleGetFunction(&kernel, module, "k");
  }

  using Size = std::array<unsigned, 3>;

  CUresult launch(CUdeviceptr argument, Size block = {1, 1, 1},
                  Size grid = {1, 1, 1}, unsigned sharedBytes = 0,
                  CUstream stream = nullptr) {
    void *parameter = &argument;
    return cuLaunchKernel(kernel, grid[0], grid[1], grid[2], block[0], block[1],
                          block[2], sharedBytes, stream, &parameter, nullptr);
  }

  CUresult run(const std::string &body, CUdeviceptr argument,
               unsigned threads = 1) {
    CUresult status = load(body);
    if (!status)
      status = launch(argument, {threads, 1, 1});
    return status ? status : cuStreamSynchronize(nullptr);
  }

  CUmodule module = nullptr;
  CUfunction kernel = nullptr;

private:
  std::array<CUcontext, kDevices> contexts{};
  std::vector<std::string> settings;
};

} // namespace meshattn::cuda

#endif // MESHATTN_TEST_EMULATOR_EMULATORTEST_H
