// RUN: meshattn-opt %s --meshattn-select-entry --meshattn-verify-compilable --split-input-file --verify-diagnostics | FileCheck %s

// CHECK: func.func private @layer
// CHECK: func.func @main
func.func @layer() { return }
func.func private @main() { return }

// -----

// expected-error @below {{the program defines no function @main}}
module {}

// -----

func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{'math.exp' op has no kernel}}
  %y = math.exp %x : tensor<4xf32>
  return %y : tensor<4xf32>
}
