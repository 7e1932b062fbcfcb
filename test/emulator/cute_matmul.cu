// C = A B for 64 x 64 row-major halves, through swizzled shared memory. A is
// read with plain ldmatrix, and B with the transposing one.

#include <cute/tensor.hpp>

using namespace cute;

extern "C" __global__ void matmul(const half_t *a, const half_t *b, float *c) {
  using Rows = Layout<Shape<_64, _64>, Stride<_64, _1>>;
  using Columns = Layout<Shape<_64, _64>, Stride<_1, _64>>;
  __shared__ __align__(128) half_t storage[2][64 * 64];
  auto shared = [&](int index, auto layout) {
    return make_tensor(make_smem_ptr(storage[index]),
                       composition(Swizzle<3, 3, 3>{}, layout));
  };

  auto loader = make_tiled_copy(
      Copy_Atom<SM80_CP_ASYNC_CACHEGLOBAL<uint128_t>, half_t>{},
      Layout<Shape<_16, _8>, Stride<_8, _1>>{}, Layout<Shape<_1, _8>>{});
  auto load = loader.get_slice(threadIdx.x);
  for (int index = 0; index < 2; ++index)
    copy(loader,
         load.partition_S(make_tensor(make_gmem_ptr(index ? b : a), Rows{})),
         load.partition_D(shared(index, Rows{})));
  cp_async_fence();
  cp_async_wait<0>();
  __syncthreads();

  auto mma = make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN{},
                            Layout<Shape<_2, _2>>{}, Tile<_32, _32, _16>{});
  auto thread = mma.get_slice(threadIdx.x);
  auto left = thread.partition_fragment_A(shared(0, Rows{}));
  auto right = thread.partition_fragment_B(shared(1, Columns{}));
  auto read = [](auto reader, auto tile, auto &fragment) {
    auto slice = reader.get_slice(threadIdx.x);
    copy(reader, slice.partition_S(tile), slice.retile_D(fragment));
  };
  read(make_tiled_copy_A(Copy_Atom<SM75_U32x4_LDSM_N, half_t>{}, mma),
       shared(0, Rows{}), left);
  read(make_tiled_copy_B(Copy_Atom<SM75_U16x8_LDSM_T, half_t>{}, mma),
       shared(1, Columns{}), right);

  auto result = thread.partition_C(make_tensor(make_gmem_ptr(c), Rows{}));
  auto sum = thread.make_fragment_C(result);
  clear(sum);
  gemm(mma, left, right, sum);
  copy(sum, result);
}
