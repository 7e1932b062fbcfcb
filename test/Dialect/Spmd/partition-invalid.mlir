// RUN: meshattn-opt %s --split-input-file --spmd-partition --verify-diagnostics

spmd.mesh @mesh = <["dp"=2]>
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @+1 {{belongs in a per-device function}}
  %y = spmd.all_reduce <sum> %x over <@mesh, ["dp"]> : tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

func.func private @f()
func.func @main() {
  // expected-error @+1 {{must be inlined before partitioning}}
  call @f() : () -> ()
  return
}
