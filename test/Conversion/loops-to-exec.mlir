// RUN: meshattn-opt %s --split-input-file --verify-diagnostics --loops-normalize --loops-fuse \
// RUN:   --convert-loops-to-exec | meshattn-opt --split-input-file | FileCheck %s

// Loops are joined, and other sizes share the kernel.
// CHECK: kernel.map @[[MAP:map_[0-9a-f]+]] {access = "cc", kept = 1 : i64, type = f32, wide}
// CHECK: exec.launch "linalg.generic" @[[MAP]] {{.*}} size0 = 96 : i64
// CHECK: exec.launch "linalg.generic" @[[MAP]] {{.*}} size0 = 8 : i64
// CHECK-NOT: = linalg.
func.func @shared(%x: tensor<2x8x6xf32>, %y: tensor<2x8x6xf32>, %a: tensor<8xf32>, %b: tensor<8xf32>)
    -> (tensor<2x8x6xf32>, tensor<8xf32>) {
  %sum = arith.addf %x, %y : tensor<2x8x6xf32>
  %other = arith.addf %a, %b : tensor<8xf32>
  return %sum, %other : tensor<2x8x6xf32>, tensor<8xf32>
}

// -----

// A sum of long columns is taken in parts, whose totals stay in f32.
// CHECK: kernel.column_reduce @[[PARTS:column_reduce_[0-9a-f]+]] {{.*}} reduction = #kernel.reduction<sum>, split, type = f32
// CHECK: kernel.column_reduce @[[WHOLE:column_reduce_[0-9a-f]+]] {{.*}} type = bf16
// CHECK: %[[TOTALS:.*]] = exec.launch "linalg.generic" @[[PARTS]] {{.*}} shortfall = 23 : i64{{.*}} -> tensor<31x64xf32>
// CHECK: exec.launch "linalg.generic" @[[WHOLE]] ins(in0 = %[[TOTALS]]
// CHECK-NEXT: return
func.func @columns(%x: tensor<1000x64xbf16>) -> tensor<64xbf16> {
  %zeros = arith.constant dense<0.0> : tensor<64xbf16>
  %sums = linalg.reduce { arith.addf } ins(%x : tensor<1000x64xbf16>) outs(%zeros : tensor<64xbf16>) dimensions = [0]
  return %sums : tensor<64xbf16>
}

// -----

// A transpose goes by strips.
// CHECK: exec.launch {{.*}} size0 = 2 : i64, size1 = 4 : i64, size2 = 256 : i64, size3 = 16 : i64
func.func @transpose(%x: tensor<64x512xf32>) -> tensor<512x64xf32> {
  %empty = tensor.empty() : tensor<512x64xf32>
  %y = linalg.transpose ins(%x : tensor<64x512xf32>) outs(%empty : tensor<512x64xf32>) permutation = [1, 0]
  return %y : tensor<512x64xf32>
}

// -----

// What is inserted is computed in its place.
// CHECK-LABEL: @insertion
// CHECK-NEXT: exec.launch {{.*}} ins(in0 = %arg0 {{.*}} outs(target = %arg1 {{.*}} target_offset = 32 : i64
// CHECK-NEXT: return
func.func @insertion(%x: tensor<4x32xf32>, %whole: tensor<4x64xf32>) -> tensor<4x64xf32> {
  %y = math.exp %x : tensor<4x32xf32>
  %r = tensor.insert_slice %y into %whole[0, 32] [4, 32] [1, 1] : tensor<4x32xf32> into tensor<4x64xf32>
  return %r : tensor<4x64xf32>
}

// -----

// An aliased argument is updated in place, unless it is still to be read.
// CHECK: kernel.map {{.*}} {access = "tc"
// CHECK-LABEL: @update
// CHECK: exec.launch {{.*}} ins(in0 = %arg0 {{.*}} outs(target = %{{[0-9]+}}
// CHECK: exec.launch {{.*}} ins(in1 = %arg0 {{.*}} outs(target = %arg1
func.func @update(%a: tensor<8xf32>, %b: tensor<8xf32>)
    -> (tensor<8xf32> {spmd.alias = 0}, tensor<8xf32> {spmd.alias = 1}) {
  %x = math.exp %a : tensor<8xf32>
  %y = arith.subf %b, %a : tensor<8xf32>
  return %x, %y : tensor<8xf32>, tensor<8xf32>
}

// -----

func.func @dynamic(%x: tensor<?xf32>) -> tensor<?xf32> {
  // expected-error @+1 {{'math.exp' op has no kernel}}
  %y = math.exp %x : tensor<?xf32>
  return %y : tensor<?xf32>
}

// -----

// A map that reads the totals of its rows joins their reduction, and only what
// others read is stored.
// CHECK: kernel.rows @[[ROWS:rows_[0-9a-f]+]] {access = "c", kept = 1 : i64, stages = "sE", wide}
// CHECK-LABEL: func.func @rows
// CHECK: %[[SHARES:.*]] = exec.launch "linalg.generic" @[[ROWS]] {{.*}} size0 = 6 : i64, size1 = 64 : i64
// CHECK-NEXT: return %[[SHARES]]
func.func @rows(%x: tensor<2x3x64xf32>) -> tensor<2x3x64xf32> {
  %zeros = arith.constant dense<0.0> : tensor<2x3xf32>
  %sums = linalg.reduce { arith.addf } ins(%x : tensor<2x3x64xf32>) outs(%zeros : tensor<2x3xf32>) dimensions = [2]
  %empty = tensor.empty() : tensor<2x3x64xf32>
  %spread = linalg.broadcast ins(%sums : tensor<2x3xf32>) outs(%empty : tensor<2x3x64xf32>) dimensions = [2]
  %shares = arith.divf %x, %spread : tensor<2x3x64xf32>
  return %shares : tensor<2x3x64xf32>
}
