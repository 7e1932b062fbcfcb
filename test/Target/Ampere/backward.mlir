// RUN: meshattn-compile %s --grad --target=sm_80 --emit=kernels | FileCheck %s
// RUN: meshattn-compile %s --grad --target=sm_80 --emit=ptx \
// RUN:   | FileCheck %s --check-prefix=PTX --implicit-check-not="{{\.extern \.func|\.local|atom\.}}"

// The next Q fills under all five products, and the next dO under the last two.
// CHECK-LABEL: gpu.func @backward_bf16_d64_v64_causal
// CHECK:       nvvm.cp.async.wait.group
// CHECK-NEXT:  gpu.barrier
// CHECK:       nvvm.cp.async.shared.global
// CHECK:       nvgpu.mma.sync
// CHECK-NOT:   gpu.barrier
// CHECK:       math.exp2
// CHECK-NOT:   gpu.barrier
// CHECK:       nvvm.ldmatrix {{.*}}mma_layout<col>
// CHECK:       gpu.barrier
// CHECK:       nvvm.cp.async.shared.global
// CHECK-NOT:   {{gpu.barrier|cp.async.wait}}
// CHECK:       red.global.add.f32
// CHECK-NOT:   {{gpu.barrier|cp.async.wait}}
// CHECK:       nvgpu.mma.sync

// There is no call into libdevice, no local memory, and no wait for an old dQ.
// PTX-LABEL: .entry backward_bf16_d64_v64_causal
// PTX:       .minnctapersm 1
// PTX-DAG:   cp.async.cg.shared.global
// PTX-DAG:   mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
// PTX-DAG:   red.global.add.f32
!q = tensor<1x512x4x64xbf16>
!kv = tensor<1x512x2x64xbf16>
func.func @main(%q: !q, %k: !kv, %v: !kv) -> !q {
  %out, %lse = attn.attention %q, %k, %v {causal} : !q, !kv, !kv -> !q, tensor<1x4x512xf32>
  return %out : !q
}
