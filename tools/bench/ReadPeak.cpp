//===- ReadPeak.cpp - Prints how fast the host reads memory, in bytes/s ---===//
//
// Each thread adds up its share of a buffer that no cache holds. One stream of
// addresses may not keep enough lines on their way, so several counts of
// streams are tried, with and without prefetching, and the best rate counts.
//
//===----------------------------------------------------------------------===//

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <sys/mman.h>
#include <thread>
#include <vector>

using Line = uint64_t __attribute__((vector_size(64)));

constexpr size_t kBytes = size_t{1} << 30, kHugePage = 2 << 20;
constexpr size_t kLinesAhead = 64;

static void addUp(const Line *lines, size_t count, size_t streams,
                  bool prefetches) {
  // An odd length keeps the streams out of each other's cache sets.
  size_t length = ((count - kLinesAhead) / streams - 1) | 1;
  Line sum = {};
  for (size_t i = 0; i < length; ++i) {
    for (size_t stream = 0; stream < streams; ++stream) {
      const Line *line = lines + stream * length + i;
      if (prefetches)
        __builtin_prefetch(line + kLinesAhead, 0, 2);
      sum += *line;
    }
  }
  [[maybe_unused]] volatile Line kept = sum;
}

int main(int argc, char **argv) {
  long threads = argc == 2 ? std::strtol(argv[1], nullptr, 10) : 0;
  if (threads < 1 || threads > 4096) {
    std::fputs("usage: read-peak THREADS\n", stderr);
    return 2;
  }
  std::unique_ptr<Line, decltype(&std::free)> buffer(
      static_cast<Line *>(std::aligned_alloc(kHugePage, kBytes)), std::free);
  if (!buffer) {
    std::fputs("read-peak: out of memory\n", stderr);
    return 1;
  }
  madvise(buffer.get(), kBytes, MADV_HUGEPAGE);
  std::memset(buffer.get(), 1, kBytes);

  size_t share = kBytes / sizeof(Line) / threads;
  double best = 0;
  for (size_t streams : {1, 2, 4, 8}) {
    for (bool prefetches : {false, true, false, true}) {
      auto start = std::chrono::steady_clock::now();
      std::vector<std::thread> workers;
      workers.reserve(threads);
      for (long i = 0; i < threads; ++i)
        workers.emplace_back(addUp, buffer.get() + i * share, share, streams,
                             prefetches);
      for (std::thread &worker : workers)
        worker.join();
      std::chrono::duration<double> time =
          std::chrono::steady_clock::now() - start;
      best = std::max(best, kBytes / time.count());
    }
  }
  std::printf("%g\n", best);
}
