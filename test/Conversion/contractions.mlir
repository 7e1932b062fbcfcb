// RUN: meshattn-opt %s --split-input-file --loops-normalize --loops-fuse --convert-loops-to-exec | FileCheck %s

// Batch and tokens join, and so do heads and their elements.

// CHECK:      kernel.matmul @[[KERNEL:.*]] {a_type = f32, b_transposed, b_type = f32, type = f32}
// CHECK:      func.func @projection(%[[X:.*]]: tensor<2x10x32xf32>, %[[W:.*]]: tensor<3x8x32xf32>)
// CHECK-NEXT:   tensor.empty
// CHECK-NEXT:   exec.launch "linalg.generic" @[[KERNEL]] ins(a = %[[X]] : {{.*}}, b = %[[W]] :
// CHECK-SAME:     a_k_stride = 1 : i64, a_m_stride = 32 : i64, a_offset = 0 : i64, b_k_stride = 1 : i64, b_n_stride = 32
// CHECK-SAME:     k = 32 : i64, m = 20 : i64, n = 24 : i64, out_m_stride = 24 : i64, out_n_stride = 1
// CHECK-NEXT:   return
func.func @projection(%x: tensor<2x10x32xf32>, %w: tensor<3x8x32xf32>) -> tensor<2x10x3x8xf32>
    attributes {spmd.per_device} {
  %zeros = arith.constant dense<0.0> : tensor<2x10x3x8xf32>
  %y = linalg.contract indexing_maps = [affine_map<(b, s, h, d, e) -> (b, s, e)>,
                                        affine_map<(b, s, h, d, e) -> (h, d, e)>,
                                        affine_map<(b, s, h, d, e) -> (b, s, h, d)>]
      ins(%x, %w : tensor<2x10x32xf32>, tensor<3x8x32xf32>)
      outs(%zeros : tensor<2x10x3x8xf32>) -> tensor<2x10x3x8xf32>
  return %y : tensor<2x10x3x8xf32>
}

// -----

// A weight is sliced and widened where it lies.

// CHECK:      kernel.matmul @[[KERNEL:.*]] {a_type = bf16, b_type = i8, few_rows, type = bf16}
// CHECK:      func.func @quantized(%[[X:.*]]: tensor<1x32xbf16>, %[[W:.*]]: tensor<32x96xi8>)
// CHECK-NEXT:   tensor.empty
// CHECK-NEXT:   exec.launch "linalg.generic" @[[KERNEL]] ins(a = %[[X]] : {{.*}}, b = %[[W]] :
// CHECK-SAME:     b_k_stride = 96 : i64, b_n_stride = 1 : i64, b_offset = 48
// CHECK-NEXT:   return
func.func @quantized(%x: tensor<1x32xbf16>, %w: tensor<32x96xi8>) -> tensor<1x48xbf16>
    attributes {spmd.per_device} {
  %half = tensor.extract_slice %w[0, 48] [32, 48] [1, 1] : tensor<32x96xi8> to tensor<32x48xi8>
  %wide = arith.sitofp %half : tensor<32x48xi8> to tensor<32x48xbf16>
  %zeros = arith.constant dense<0.0> : tensor<1x48xbf16>
  %y = linalg.matmul ins(%x, %wide : tensor<1x32xbf16>, tensor<32x48xbf16>)
      outs(%zeros : tensor<1x48xbf16>) -> tensor<1x48xbf16>
  return %y : tensor<1x48xbf16>
}

// -----

// No one stride runs through the weight's heads and their elements.

// CHECK:      func.func @rearranged(%[[X:.*]]: tensor<20x3x8xf32>, %[[W:.*]]: tensor<3x16x8xf32>)
// CHECK:        %[[COPY:.*]] = exec.launch "linalg.generic" @map{{.*}} %[[W]] {{.*}} -> tensor<16x3x8xf32>
// CHECK:        exec.launch "linalg.generic" @matmul_f32_f32t_f32 ins(a = %[[X]] : {{.*}}, b = %[[COPY]] :
// CHECK-SAME:     k = 24 : i64, m = 20 : i64, n = 16
func.func @rearranged(%x: tensor<20x3x8xf32>, %w: tensor<3x16x8xf32>) -> tensor<20x16xf32>
    attributes {spmd.per_device} {
  %zeros = arith.constant dense<0.0> : tensor<20x16xf32>
  %y = linalg.contract indexing_maps = [affine_map<(s, e, h, d) -> (s, h, d)>,
                                        affine_map<(s, e, h, d) -> (h, e, d)>,
                                        affine_map<(s, e, h, d) -> (s, e)>]
      ins(%x, %w : tensor<20x3x8xf32>, tensor<3x16x8xf32>)
      outs(%zeros : tensor<20x16xf32>) -> tensor<20x16xf32>
  return %y : tensor<20x16xf32>
}
