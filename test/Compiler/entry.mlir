// RUN: split-file %s %t
// RUN: not meshattn-compile %t/1.mlir --explain 2>&1 | FileCheck %t/1.mlir
// RUN: not meshattn-compile %t/2.mlir --explain 2>&1 | FileCheck %t/2.mlir
// RUN: not meshattn-compile %t/3.mlir --explain 2>&1 | FileCheck %t/3.mlir
// RUN: not meshattn-compile %t/4.mlir --explain 2>&1 | FileCheck %t/4.mlir
// RUN: not meshattn-compile %t/5.mlir --explain 2>&1 | FileCheck %t/5.mlir
// RUN: not meshattn-compile %t/6.mlir --explain 2>&1 | FileCheck %t/6.mlir
// RUN: not meshattn-compile %t/7.mlir --explain 2>&1 | FileCheck %t/7.mlir
// RUN: not meshattn-compile %t/8.mlir --explain 2>&1 | FileCheck %t/8.mlir

//--- 1.mlir
// CHECK: error: the program defines no function @main
func.func @other() { return }

//--- 2.mlir
// CHECK: error: 'tensor<*xf32>' is not a plain ranked tensor
func.func @main(%x: tensor<*xf32>) { return }

//--- 3.mlir
// CHECK: error: 'tensor<2xi16>' has an element type other than
func.func @main(%x: tensor<2xi16>) { return }

//--- 4.mlir
// CHECK: error: {{.*}} has more than 2^42 elements
func.func @main(%x: tensor<4294967296x4294967296xf32>) { return }

//--- 5.mlir
// CHECK: error: unknown attribute 'spdm.sharding'
spmd.mesh @mesh = <["x"=2]>
func.func private @callee(%x: tensor<2xf32> {spdm.sharding = #spmd.sharding<@mesh, [{"x"}]>}) { return }

//--- 6.mlir
// CHECK: error: 'tensor.bitcast' op has no kernel
func.func @main(%x: tensor<2xf32>) -> tensor<2xi32> {
  %y = tensor.bitcast %x : tensor<2xf32> to tensor<2xi32>
  return %y : tensor<2xi32>
}

//--- 7.mlir
// CHECK: error: {{.*}} has more than 8 dimensions
func.func @main(%x: tensor<1x1x1x1x1x1x1x1x1xf32>) { return }

//--- 8.mlir
// CHECK: error: 'scf.for' op needs a step that is a positive constant
func.func @main() attributes {spmd.per_device} {
  %c0 = arith.constant 0 : index
  scf.for %i = %c0 to %c0 step %c0 {}
  return
}
