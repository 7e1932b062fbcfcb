//===- Threads.h - Threads whose stacks are of a known size ---------------===//

#ifndef MESHATTN_LIB_COMPILER_THREADS_H
#define MESHATTN_LIB_COMPILER_THREADS_H

#include "llvm/ADT/STLFunctionalExtras.h"

#include <pthread.h>
#include <vector>

namespace meshattn {

/// Calls `work` on each of up to `count` new threads, and waits for them. What
/// MLIR's parser and LLVM can take then depends neither on the caller's stack
/// nor on the process's default. Returns whether any thread could be started,
/// where LLVM's own would abort.
[[nodiscard]] inline bool runOnThreads(size_t count,
                                       llvm::function_ref<void()> work) {
  constexpr size_t kStackBytes = 32 << 20;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  auto call = [](void *function) -> void * {
    (*static_cast<decltype(work) *>(function))();
    return nullptr;
  };
  std::vector<pthread_t> threads;
  for (pthread_t thread{};
       threads.size() < count &&
       pthread_create(&thread, &attributes, call, &work) == 0;)
    threads.push_back(thread);
  pthread_attr_destroy(&attributes);
  for (pthread_t thread : threads)
    pthread_join(thread, nullptr);
  return !threads.empty();
}

inline constexpr const char *kNoThread =
    "cannot start a thread; raise the limits on processes and memory";

} // namespace meshattn

#endif // MESHATTN_LIB_COMPILER_THREADS_H
