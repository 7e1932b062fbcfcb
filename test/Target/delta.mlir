// RUN: meshattn-compile %s --target=cpu --emit=kernels | FileCheck %s --check-prefix=CPU
// RUN: meshattn-compile %s --target=sm_80 --emit=kernels | FileCheck %s --check-prefix=GPU

// A task sums a row a vector at a time.
// CPU: func.func @delta_bf16
// CPU: llvm.load {{.*}} -> vector<16xi16>
// CPU: vector.fma {{.*}} : vector<16xf32>

// Four lanes read neighbouring chunks of one row, and then add their shares.
// GPU:         gpu.func @delta_bf16
// GPU:         arith.divui %{{.*}}, %c4_i64
// GPU:         %[[LANE:.*]] = arith.subi
// GPU:         llvm.load {{.*}}alignment = 16{{.*}} -> vector<8xi16>
// GPU-COUNT-2: gpu.shuffle xor
// A row that is not whole chunks is read by elements.
// GPU:         scf.for %{{.*}} = %[[LANE]] to %{{.*}} step %c4_i64
// GPU-COUNT-2: gpu.shuffle xor
// GPU:         arith.cmpi eq, %[[LANE]]
// GPU:         llvm.store

!t = tensor<1x8x2x64xbf16>
!row = tensor<1x2x8xf32>
kernel.delta @delta {type = bf16}

func.func @main(%out: !t, %dout: !t) -> !row attributes {spmd.per_device} {
  %empty = tensor.empty() : !row
  %delta = exec.launch "delta" @delta ins(out = %out : !t, dout = %dout : !t) outs(delta = %empty : !row)
      scalars() constants {batch = 1, queries = 8, heads = 2, value_size = 64} -> !row
  return %delta : !row
}
