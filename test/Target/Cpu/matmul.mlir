// RUN: meshattn-opt %s --exec-generate-tiles -o %t.tiles
// RUN: meshattn-opt %t.tiles --tile-schedule='target=cpu cpu=znver5' -o %t.scheduled
// RUN: FileCheck %s --input-file=%t.scheduled
// RUN: meshattn-opt %t.scheduled --tile-lower='target=cpu cpu=znver5' | meshattn-opt | FileCheck %s --check-prefix=LOWERED --implicit-check-not=' tile.'

// Both factors are words, here pairs of bf16, which makes a slab twice as deep.
// CHECK-LABEL: tile.kernel @matmul_bf16_bf16_bf16 work
// CHECK:       tile.dot
// CHECK-SAME:    tensor<1056x512xbf16, #tile.scratch<form = rows, word = bf16>>
// CHECK-SAME:    tensor<512x2048xbf16, #tile.scratch<form = panels, word = bf16>>
// CHECK-SAME:    -> tensor<1056x2048xf32, #tile.lanes<along = columns, count = 16>>
// LOWERED-LABEL: func.func @matmul_bf16_bf16_bf16(
// LOWERED:       x86vector.avx512.dot
kernel.matmul @packed {a_type = bf16, b_type = bf16, type = bf16}

// With few rows, the right factor goes straight into registers.
// CHECK-LABEL: tile.kernel @matmul_f32_i8_f32_few work
// CHECK:       tile.dot
// CHECK-SAME:    tensor<8x1024xf32, #tile.scratch<form = rows, word = f32>>
// CHECK-SAME:    tensor<1024x2048xi8, #tile.lanes<along = columns, count = 16>>
// LOWERED-LABEL: func.func @matmul_f32_i8_f32_few(
// LOWERED:       arith.sitofp {{.*}} : vector<16xi8> to vector<16xf32>
// LOWERED:       vector.fma
kernel.matmul @few {a_type = f32, b_type = i8, type = f32, few_rows}
