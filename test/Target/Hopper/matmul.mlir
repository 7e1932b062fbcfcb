// RUN: meshattn-opt %s --exec-generate-tiles -o %t.tiles
// RUN: meshattn-opt %t.tiles --tile-schedule='target=sm_90' -o %t.scheduled
// RUN: FileCheck %s --input-file=%t.scheduled
// RUN: meshattn-opt %t.scheduled --tile-lower='target=sm_90' | meshattn-opt | FileCheck %s --check-prefix=LOWERED --implicit-check-not=' tile.'

// The tuning gives the columns and the stages.
// CHECK-LABEL: tile.kernel @matmul_f16_f16t_f32 work
// CHECK:       tile.dot
// CHECK-SAME:    (tensor<128x64xf16, #tile.shared<form = panels, stages = 3>>, tensor<256x64xf16,
// CHECK-SAME:    -> tensor<128x256xf32, #tile.mma<row_warps = 8, column_warps = 1>>
// LOWERED-LABEL: gpu.func @matmul_f16_f16t_f32_sm90_columns256_stages3(
// LOWERED:       nvvm.cp.async.bulk.tensor.shared.cluster.global
// LOWERED:       wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16
// LOWERED:       nvvm.cp.async.bulk.tensor.global.shared.cta
kernel.matmul @tuned {a_type = f16, b_type = f16, type = f32, b_transposed,
                      target = "sm_90", tuning = {columns = 256, stages = 3}}

// Without one it runs as on Ampere.
// CHECK-LABEL: tile.kernel @matmul_f16_f16_f16 work
// CHECK:       #tile.shared<form = narrow, stages = 4>
// LOWERED-LABEL: gpu.func @matmul_f16_f16_f16(
// LOWERED:       nvgpu.mma.sync
kernel.matmul @plain {a_type = f16, b_type = f16, type = f16}
