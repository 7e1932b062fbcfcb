//===- Threads.h - Threads whose stacks are of a known size ---------------===//

#ifndef MESHATTN_LIB_COMPILER_THREADS_H
#define MESHATTN_LIB_COMPILER_THREADS_H

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/Support/thread.h"

#include <vector>

namespace meshattn {

/// Calls `work` on each of `count` new threads, and waits for them. What MLIR's
/// parser and LLVM can take then depends neither on the caller's stack nor on
/// the process's default.
inline void runOnThreads(size_t count, llvm::function_ref<void()> work) {
  constexpr std::optional<unsigned> kStackBytes = 32 << 20;
  std::vector<llvm::thread> threads;
  threads.reserve(count);
  while (threads.size() < count)
    threads.emplace_back(std::optional(kStackBytes), work);
  for (llvm::thread &thread : threads)
    thread.join();
}

} // namespace meshattn

#endif // MESHATTN_LIB_COMPILER_THREADS_H
