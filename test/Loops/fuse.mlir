// RUN: meshattn-opt %s --loops-normalize --loops-fuse | meshattn-opt | FileCheck %s --implicit-check-not=linalg.generic

!t = tensor<4x4xf32>
!half = tensor<4x4xbf16>
!row = tensor<4xf32>

// A value that one group reads twice is computed once, inside the reduction.
// CHECK-LABEL: @into_reduction
// CHECK:      linalg.generic {{.*}} ins(%arg0 :
// CHECK:        %[[E:.*]] = math.exp
// CHECK-NEXT:   %[[T:.*]] = math.tanh %[[E]]
// CHECK-NEXT:   arith.mulf %[[E]], %[[T]]
func.func @into_reduction(%x: !t) -> !row {
  %e = math.exp %x : !t
  %t = math.tanh %e : !t
  %p = arith.mulf %e, %t : !t
  %zeros = arith.constant dense<0.0> : !row
  %y = linalg.reduce { arith.addf } ins(%p : !t) outs(%zeros : !row) dimensions = [1]
  return %y : !row
}

// What would be computed for every column is stored; the broadcast is not.
// CHECK-LABEL: @no_repeats
// CHECK: %[[R:.*]] = linalg.generic {{.*}} ins(%arg1 :
// CHECK: linalg.generic {{.*}} ins(%arg0, %[[R]] :
func.func @no_repeats(%x: !t, %scale: !row) -> !t {
  %r = math.rsqrt %scale : !row
  %wide = linalg.broadcast ins(%r : !row) outs(%x : !t) dimensions = [1]
  %y = arith.mulf %x, %wide : !t
  return %y : !t
}

// A contraction takes in a transpose and a widening, but no arithmetic.
// CHECK-LABEL: @contraction
// CHECK: %[[E:.*]] = linalg.generic {{.*}} ins(%arg1 :
// CHECK: linalg.generic {{.*}} ins(%arg0, %[[E]] : tensor<4x4xbf16>, tensor<4x4xf32>)
func.func @contraction(%a: !half, %b: !t) -> !t {
  %wide = arith.extf %a : !half to !t
  %turned = linalg.transpose ins(%wide : !t) outs(%b : !t) permutation = [1, 0]
  %e = math.exp %b : !t
  %zeros = arith.constant dense<0.0> : !t
  %y = linalg.matmul ins(%turned, %e : !t, !t) outs(%zeros : !t) -> !t
  return %y : !t
}

// A residual and two contractions make one sum, which stays out of the tanh.
// CHECK-LABEL: @sum_of_parts
// CHECK: %[[A:.*]] = linalg.generic {{.*}} "reduction"]
// CHECK: %[[B:.*]] = linalg.generic {{.*}} "reduction"]
// CHECK: %[[SUM:.*]] = linalg.generic {{.*}} ins(%arg0, %[[A]], %[[B]] :
// CHECK: linalg.generic {{.*}} ins(%[[SUM]] :
func.func @sum_of_parts(%x: !t, %a: !t, %b: !t) -> !t {
  %first = linalg.matmul ins(%x, %a : !t, !t) outs(%x : !t) -> !t
  %second = linalg.matmul ins(%x, %b : !t, !t) outs(%first : !t) -> !t
  %y = math.tanh %second : !t
  return %y : !t
}
