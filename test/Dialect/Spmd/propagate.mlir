// RUN: meshattn-opt %s --loops-normalize --spmd-propagate | FileCheck %s

spmd.mesh @mesh = <["a"=2]>
!t = tensor<8xf32>

// The sharding reaches %e only by turning back at every op.
// CHECK-LABEL: @back_and_forth
// CHECK-SAME: %arg4: tensor<8xf32> {spmd.sharding = #spmd.sharding<@mesh, [{"a"}]>}
func.func @back_and_forth(%a: !t {spmd.sharding = #spmd.sharding<@mesh, [{"a"}]>}, %b: !t, %c: !t, %d: !t, %e: !t) -> (!t, !t, !t, !t) {
  %de = arith.addf %d, %e : !t
  %bc = arith.addf %b, %c : !t
  %cd = arith.addf %c, %d : !t
  %ab = arith.addf %a, %b : !t
  return %ab, %bc, %cd, %de : !t, !t, !t, !t
}

// CHECK-LABEL: @through_refetches
// CHECK-SAME: %arg0: tensor<8xf32> {spmd.sharding = #spmd.sharding<@mesh, [{"a"}]>}
// CHECK-COUNT-3: spmd.refetch %arg0
func.func @through_refetches(%x: !t) -> (!t, !t, !t {spmd.sharding = #spmd.sharding<@mesh, [{"a"}]>}) {
  %0 = spmd.refetch %x : !t
  %1 = spmd.refetch %0 : !t
  %2 = spmd.refetch %1 : !t
  return %0, %1, %2 : !t, !t, !t
}
