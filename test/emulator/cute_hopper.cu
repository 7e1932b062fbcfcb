// C = A B^T for one tile of 64 x 128, by a producer warpgroup that fills a ring
// with TMA and a consumer on wgmma. C leaves through stmatrix and TMA, as f16
// in the major of A. CuTe supplies every layout and matrix descriptor.

#include <cute/tensor.hpp>

#include <cute/arch/copy_sm90_tma.hpp>
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

using namespace cute;
using cutlass::arch::ClusterTransactionBarrier;
using GMMA::Major;

constexpr int kStages = 2, kM = 64, kN = 128, kK = 64;

/// `Rows` x `Columns`, cut along its major into panels of `Bytes` a row.
template <class T, int Bytes, Major Order, int Rows, int Columns>
struct alignas(1024) SharedTile {
  static constexpr bool kIsRowMajor = Order == Major::K;
  static constexpr int kWidth = Bytes / sizeof(T);
  T values[Rows * Columns];

  __device__ auto tensor() {
    using Atoms = tuple<
        GMMA::Layout_INTER_Atom<T, Order>, GMMA::Layout_SW32_Atom<T, Order>,
        GMMA::Layout_SW64_Atom<T, Order>, GMMA::Layout_SW128_Atom<T, Order>>;
    return make_tensor(
        make_smem_ptr(values),
        tile_to_shape(
            tuple_element_t<log_2(Bytes / 16U), Atoms>{},
            Shape<Int<Rows>, Int<Columns>>{},
            conditional_t<kIsRowMajor, Step<_1, _2>, Step<_2, _1>>{}));
  }

  /// Gives `move` each panel and its coordinates, for a tile at `column`.
  template <class Move>
  __device__ void forEachPanel(int column, Move move) {
#pragma unroll 1
    for (int at = 0; at < (kIsRowMajor ? Columns : Rows); at += kWidth)
      if (kIsRowMajor)
        move(values + at * Rows, column + at, 0);
      else
        move(values + at * Columns, at, column);
  }
};

template <Major Order>
using ResultTile = SharedTile<half_t, 128, Order, kM, kN>;

template <Major Order>
__device__ void store(const float *sums, ResultTile<Order> &tile,
                      const void *map) {
  auto mma = make_tiled_mma(SM90_64x128x16_F32F16F16_SS<Major::K, Major::K>{});
  auto rounded =
      make_tensor<half_t>(partition_shape_C(mma, Shape<Int<kM>, Int<kN>>{}));
#pragma unroll
  for (int i = 0; i < size(rounded); ++i)
    rounded.data()[i] = half_t(sums[i]);
  using Store =
      conditional_t<Order == Major::K, SM90_U32x4_STSM_N, SM90_U16x8_STSM_T>;
  auto writer = make_tiled_copy_C(Copy_Atom<Store, half_t>{}, mma);
  auto slice = writer.get_slice(threadIdx.x);
  copy(writer, slice.retile_S(rounded), slice.partition_D(tile.tensor()));
  tma_store_fence();
  cutlass::arch::NamedBarrier::sync(128, 0);
  if (threadIdx.x == 0) {
    tile.forEachPanel(0, [&](half_t *panel, int x, int y) {
      SM90_TMA_STORE_2D::copy(map, panel, x, y);
    });
    tma_store_arrive();
    tma_store_wait<0>();
  }
}

template <class T, class Instruction, int Bytes, Major OfA, Major OfB>
__device__ void multiply(const void *a, const void *b, const void *c,
                         int depth) {
  struct Storage {
    SharedTile<T, Bytes, OfA, kM, kK> a[kStages];
    SharedTile<T, Bytes, OfB, kN, kK> b[kStages];
    ResultTile<OfA> c;
    uint64_t full[kStages], empty[kStages];
  };
  extern __shared__ __align__(1024) char bytes[];
  auto &shared = *reinterpret_cast<Storage *>(bytes);
  if (threadIdx.x < kStages) {
    ClusterTransactionBarrier::init(&shared.full[threadIdx.x], 1);
    ClusterTransactionBarrier::init(&shared.empty[threadIdx.x], 128);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();

  if (threadIdx.x >= 128) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (threadIdx.x >= 160 || !elect_one_sync())
      return;
    prefetch_tma_descriptor(static_cast<const TmaDescriptor *>(a));
#pragma unroll 1
    for (int step = 0; step * kK < depth; ++step) {
      int stage = step % kStages;
      ClusterTransactionBarrier::wait(&shared.empty[stage],
                                      step / kStages % 2 ^ 1);
      ClusterTransactionBarrier::arrive_and_expect_tx(
          &shared.full[stage], sizeof shared.a[0] + sizeof shared.b[0]);
      auto from = [&](const void *map) {
        return [&, map](T *panel, int x, int y) {
          SM90_TMA_LOAD_2D::copy(map, &shared.full[stage],
                                 uint64_t(TMA::CacheHintSm90::EVICT_NORMAL),
                                 panel, x, y);
        };
      };
      shared.a[stage].forEachPanel(step * kK, from(a));
      shared.b[stage].forEachPanel(step * kK, from(b));
    }
    return;
  }

  cutlass::arch::warpgroup_reg_alloc<216>();
  auto mma = make_tiled_mma(Instruction{});
  auto thread = mma.get_slice(threadIdx.x);
  auto sum = partition_fragment_C(mma, Shape<Int<kM>, Int<kN>>{});
  clear(sum);
#pragma unroll 1
  for (int step = 0; step * kK < depth; ++step) {
    int stage = step % kStages;
    ClusterTransactionBarrier::wait(&shared.full[stage], step / kStages % 2);
    auto left = thread.partition_fragment_A(shared.a[stage].tensor());
    auto right = thread.partition_fragment_B(shared.b[stage].tensor());
    if constexpr (is_same_v<typename decltype(left)::value_type, T>) {
      copy(thread.partition_A(shared.a[stage].tensor()), left);
      warpgroup_fence_operand(left);
    }
    warpgroup_fence_operand(sum);
    warpgroup_arrive();
    gemm(mma, left, right, sum);
    warpgroup_commit_batch();
    warpgroup_wait<0>();
    warpgroup_fence_operand(sum);
    ClusterTransactionBarrier::arrive(&shared.empty[stage]);
  }

  store(sum.data(), shared.c, c);
}

/// Named, say, `matmul_F16_128_SS_K_MN`.
#define KERNEL(T, Type, Bytes, Sources, A, B)                                  \
  extern "C" __global__ __launch_bounds__(256, 2) void                         \
      matmul_##Type##_##Bytes##_##Sources##_##A##_##B(                         \
          const __grid_constant__ TmaDescriptor a,                             \
          const __grid_constant__ TmaDescriptor b,                             \
          const __grid_constant__ TmaDescriptor c, int depth) {                \
    multiply<T,                                                                \
             SM90_64x128x16_F32##Type##Type##_##Sources<Major::A, Major::B>,   \
             Bytes, Major::A, Major::B>(&a, &b, &c, depth);                    \
  }

KERNEL(half_t, F16, 16, SS, K, MN)
KERNEL(half_t, F16, 16, SS, MN, K)
KERNEL(half_t, F16, 32, SS, K, MN)
KERNEL(half_t, F16, 32, SS, MN, K)
KERNEL(half_t, F16, 64, SS, K, MN)
KERNEL(half_t, F16, 64, SS, MN, K)
KERNEL(half_t, F16, 128, SS, K, MN)
KERNEL(bfloat16_t, BF16, 128, SS, MN, K)
KERNEL(bfloat16_t, BF16, 128, RS, K, MN)
