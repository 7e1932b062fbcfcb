// RUN: meshattn-compile %examples/causal_gqa.mlir --target=sm_80 --emit=kernels | FileCheck %s
// RUN: meshattn-compile %examples/causal_gqa.mlir --target=sm_80 --emit=ptx \
// RUN:   | FileCheck %s --check-prefix=PTX --implicit-check-not="{{\.extern \.func|\.local|(ld|st)\.(v[24]\.)?[bf][0-9]}}"

// V fills under the first product, and the next K under the second.
// CHECK-LABEL: gpu.func @forward_bf16_d64_v64_causal(
// CHECK:       nvvm.cp.async.wait.group
// CHECK-NEXT:  gpu.barrier
// CHECK:       nvvm.cp.async.shared.global
// CHECK:       nvvm.ldmatrix {{.*}}mma_layout<row>
// CHECK:       nvgpu.mma.sync
// CHECK:       nvvm.cp.async.wait.group
// CHECK-NEXT:  gpu.barrier
// CHECK:       nvvm.cp.async.shared.global
// CHECK:       math.exp2
// CHECK:       nvvm.ldmatrix {{.*}}mma_layout<col>
// CHECK:       nvgpu.mma.sync

// There is no call into libdevice, no local memory and no generic address.
// PTX:       .version 7.0
// PTX-NEXT:  .target sm_80
// PTX-LABEL: .entry forward_bf16_d64_v64_causal(
// PTX-DAG:   cp.async.cg.shared.global
// PTX-DAG:   ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16
// PTX-DAG:   mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
// PTX-DAG:   ex2.approx.ftz.f32
// PTX-DAG:   cvt.rn.bf16x2.f32
// PTX-DAG:   st.global.v4.b32
