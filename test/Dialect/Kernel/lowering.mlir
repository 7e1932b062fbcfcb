// RUN: meshattn-opt %s --meshattn-lower | FileCheck %s

// A kernel's name holds a hash of its function, so no pass may tidy that.
// CHECK:      kernel.map @k
// CHECK:      arith.negf
// CHECK-NEXT: arith.constant 1.0
// CHECK-NEXT: arith.mulf
kernel.map @k {type = f32, kept = 1, access = "c"} function {
^bb0(%x: f32):
  %unused = arith.negf %x : f32
  %one = arith.constant 1.0 : f32
  %same = arith.mulf %x, %one : f32
  kernel.yield %same : f32
}

// Bufferization folds only a program that has a loop.
func.func @main(%first: index, %end: index, %step: index) attributes {spmd.per_device} {
  scf.for %turn = %first to %end step %step {
  }
  return
}
