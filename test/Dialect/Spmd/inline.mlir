// RUN: meshattn-opt %s --split-input-file --spmd-inline --verify-diagnostics | FileCheck %s

spmd.mesh @mesh = <["dp"=2]>
#rows = #spmd.sharding<@mesh, [{"dp"}]>

// CHECK-NOT: @inner
func.func private @inner(%x: tensor<8xf32> {spmd.sharding = #rows}) -> tensor<8xf32> {
  %y = arith.negf %x : tensor<8xf32>
  return %y : tensor<8xf32>
}

func.func private @outer(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = call @inner(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// CHECK:      func.func @main(%[[X:.*]]: tensor<8xf32>)
// CHECK-NEXT:   %[[ROWS:.*]] = spmd.constraint %[[X]] <@mesh, [{"dp"}]>
// CHECK-NEXT:   %[[Y:.*]] = arith.negf %[[ROWS]]
// CHECK-NEXT:   return %[[Y]]
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = call @outer(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// expected-error @+1 {{calls itself}}
func.func @main() {
  call @main() : () -> ()
  return
}

// -----

func.func private @elsewhere()
func.func @main() {
  // expected-error @+1 {{calls @elsewhere, which has no global body to inline}}
  call @elsewhere() : () -> ()
  return
}

// -----

// expected-error @+1 {{a global program has no branches}}
func.func @main() {
  cf.br ^next
^next:
  return
}
