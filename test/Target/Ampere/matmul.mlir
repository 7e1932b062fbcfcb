// RUN: meshattn-opt %s --exec-generate-tiles -o %t.tiles
// RUN: meshattn-opt %t.tiles --tile-schedule='target=sm_80' -o %t.scheduled
// RUN: FileCheck %s --input-file=%t.scheduled
// RUN: meshattn-opt %t.scheduled --tile-lower='target=sm_80' | meshattn-opt | FileCheck %s --check-prefix=LOWERED --implicit-check-not=' tile.'

// A program that another target has scheduled is scheduled afresh, and is not lowered as it is.
// RUN: meshattn-opt %t.tiles --tile-schedule='target=cpu' -o %t.cpu
// RUN: meshattn-opt %t.cpu --tile-schedule='target=sm_80' | diff - %t.scheduled
// RUN: not meshattn-opt %t.cpu --tile-lower='target=sm_80' 2>&1 | FileCheck %s --check-prefix=OTHER
// OTHER: does not have the layouts that sm_80 states

// CHECK-LABEL: tile.kernel @matmul_bf16t_bf16_bf16 work
// CHECK:       tile.dot
// CHECK-SAME:    (tensor<32x128xbf16, #tile.shared<form = narrow, stages = 4>>, tensor<32x128xbf16,
// CHECK-SAME:    -> tensor<128x128xf32, #tile.mma<row_warps = 2, column_warps = 2>>
// LOWERED-LABEL: gpu.func @matmul_bf16t_bf16_bf16(
// LOWERED:       nvvm.cp.async.wait.group 2
// LOWERED:       nvvm.ldmatrix
// LOWERED:       nvgpu.mma.sync
kernel.matmul @cores {a_type = bf16, b_type = bf16, type = bf16, a_transposed}

// A fourth stage of f32 would not fit.
// CHECK-LABEL: tile.kernel @matmul_f32_f32_f32 work
// CHECK:       tile.dot
// CHECK-SAME:    (tensor<128x32xf32, #tile.shared<form = narrow, stages = 3>>
// CHECK-SAME:    -> tensor<128x128xf32, #tile.mma<row_warps = 2, column_warps = 4>>
// LOWERED-LABEL: gpu.func @matmul_f32_f32_f32(
// LOWERED:       nvvm.cp.async.wait.group 1
// LOWERED-NOT:   nvgpu.mma.sync
// LOWERED:       math.fma
kernel.matmul @fmas {a_type = f32, b_type = f32, type = f32}
