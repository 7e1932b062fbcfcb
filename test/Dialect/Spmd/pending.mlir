// RUN: meshattn-opt %s --meshattn-partition --verify-diagnostics | meshattn-opt | FileCheck %s --implicit-check-not=spmd.all_ --implicit-check-not=spmd.reduce_scatter

spmd.mesh @mesh = <["tp"=4]>
#rows = #spmd.sharding<@mesh, [{"tp"}, {}]>
#zigzag = #spmd.sharding<@mesh, [{"tp" zigzag}, {}]>
#columns = #spmd.sharding<@mesh, [{}, {"tp"}]>
#whole = #spmd.sharding<@mesh, [{}, {}]>
!t = tensor<8x8xf32>
!row = tensor<8xf32>

// Two products add before one all-reduce, and the initial value comes after it, once.
// CHECK-LABEL: @parallel_sums
// CHECK: %[[A:.*]] = linalg.generic {{.*}} ins(%arg1, %arg2
// CHECK: %[[B:.*]] = linalg.generic {{.*}} ins(%arg1, %arg3
// CHECK: %[[PARTS:.*]] = linalg.generic {{.*}} ins(%[[A]], %[[B]] :
// CHECK: %[[SUM:.*]] = spmd.all_reduce <sum> %[[PARTS]]
// CHECK: %[[REST:.*]] = linalg.generic {{.*}} ins(%arg0 :
// CHECK: arith.addf %[[REST]], %[[SUM]]
func.func @parallel_sums(%x: !t {spmd.sharding = #whole}, %h: !t {spmd.sharding = #columns}, %a: !t, %b: !t) -> !t {
  %first = linalg.matmul ins(%h, %a : !t, !t) outs(%x : !t) -> !t
  %second = linalg.matmul ins(%h, %b : !t, !t) outs(%first : !t) -> !t
  return %second : !t
}

// With a residual that is split, they share one reduce-scatter.
// CHECK-LABEL: @sequence_parallel
// CHECK: spmd.reduce_scatter <sum> {{.*}} dim 0
func.func @sequence_parallel(%x: !t {spmd.sharding = #rows}, %h: !t {spmd.sharding = #columns},
                             %a: !t {spmd.sharding = #rows}, %b: !t {spmd.sharding = #rows}) -> !t {
  %first = linalg.matmul ins(%h, %a : !t, !t) outs(%x : !t) -> !t
  %second = linalg.matmul ins(%h, %b : !t, !t) outs(%first : !t) -> !t
  return %second : !t
}

// Parts pass through a negation and a reshape, but not through a rounding.
// CHECK-LABEL: @linear_ops
// CHECK: arith.negf
// CHECK: spmd.all_reduce <sum> {{.*}} : tensor<2x4xf32>
// CHECK: arith.truncf
func.func @linear_ops(%x: !t {spmd.sharding = #rows}) -> tensor<2x4xbf16> {
  %zeros = arith.constant dense<0.0> : !row
  %sum = linalg.reduce { arith.addf } ins(%x : !t) outs(%zeros : !row) dimensions = [0]
  %negated = arith.negf %sum : !row
  %folded = tensor.expand_shape %negated [[0, 1]] output_shape [2, 4] : !row into tensor<2x4xf32>
  %y = arith.truncf %folded : tensor<2x4xf32> to tensor<2x4xbf16>
  return %y : tensor<2x4xbf16>
}

// A choice between two sums is no sum of its three operands.
// CHECK-LABEL: @choice
// CHECK-COUNT-2: spmd.all_reduce
// CHECK: arith.select %in, %in
func.func @choice(%first: tensor<8xi1>, %x: !t {spmd.sharding = #rows}, %y: !t {spmd.sharding = #rows}) -> !row {
  %zeros = arith.constant dense<0.0> : !row
  %a = linalg.reduce { arith.addf } ins(%x : !t) outs(%zeros : !row) dimensions = [0]
  %b = linalg.reduce { arith.addf } ins(%y : !t) outs(%zeros : !row) dimensions = [0]
  %z = arith.select %first, %a, %b : tensor<8xi1>, !row
  return %z : !row
}

// Padding is told by its global index, and counts as the identity.
// CHECK-LABEL: @padded_maximum
// CHECK-DAG: %[[SIZE:.*]] = arith.constant 7 : index
// CHECK:     %[[REAL:.*]] = arith.cmpi slt, {{.*}}, %[[SIZE]]
// CHECK:     %[[LOWEST:.*]] = arith.constant 0xFF800000
// CHECK:     arith.select %[[REAL]], %in, %[[LOWEST]]
// CHECK:     spmd.all_reduce <max>
// Any NaN comes by a sum.
// CHECK:     arith.cmpf uno
// CHECK:     spmd.all_reduce <sum>
func.func @padded_maximum(%x: tensor<7x8xf32> {spmd.sharding = #zigzag}) -> !row {
  %lowest = arith.constant dense<0xFF800000> : !row
  %y = linalg.reduce { arith.maximumf } ins(%x : tensor<7x8xf32>) outs(%lowest : !row) dimensions = [0]
  return %y : !row
}

// CHECK-LABEL: @split_vocabulary
// CHECK: %[[PART:.*]] = attn.embed %arg0, %arg1 first({{.*}}) {rows = 8
// CHECK: spmd.all_reduce <sum> %[[PART]]
func.func @split_vocabulary(%table: !t {spmd.sharding = #rows}, %ids: tensor<3xi32>) -> tensor<3x8xf32> {
  %y = attn.embed %table, %ids : !t, tensor<3xi32> -> tensor<3x8xf32>
  return %y : tensor<3x8xf32>
}

// A weight that is split over the batch's axis is gathered, as it is the smaller.
// CHECK-LABEL: @fully_sharded
// CHECK: spmd.all_gather %arg1
func.func @fully_sharded(%x: tensor<64x8xf32> {spmd.sharding = #rows}, %w: !t {spmd.sharding = #rows}) -> tensor<64x8xf32> {
  %zeros = arith.constant dense<0.0> : tensor<64x8xf32>
  %y = linalg.matmul ins(%x, %w : tensor<64x8xf32>, !t) outs(%zeros : tensor<64x8xf32>) -> tensor<64x8xf32>
  return %y : tensor<64x8xf32>
}

// CHECK-LABEL: @sliced
// CHECK: spmd.all_gather %arg0
func.func @sliced(%x: !t {spmd.sharding = #rows}) -> tensor<3x8xf32> {
  // expected-remark @below {{no sharding rule splits this op along dimension 0 of its 'tensor<8x8xf32>', so it is replicated there and each device gathers 192 bytes}}
  %y = tensor.extract_slice %x[2, 0] [3, 8] [1, 1] : !t to tensor<3x8xf32>
  return %y : tensor<3x8xf32>
}

// CHECK-LABEL: @no_rule
// CHECK: spmd.all_gather %arg0
func.func @no_rule(%x: !t {spmd.sharding = #rows}, %y: !row) -> !row {
  // expected-remark @below {{'linalg.reduce' has no sharding rule, so it is replicated and each device gathers 192 bytes}}
  %z = linalg.reduce { arith.divf } ins(%x : !t) outs(%y : !row) dimensions = [1]
  return %z : !row
}
