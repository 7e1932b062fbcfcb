// RUN: meshattn-opt %s --convert-spmd-to-exec | meshattn-opt | FileCheck %s

spmd.mesh @mesh = <["cp"=4]>

// CHECK-LABEL: @pieces_already_in_place
// CHECK-NOT: exec.launch
// CHECK:     exec.collective all_gather {{.*}} -> tensor<1x32x6xf32>
// CHECK-NEXT: return
func.func @pieces_already_in_place(%x: tensor<1x8x6xf32>) -> tensor<1x32x6xf32> {
  %y = spmd.all_gather %x over <@mesh, ["cp"]> dim 1 : tensor<1x8x6xf32> -> tensor<1x32x6xf32>
  return %y : tensor<1x32x6xf32>
}

// CHECK: kernel.unpack @[[UNPACK:.*]] {unit = 8 : i64}
// CHECK: func.func @gather_zigzag
// CHECK: %[[PIECES:.*]] = exec.collective all_gather {{.*}} -> tensor<4x1x8x6xf32>
// CHECK: exec.launch "spmd.all_gather" @[[UNPACK]] ins(source = %[[PIECES]]
// CHECK-SAME: {chunk = 4 : i64, devices = 4 : i64, inner = 3 : i64, local = 8 : i64, mirrored = 1 : i64, outer = 1 : i64, size = 30 : i64}
func.func @gather_zigzag(%x: tensor<1x8x6xf32>) -> tensor<1x30x6xf32> {
  %y = spmd.all_gather %x over <@mesh, ["cp"]> dim 1 zigzag : tensor<1x8x6xf32> -> tensor<1x30x6xf32>
  return %y : tensor<1x30x6xf32>
}

// CHECK-LABEL: func.func @reduce_scatter
// CHECK: %[[PACKED:.*]] = exec.launch "spmd.reduce_scatter" @pack{{.*}} -> tensor<4x8x2xf32>
// CHECK: exec.collective reduce_scatter %[[PACKED]] {{.*}} {combine = @combine{{.*}}, reduction = #spmd.reduction<max>}
func.func @reduce_scatter(%x: tensor<8x6xf32>) -> tensor<8x2xf32> {
  %y = spmd.reduce_scatter <max> %x over <@mesh, ["cp"]> dim 1 : tensor<8x6xf32> -> tensor<8x2xf32>
  return %y : tensor<8x2xf32>
}

// CHECK-LABEL: func.func @slice
// CHECK: %[[PIECE:.*]] = spmd.index
// CHECK: exec.launch "spmd.slice" {{.*}} scalars(first_piece = %[[PIECE]] : index)
func.func @slice(%x: tensor<8x6xf32>) -> tensor<2x6xf32> {
  %y = spmd.slice %x over <@mesh, ["cp"]> dim 0 : tensor<8x6xf32> -> tensor<2x6xf32>
  return %y : tensor<2x6xf32>
}

// CHECK-LABEL: func.func @sum_of_booleans
// CHECK: exec.collective all_reduce {{.*}} reduction = #spmd.reduction<max>
func.func @sum_of_booleans(%x: tensor<8xi1>) -> tensor<8xi1> {
  %y = spmd.all_reduce <sum> %x over <@mesh, ["cp"]> : tensor<8xi1>
  return %y : tensor<8xi1>
}
