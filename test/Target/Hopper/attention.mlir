// RUN: meshattn-opt %s --exec-generate-tiles --tile-schedule='target=sm_90' -o %t
// RUN: FileCheck %s --input-file=%t --implicit-check-not='{{\?|tile.convert}}' -DPANELS='#tile.shared<form = panels'
// RUN: meshattn-opt %t --tile-lower='target=sm_90' | FileCheck %s --check-prefix=LOWERED --implicit-check-not=' tile.'

// The tuning gives the sides and the stages. Each 64 queries have four warps.
// CHECK-LABEL: tile.kernel @forward_bf16_d64_v64_causal work
// CHECK:       tile.load %q{{.*}} -> tensor<128x64xbf16, [[PANELS]], stages = 2>>
// CHECK:       tile.load %k{{.*}} -> tensor<96x64xbf16, [[PANELS]], stages = 3>>
// CHECK-NEXT:  tile.dot {{.*}} -> tensor<128x96xf32, #tile.mma<row_warps = 8, column_warps = 1>>
// CHECK:       tile.load %v{{.*}} -> tensor<96x64xbf16, [[PANELS]], stages = 3>>
// LOWERED-LABEL: gpu.func @forward_bf16_d64_v64_causal_sm90_{{.*}}_keys96_{{.*}}_queries128_{{.*}}_stages3_{{.*}}(
// LOWERED:       nvvm.setmaxregister decrease
// LOWERED:       nvvm.cp.async.bulk.tensor.shared.cluster.global
// LOWERED:       nvvm.setmaxregister increase
// In the loop, the softmax runs under the last tile's product with V.
// LOWERED:       wgmma.mma_async.sync.aligned.m64n96k16.f32.bf16.bf16
// LOWERED:       wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16
// LOWERED:       wgmma.wait_group.sync.aligned 1
// LOWERED:       math.exp2
// LOWERED:       wgmma.wait_group.sync.aligned 0
kernel.forward @forward {type = bf16, head_size = 64, value_size = 64, causal, finalizes,
                         target = "sm_90", tuning = {queries = 128, keys = 96, stages = 3}}

// The warpgroups share the scores' gradients for dQ alone.
// CHECK-LABEL: tile.kernel @backward_f16_d64_v64 work
// CHECK:       tile.load %k{{.*}} -> tensor<128x64xf16, [[PANELS]]>>
// CHECK:       tile.load %q{{.*}} -> tensor<128x64xf16, [[PANELS]], stages = 2>>
// CHECK:       tile.dot {{.*}} -> tensor<128x128xf32, #tile.mma<row_warps = 8, column_warps = 1, transposed = true>>
// CHECK:       %[[STAGED:.+]] = tile.convert {{.*}} to tensor<128x128xf32, [[PANELS]], stages = 2>>
// CHECK-NEXT:  tile.dot %[[STAGED]], {{.*}} -> tensor<128x64xf32, #tile.mma<row_warps = 4, column_warps = 2, transposed = true>>
// LOWERED-LABEL: gpu.func @backward_f16_d64_v64_sm90_
// LOWERED-DAG:   wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16
// LOWERED-DAG:   nvvm.stmatrix
// LOWERED-DAG:   nvvm.cp.async.bulk.tensor.reduce {{.*}}<add>
kernel.backward @backward {type = f16, head_size = 64, value_size = 64, target = "sm_90", tuning = {}}

// Decoding runs as on Ampere.
// CHECK-LABEL: tile.kernel @decode_f16_d16_v16_partial work
// CHECK:       tile.load %k{{.*}} -> tensor<64x16xf16, #tile.shared<form = rows, stages = 4>>
// LOWERED-LABEL: gpu.func @decode_f16_d16_v16_partial(
// LOWERED:       nvgpu.mma.sync
kernel.decode @decode {type = f16, head_size = 16, value_size = 16}
