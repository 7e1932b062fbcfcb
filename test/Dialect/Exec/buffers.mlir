// RUN: meshattn-opt %s --meshattn-lower | meshattn-opt | FileCheck %s

spmd.mesh @mesh = <["x"=2]>
!t = tensor<100xf32>

// A buffer is reused once it is dead, and the last is the caller's.
// CHECK-LABEL: @chain
// CHECK-DAG: %[[OUT:.*]] = exec.result 0
// CHECK:     %[[A:.*]] = exec.workspace at 0
// CHECK:     %[[B:.*]] = exec.workspace at 512
// CHECK:     %[[C:.*]] = exec.workspace at 0
// CHECK:     exec.collective permute %[[B]] into %[[C]]
// CHECK:     exec.collective permute %[[C]] into %[[OUT]]
// CHECK-NEXT: return %[[OUT]]
func.func @chain(%x: !t) -> !t {
  %a = spmd.permute %x over <@mesh, ["x"]> shift 1 : !t
  %b = spmd.permute %a over <@mesh, ["x"]> shift 1 : !t
  %c = spmd.permute %b over <@mesh, ["x"]> shift 1 : !t
  %d = spmd.permute %c over <@mesh, ["x"]> shift 1 : !t
  return %d : !t
}

// CHECK-LABEL: @alias_without_a_copy
// CHECK-SAME: (%[[X:[^:]*]]:
// CHECK:      exec.collective permute %{{.*}} into %[[X]]
// CHECK-NEXT: return %[[X]]
func.func @alias_without_a_copy(%x: !t) -> (!t {spmd.alias = 0}) {
  %a = spmd.permute %x over <@mesh, ["x"]> shift 1 : !t
  %b = spmd.permute %a over <@mesh, ["x"]> shift 1 : !t
  return %b : !t
}

// CHECK-LABEL: @alias_still_being_read
// CHECK-SAME: (%[[X:[^:]*]]:
// CHECK:      exec.collective permute %[[X]] into %[[A:[^ ]*]]
// CHECK-NEXT: exec.copy %[[A]] into %[[X]]
func.func @alias_still_being_read(%x: !t) -> (!t {spmd.alias = 0}) {
  %a = spmd.permute %x over <@mesh, ["x"]> shift 1 : !t
  return %a : !t
}

// CHECK-LABEL: @swap
// CHECK-SAME: (%[[X:[^:]*]]: memref<100xf32>, %[[Y:[^:]*]]:
// CHECK: exec.copy %[[Y]] into %[[OLD_Y:[^ ]*]]
// CHECK: exec.copy %[[X]] into %[[OLD_X:[^ ]*]]
// CHECK: exec.copy %[[OLD_Y]] into %[[X]]
// CHECK: exec.copy %[[OLD_X]] into %[[Y]]
func.func @swap(%x: !t, %y: !t) -> (!t {spmd.alias = 0}, !t {spmd.alias = 1}) {
  return %y, %x : !t, !t
}

// The first result must get the argument's old value.
// CHECK-LABEL: @returned_and_overwritten
// CHECK-SAME: (%[[X:[^:]*]]: memref<100xf32>, %[[Y:[^:]*]]:
// CHECK:      exec.collective permute %[[Y]] into %[[A:[^ ]*]]
// CHECK:      exec.copy %[[X]] into
// CHECK:      exec.copy %[[A]] into %[[X]]
func.func @returned_and_overwritten(%x: !t, %y: !t) -> (!t, !t {spmd.alias = 0}) {
  %a = spmd.permute %y over <@mesh, ["x"]> shift 1 : !t
  return %x, %a : !t, !t
}
