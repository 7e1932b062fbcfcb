// RUN: meshattn-opt %s --convert-arith-to-exec | meshattn-opt | FileCheck %s

// A sum that two ops use is stored; the one that is only rounded is not.
// CHECK-LABEL: @fused
// CHECK: %[[SHARED:.*]] = exec.launch "arith.addf" {{.*}} ins(in0 = %arg0 {{.*}}, in1 = %arg0
// CHECK: exec.launch "arith.truncf" {{.*}} ins(in0 = %[[SHARED]] {{.*}}, in1 = %arg0 {{.*}} {count = 8 : i64}
// CHECK: exec.launch "arith.constant" {{.*}} ins() outs
// CHECK-NOT: = arith.
func.func @fused(%x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf16>, tensor<2xbf16>) {
  %shared = arith.addf %x, %x : tensor<8xf32>
  %sum = arith.addf %shared, %x : tensor<8xf32>
  %rounded = arith.truncf %sum : tensor<8xf32> to tensor<8xf16>
  %zeros = arith.constant dense<0.0> : tensor<2xbf16>
  return %shared, %rounded, %zeros : tensor<8xf32>, tensor<8xf16>, tensor<2xbf16>
}
