// RUN: meshattn-opt %s --canonicalize | FileCheck %s

!matrix = tensor<8x8xf32>
!each = tensor<8x1xf32>

// CHECK-LABEL: @fuses
// CHECK-SAME:    (%[[A:.+]]: tensor<8x8xf32>, %[[SHIFT:.+]]: tensor<8x1xf32>, %[[B:.+]]: tensor<8x8xf32>)
// CHECK-NEXT:    %[[ALL:.+]] = tile.map %[[B]], %[[A]], %[[SHIFT]] : {{.*}} (%[[Z:.+]]: f32, %[[X:.+]]: f32, %[[Y:.+]]: f32) {
// CHECK-NEXT:      %[[LESS:.+]] = arith.subf %[[X]], %[[Y]]
// CHECK-NEXT:      %[[RATIO:.+]] = arith.divf %[[LESS]], %[[Z]]
// CHECK-NEXT:      tile.yield %[[RATIO]]
// CHECK-NEXT:    }
// CHECK-NEXT:    return %[[ALL]]
func.func @fuses(%a: !matrix, %shift: !each, %b: !matrix) -> !matrix {
  %first:2 = tile.map %a, %shift : !matrix, !each (%x: f32, %y: f32) {
    %more = arith.addf %x, %y : f32
    %less = arith.subf %x, %y : f32
    tile.yield %more, %less : f32, f32
  } -> !matrix, !matrix
  %second = tile.map %first#1, %b : !matrix, !matrix (%x: f32, %z: f32) {
    %ratio = arith.divf %x, %z : f32
    tile.yield %ratio : f32
  } -> !matrix
  return %second : !matrix
}

// Fused, the logarithm would be taken for each element and not for each row.
// CHECK-LABEL:   @keeps_a_smaller_map
// CHECK-COUNT-2:   tile.map
func.func @keeps_a_smaller_map(%a: !matrix, %sums: !each) -> !matrix {
  %logs = tile.map %sums : !each (%sum: f32) {
    %log = tile.log %sum
    tile.yield %log : f32
  } -> !each
  %shifted = tile.map %a, %logs : !matrix, !each (%x: f32, %log: f32) {
    %less = arith.subf %x, %log : f32
    tile.yield %less : f32
  } -> !matrix
  return %shifted : !matrix
}

// CHECK-LABEL:   @keeps_a_map_with_two_uses
// CHECK-COUNT-2:   tile.map
func.func @keeps_a_map_with_two_uses(%a: !matrix) -> (!matrix, !matrix) {
  %first = tile.map %a : !matrix (%x: f32) {
    %log = tile.log %x
    tile.yield %log : f32
  } -> !matrix
  %second = tile.map %first : !matrix (%x: f32) {
    %log = tile.log %x
    tile.yield %log : f32
  } -> !matrix
  return %first, %second : !matrix, !matrix
}

// A map may read memory, so it does not move past another op.
// CHECK-LABEL: @keeps_maps_apart
// CHECK:         tile.read
// CHECK:         tile.write
// CHECK-NEXT:    tile.map
func.func @keeps_maps_apart(%data: !tile.ptr, %ids: tensor<8x1xi32>, %new: f32) -> !each {
  %first = tile.map %ids : tensor<8x1xi32> (%id: i32) {
    %old = tile.read %data[%id] : (!tile.ptr, i32) -> f32
    tile.yield %old : f32
  } -> !each
  tile.write %new, %data[] : (!tile.ptr, f32) -> ()
  %second = tile.map %first : !each (%x: f32) {
    %log = tile.log %x
    tile.yield %log : f32
  } -> !each
  return %second : !each
}

// The second map broadcasts one of its tiles, and so does more than pass them on.
// CHECK-LABEL: @passes_on
// CHECK-SAME:    (%[[A:.+]]: tensor<8x8xf32>, %{{.+}}: tensor<8x1xf32>)
// CHECK-NEXT:    %[[WIDE:.+]]:2 = tile.map
// CHECK:         return %[[A]], %[[WIDE]]#1
func.func @passes_on(%a: !matrix, %sums: !each) -> (!matrix, !matrix) {
  %same = tile.map %a : !matrix (%x: f32) { tile.yield %x : f32 } -> !matrix
  %wide:2 = tile.map %a, %sums : !matrix, !each (%x: f32, %y: f32) {
    tile.yield %x, %y : f32, f32
  } -> !matrix, !matrix
  return %same, %wide#1 : !matrix, !matrix
}

!lanes = tensor<8x8xf32, #tile.lanes<along = rows, count = 8>>
!rows = tensor<8x8xf32, #tile.scratch<form = rows, word = f32>>
!panels = tensor<8x8xf32, #tile.scratch<form = panels, word = f32>>

// CHECK-LABEL: @converts
// CHECK-SAME:    (%[[A:[a-z0-9]+]]:
// CHECK-NEXT:    %[[DIRECT:.+]] = tile.convert %[[A]] : {{.*}} to {{.*}}panels
// CHECK-NEXT:    return %[[A]], %[[A]], %[[DIRECT]]
func.func @converts(%a: !lanes) -> (!lanes, !lanes, !panels) {
  %same = tile.convert %a : !lanes to !lanes
  %there = tile.convert %a : !lanes to !rows
  %back = tile.convert %there : !rows to !lanes
  %further = tile.convert %there : !rows to !panels
  return %same, %back, %further : !lanes, !lanes, !panels
}

// CHECK-LABEL: @offsets
// CHECK-SAME:    (%[[DATA:.+]]: !tile.ptr)
// CHECK:         %[[NEXT:.+]] = tile.offset %[[DATA]] by %c1_i64
// CHECK-NEXT:    return %[[DATA]], %[[NEXT]]
func.func @offsets(%data: !tile.ptr) -> (!tile.ptr, !tile.ptr) {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %same = tile.offset %data by %zero : i64 x f32
  %next = tile.offset %data by %one : i64 x f32
  return %same, %next : !tile.ptr, !tile.ptr
}
