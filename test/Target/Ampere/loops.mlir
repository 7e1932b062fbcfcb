// RUN: meshattn-compile %s --target=sm_80 --emit=ptx | FileCheck %s

// Aligned rows move four elements to a thread, and a warp adds up each row.
// CHECK-LABEL: .entry row_reduce_
// CHECK-DAG: ld.global.v4.b32
// CHECK-DAG: shfl.sync.bfly
// CHECK-LABEL: .entry map_
// CHECK: ld.global.v4.b32
// CHECK: st.global.v2.b32
func.func @main(%x: tensor<64x256xf32>) -> (tensor<64xf32>, tensor<64x256xbf16>) {
  %zeros = arith.constant dense<0.0> : tensor<64xf32>
  %sums = linalg.reduce { arith.addf } ins(%x : tensor<64x256xf32>) outs(%zeros : tensor<64xf32>) dimensions = [1]
  %rounded = arith.truncf %x : tensor<64x256xf32> to tensor<64x256xbf16>
  return %sums, %rounded : tensor<64xf32>, tensor<64x256xbf16>
}
