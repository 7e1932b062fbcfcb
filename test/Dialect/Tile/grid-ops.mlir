// RUN: meshattn-opt %s | meshattn-opt | FileCheck %s
// RUN: meshattn-opt %s --tile-schedule=target=cpu --tile-lower=target=cpu | FileCheck %s --check-prefix=CPU
// RUN: meshattn-opt %s --tile-schedule=target=sm_80 --tile-lower=target=sm_80 | FileCheck %s --check-prefix=GPU
// RUN: meshattn-opt %s --tile-schedule=target=cpu | FileCheck %s --check-prefix=WIDE
// RUN: meshattn-opt %s --tile-schedule=target=sm_80 | FileCheck %s --check-prefix=NARROW

// CHECK-LABEL: tile.kernel @negate work #kernel.grid<bytes = 8, item = single>
// CHECK:       tile.along %{{.*}} attributes {width = 4 : i64} (%{{.*}}: tensor<1x?xi64>)
// WIDE:    tile.along {{.*}} tensor<1x16xi64, #tile.lanes<along = columns, count = 16>>
// NARROW:    tile.along {{.*}} tensor<1x4xi64, #tile.lanes<along = columns, count = 1>>

// Whole vectors, and then one that is masked.
// CPU-LABEL: func.func @negate
// CPU:       llvm.load {{.*}} -> vector<16xf32>
// CPU:       llvm.intr.masked.load
// CPU:       llvm.intr.masked.store

// GPU-LABEL:   gpu.func @negate
// GPU:         llvm.load {{.*}}alignment = 16{{.*}} -> vector<4xf32>
// GPU-COUNT-4: arith.negf %{{.*}} : f32
// GPU:         llvm.store {{.*}}alignment = 16{{.*}} : vector<4xf32>
tile.kernel @negate work #kernel.grid<bytes = 8, item = single> (%x: !tile.ptr, %fours: i64) {
  tile.grid [%fours] (%item: i64) {
    tile.along %item attributes {width = 4} (%items: tensor<1x?xi64>) {
      %row = tile.read %x[%items] : (!tile.ptr, tensor<1x?xi64>) -> tensor<1x?xf32>
      %negated = tile.map %row : tensor<1x?xf32> (%one: f32) {
        %result = arith.negf %one : f32
        tile.yield %result : f32
      } -> tensor<1x?xf32>
      tile.write %negated, %x[%items] : (!tile.ptr, tensor<1x?xi64>, tensor<1x?xf32>) -> ()
    }
  }
}

// CHECK-LABEL: tile.kernel @fill
// CHECK:       %[[TABLE:.*]] = tile.table "abcdefgh"
// CHECK:       tile.copy %[[TABLE]] to %target[%{{.*}} below %count x 8] present %present else %true

// CPU-LABEL: func.func @fill
// CPU:       llvm.mlir.addressof @table
// CPU:       llvm.intr.memcpy
// CPU:       llvm.intr.memset

// GPU-LABEL: gpu.func @fill
// GPU:       llvm.mlir.addressof @table : !llvm.ptr<1>
// GPU:       llvm.load {{.*}}alignment = 8{{.*}} -> vector<2xi32>
tile.kernel @fill work #kernel.grid<bytes = 8, item = single> (%target: !tile.ptr, %count: i64, %present: i64) {
  %true = arith.constant true
  tile.grid [%count] (%item: i64) {
    %table = tile.table "abcdefgh"
    tile.copy %table to %target[%item below %count x 8] present %present else %true
  }
}

// CHECK-LABEL: tile.kernel @compact
// CHECK:       tile.visit %{{.*}} to %count test (%{{.*}}: i64)
// CHECK:       } do (%{{.*}}: i64, %{{.*}}: i64)

// CPU-LABEL: func.func @compact
// CPU:       llvm.load {{.*}} -> i64
// CPU:       %[[PASSES:.*]] = arith.cmpi eq
// CPU:       scf.if %[[PASSES]]
// CPU:       arith.extui %[[PASSES]] : i1 to i64

// Each lane writes its own index, and one of them the count.
// GPU-LABEL: gpu.func @compact
// GPU:       nvvm.vote.sync ballot
// GPU:       scf.if
// GPU:       llvm.intr.ctpop
// GPU:       llvm.store
// GPU:       %[[LEADS:.*]] = arith.cmpi eq
// GPU:       scf.if %[[LEADS]]
// GPU:       llvm.store
tile.kernel @compact work #kernel.grid<bytes = 1024, item = long> (%ids: !tile.ptr, %lists: !tile.ptr, %counts: !tile.ptr, %count: i64, %kinds: i64) {
  %zero = arith.constant 0 : i64
  tile.grid [%kinds] (%item: i64) {
    tile.along %item (%kind: i64) {
      %found = tile.visit %zero to %count test (%index: i64) {
        %id = tile.read %ids[%index] : (!tile.ptr, i64) -> i64
        %passes = arith.cmpi eq, %id, %kind : i64
        tile.yield %passes : i1
      } do (%index: i64, %rank: i64) {
        tile.write %index, %lists[%kind * %count, %rank] : (!tile.ptr, i64, i64, i64, i64) -> ()
      }
      tile.write %found, %counts[%kind] : (!tile.ptr, i64, i64) -> ()
    }
  }
}
