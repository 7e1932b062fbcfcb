//===- MockGpu.h - A driver and an NCCL that a test controls --------------===//
//
// A library over the emulator, for what real installations do and it does not:
// an old GPU, an NCCL without ncclAlltoAll, and calls that finish later.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_TEST_RUNTIME_MOCKGPU_H
#define MESHATTN_TEST_RUNTIME_MOCKGPU_H

#include <atomic>
#include <string>

namespace meshattn::test {

struct [[gnu::visibility("default")]] MockGpu {
  static MockGpu &get();
  /// Since the last call: 'k' for each kernel launched, and 'r' for each
  /// ncclAllReduce.
  static std::string takeCalls();

  std::atomic<int> computeMajor = 8;
  /// While set, no group completes.
  std::atomic<bool> stalled = false;
  std::atomic<int> stalledPolls = 0;
  /// Blocking communicators, calls made while a group is in progress, and
  /// aborts while a thread is inside NCCL.
  std::atomic<int> misuses = 0;
};

} // namespace meshattn::test

#endif // MESHATTN_TEST_RUNTIME_MOCKGPU_H
