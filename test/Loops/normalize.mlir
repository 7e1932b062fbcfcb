// RUN: meshattn-opt %s --loops-normalize --mlir-print-local-scope | meshattn-opt --loops-normalize --mlir-print-local-scope | FileCheck %s

!t = tensor<4x4xf32>

// An initial value is added apart from the sum, unless it is zero.
// CHECK-LABEL: @initial_value
// CHECK: %[[FIRST:.*]] = linalg.generic {{.*}} "reduction"]} ins(%arg0, %arg1
// CHECK: %[[SECOND:.*]] = linalg.generic {{.*}} "reduction"]} ins(%arg1, %arg0
// CHECK: %[[SUM:.*]] = linalg.generic {{.*}} ["parallel", "parallel"]} ins(%[[FIRST]], %[[SECOND]]
// CHECK: return %[[SUM]]
func.func @initial_value(%a: !t, %b: !t) -> !t {
  %zeros = arith.constant dense<0.0> : !t
  %ab = linalg.matmul ins(%a, %b : !t, !t) outs(%zeros : !t) -> !t
  %sum = linalg.matmul ins(%b, %a : !t, !t) outs(%ab : !t) -> !t
  return %sum : !t
}

// The result's loops come first, and a minimum is a maximum of the negated terms.
// CHECK-LABEL: @minimum
// CHECK:      linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d1, d0)>, affine_map<(d0, d1) -> (d0)>]
// CHECK:        arith.negf
// CHECK-NEXT:   arith.maxnumf
// CHECK:      linalg.generic
// CHECK:        arith.negf
// CHECK-NEXT:   arith.minimumf
func.func @minimum(%x: !t, %least: tensor<4xf32>) -> tensor<4xf32> {
  %y = linalg.reduce { arith.minimumf } ins(%x : !t) outs(%least : tensor<4xf32>) dimensions = [0]
  return %y : tensor<4xf32>
}

// CHECK-LABEL: @slices
// CHECK: affine_map<(d0) -> (3, d0 * 2 + 1)>
// CHECK: affine_map<(d0, d1) -> (d0 mod 4, d1)>
func.func @slices(%x: !t) -> (tensor<2xf32>, tensor<2x4xf32>) {
  %odd = tensor.extract_slice %x[3, 1] [1, 2] [1, 2] : !t to tensor<2xf32>
  %top = tensor.extract_slice %x[0, 0] [2, 4] [1, 1] : !t to tensor<2x4xf32>
  return %odd, %top : tensor<2xf32>, tensor<2x4xf32>
}

// CHECK-LABEL: @concatenation
// CHECK-NEXT: tensor.empty
// CHECK-NEXT: tensor.insert_slice %arg0 {{.*}}[0, 0] [4, 4]
// CHECK-NEXT: tensor.insert_slice %arg1 {{.*}}[0, 4] [4, 4]
func.func @concatenation(%a: !t, %b: !t) -> tensor<4x8xf32> {
  %y = tensor.concat dim(1) %a, %b : (!t, !t) -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// Dimensions that a reshape leaves alone stay apart, and so can stay split.
// CHECK-LABEL: @reshape
// CHECK-NEXT: tensor.collapse_shape %arg0 {{\[}}[0], [1, 2]]
// CHECK-NEXT: tensor.expand_shape {{.*}} {{\[}}[0], [1, 2, 3]]
func.func @reshape(%x: tensor<5x2x6xf32>) -> tensor<5x3x4x1xf32> {
  %shape = arith.constant dense<[5, 3, 4, 1]> : tensor<4xi64>
  %y = tensor.reshape %x(%shape) : (tensor<5x2x6xf32>, tensor<4xi64>) -> tensor<5x3x4x1xf32>
  return %y : tensor<5x3x4x1xf32>
}

// A scalar that is read from a tensor becomes an input.
// CHECK-LABEL: @scalar
// CHECK-NOT: tensor.extract
// CHECK: linalg.generic {indexing_maps = [affine_map<(d0, d1) -> ()>
func.func @scalar(%rate: tensor<f32>) -> !t {
  %element = tensor.extract %rate[] : tensor<f32>
  %y = tensor.splat %element : !t
  return %y : !t
}

// CHECK-LABEL: @other_reduction
// CHECK-NEXT: linalg.reduce
func.func @other_reduction(%x: !t, %y: tensor<4xf32>) -> tensor<4xf32> {
  %z = linalg.reduce { arith.divf } ins(%x : !t) outs(%y : tensor<4xf32>) dimensions = [0]
  return %z : tensor<4xf32>
}
