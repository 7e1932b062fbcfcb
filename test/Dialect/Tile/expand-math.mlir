// RUN: meshattn-opt %s --tile-expand-math --split-input-file --verify-diagnostics \
// RUN:   | FileCheck %s --implicit-check-not='{{tile.apply|math.tanh|math.exp}}'

// The program's own division is left as it is.
// CHECK-LABEL: tile.kernel @divides
// CHECK:         %[[IS_ZERO:.+]] = arith.cmpi eq, %b, %c0_i32
// CHECK:         %[[BY:.+]] = arith.select %[[IS_ZERO]], %c1_i32{{.*}}, %b
// CHECK:         %[[RAW:.+]] = arith.divui %a, %[[BY]]
// CHECK:         %[[TOTAL:.+]] = arith.select %[[IS_ZERO]], %c0_i32{{.*}}, %[[RAW]]
// CHECK-NEXT:    arith.divui %[[TOTAL]], %b
tile.kernel @divides work "any" (%a: i32, %b: i32) {
  %users = tile.apply %a, %b : i32, i32 to (%x: i32, %y: i32) {
    %z = arith.divui %x, %y : i32
    tile.yield %z : i32
  } -> i32
  %own = arith.divui %users, %b : i32
}

// CHECK-LABEL: tile.kernel @shifts
// CHECK:         %[[IS_SHORT:.+]] = arith.andi %{{.+}} : i1
// CHECK:         %[[BY:.+]] = arith.andi %b, %c31_i32
// CHECK:         %[[RAW:.+]] = arith.shli %a, %[[BY]]
// CHECK:         arith.select %[[IS_SHORT]], %[[RAW]], %c0_i32
tile.kernel @shifts work "any" (%a: i32, %b: i32) {
  %users = tile.apply %a, %b : i32, i32 to (%x: i32, %y: i32) {
    %z = arith.shli %x, %y : i32
    tile.yield %z : i32
  } -> i32
}

// CHECK-LABEL: tile.kernel @saturates
// CHECK:         %[[BELOW:.+]] = arith.cmpf olt, %a,
// CHECK:         %[[CAPPED:.+]] = arith.select %[[BELOW]], %a,
// CHECK:         %[[INSIDE:.+]] = arith.select %{{.+}}, %[[CAPPED]],
// CHECK-NEXT:    arith.fptosi %[[INSIDE]]
tile.kernel @saturates work "any" (%a: f32) {
  %users = tile.apply %a : f32 to (%x: f32) {
    %z = arith.fptosi %x : f32 to i8
    tile.yield %z : i8
  } -> i8
}

// CHECK-LABEL: tile.kernel @rounds
// CHECK:         arith.extf %a : bf16 to f32
// CHECK:         %[[SQUARE:.+]] = arith.mulf {{.*}} : f32
// CHECK-NEXT:    arith.truncf %[[SQUARE]] : f32 to bf16
tile.kernel @rounds work "any" (%a: bf16) {
  %users = tile.apply %a : bf16 to (%x: bf16) {
    %z = arith.mulf %x, %x : bf16
    tile.yield %z : bf16
  } -> bf16
}

// Elementary functions are written out wherever they stand. A target has its own way to the rest.
// CHECK-LABEL: tile.kernel @elementary
// CHECK:         tile.map %a
// CHECK:           math.fma
// CHECK:           tile.yield
// CHECK:         %[[SIZE:.+]] = math.absf %b
// CHECK-NEXT:    tile.log %[[SIZE]]
tile.kernel @elementary work "any" (%a: tensor<8x8xf32>, %b: f32) {
  %bent = tile.map %a : tensor<8x8xf32> (%x: f32) {
    %y = math.tanh %x : f32
    %z = math.exp %y : f32
    tile.yield %z : f32
  } -> tensor<8x8xf32>
  %size = math.absf %b : f32
  %log = tile.log %size
}

// -----

tile.kernel @unknown work "any" (%a: f32) {
  // expected-error @+1 {{a kernel cannot use 'math.acosh'}}
  %b = math.acosh %a : f32
}

// -----

tile.kernel @double work "any" (%a: f64) {
  %users = tile.apply %a : f64 to (%x: f64) {
    // expected-error @+1 {{a kernel can narrow f64 only to f32}}
    %z = arith.truncf %x : f64 to f16
    tile.yield %z : f16
  } -> f16
}
