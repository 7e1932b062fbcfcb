//===- FmaPeak.cpp - Prints the host's f32 FMA rate, in FLOP/s ------------===//
//
// Each thread runs independent chains of multiply-adds on the widest vectors,
// enough to fill the pipelines and few enough to stay in registers.
//
//===----------------------------------------------------------------------===//

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kLanes = 16, kChains = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8, kChains = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kChains = 24;
#else
constexpr int kLanes = 4, kChains = 12;
#endif
constexpr int kSteps = 20'000'000;

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

static void multiplyAndAdd() {
  // The volatile accesses keep the compiler from folding or dropping the work.
  volatile float opaque = 0.5F;
  Vector factor = Vector{} + opaque, term = Vector{} + opaque, chains[kChains];
  for (Vector &chain : chains)
    chain = Vector{} + opaque;
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 24
    for (Vector &chain : chains)
      chain = chain * factor + term;
  }
  for (Vector chain : chains) {
    [[maybe_unused]] volatile Vector kept = chain;
  }
}

int main(int argc, char **argv) {
  long threads = argc == 2 ? std::strtol(argv[1], nullptr, 10) : 0;
  if (threads < 1) {
    std::fputs("usage: fma-peak THREADS\n", stderr);
    return 2;
  }
  // The best of several, as another library's threads may still be spinning.
  double best = 0;
  for (int attempt = 0; attempt < 4; ++attempt) {
    auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> workers(threads);
    for (std::thread &worker : workers)
      worker = std::thread(multiplyAndAdd);
    for (std::thread &worker : workers)
      worker.join();
    std::chrono::duration<double> time =
        std::chrono::steady_clock::now() - start;
    best = std::max(best,
                    2.0 * kLanes * kChains * kSteps * threads / time.count());
  }
  std::printf("%g\n", best);
}
