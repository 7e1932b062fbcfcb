// RUN: meshattn-opt %s --cpu-convert-to-llvm --split-input-file --verify-diagnostics \
// RUN:   | FileCheck %s --implicit-check-not=unrealized_conversion_cast

// CHECK-LABEL: llvm.func @accumulate
// CHECK:       llvm.cond_br
// CHECK:       %[[Y:.+]] = llvm.intr.fmuladd
// CHECK-NEXT:  llvm.return %[[Y]]
func.func @accumulate(%a: vector<8xf32>, %c: vector<8xf32>, %count: index) -> vector<8xf32> {
  %zero = arith.constant 0 : index
  %any = arith.cmpi sgt, %count, %zero : index
  cf.cond_br %any, ^some, ^none
^some:
  %y = vector.fma %a, %a, %c : vector<8xf32>
  return %y : vector<8xf32>
^none:
  return %c : vector<8xf32>
}

// -----

// CHECK-LABEL: llvm.func @pairs
// CHECK:       llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"
func.func @pairs(%a: vector<32xbf16>, %c: vector<16xf32>) -> vector<16xf32> {
  %y = x86vector.avx512.dot %c, %a, %a : vector<32xbf16> -> vector<16xf32>
  return %y : vector<16xf32>
}

// -----

func.func @needs_a_library(%x: f32) -> f32 {
  // expected-error @below {{failed to legalize operation 'math.exp'}}
  %y = math.exp %x : f32
  return %y : f32
}
