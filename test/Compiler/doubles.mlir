// RUN: not meshattn-compile %s --target cpu -o %t 2>&1 | FileCheck %s

// CHECK: error: {{.*}} reduces in f64, which has no kernel; convert to f32 first
func.func @main(%x: tensor<8xf64>) -> tensor<f64> {
  %zero = arith.constant dense<0.0> : tensor<f64>
  %sum = linalg.reduce { arith.addf } ins(%x : tensor<8xf64>) outs(%zero : tensor<f64>) dimensions = [0]
  return %sum : tensor<f64>
}
