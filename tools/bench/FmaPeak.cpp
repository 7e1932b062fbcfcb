//===- FmaPeak.cpp - Prints the host's FMA rate, in FLOP/s ----------------===//
//
// Each thread runs independent chains of multiply-adds on the widest vectors,
// enough to fill the pipelines and few enough to stay in registers. For bf16
// they are dot products of pairs, and the rate is 0 on a host without those.
//
//===----------------------------------------------------------------------===//

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kLanes = 16, kChains = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8, kChains = 12;
#else
constexpr int kLanes = 4, kChains = 12;
#endif
constexpr int kSteps = 20'000'000;

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

#if defined(__AVX512BF16__)
#include <immintrin.h>
constexpr int kPairFlops = 4;
static Vector addPairs(Vector sum, Vector pairs) {
  return _mm512_dpbf16_ps(sum, (__m512bh)pairs, (__m512bh)pairs);
}
#else
constexpr int kPairFlops = 0;
static Vector addPairs(Vector sum, Vector) { return sum; }
#endif

template <bool IsBf16>
static void multiplyAndAdd() {
  // The volatile accesses keep the compiler from folding or dropping the work.
  volatile float opaque = 0.5F;
  Vector factor = Vector{} + opaque, term = Vector{} + opaque, chains[kChains];
  for (Vector &chain : chains)
    chain = Vector{} + opaque;
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 24
    for (Vector &chain : chains)
      chain = IsBf16 ? addPairs(chain, factor) : chain * factor + term;
  }
  for (Vector chain : chains) {
    [[maybe_unused]] volatile Vector kept = chain;
  }
}

int main(int argc, char **argv) {
  long threads = argc == 3 ? std::strtol(argv[1], nullptr, 10) : 0;
  if (threads < 1) {
    std::fputs("usage: fma-peak THREADS f32|bf16\n", stderr);
    return 2;
  }
  bool isBf16 = std::string_view(argv[2]) == "bf16";
  double flops = (isBf16 ? kPairFlops : 2.0) * kLanes * kChains * kSteps;
  // The best of several, as another library's threads may still be spinning.
  double best = 0;
  for (int attempt = 0; attempt < 4; ++attempt) {
    auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> workers(threads);
    for (std::thread &worker : workers)
      worker =
          std::thread(isBf16 ? multiplyAndAdd<true> : multiplyAndAdd<false>);
    for (std::thread &worker : workers)
      worker.join();
    std::chrono::duration<double> time =
        std::chrono::steady_clock::now() - start;
    best = std::max(best, flops * threads / time.count());
  }
  std::printf("%g\n", best);
}
