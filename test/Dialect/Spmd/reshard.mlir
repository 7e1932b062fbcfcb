// RUN: meshattn-opt %s --meshattn-partition | FileCheck %s

spmd.mesh @mesh = <["a"=2, "b"=4]>
!t = tensor<16x16xf32>
!odd = tensor<9x16xf32>
#whole = #spmd.sharding<@mesh, [{}, {}]>
#a = #spmd.sharding<@mesh, [{"a"}, {}]>
#b = #spmd.sharding<@mesh, [{"b"}, {}]>
#ab = #spmd.sharding<@mesh, [{"a", "b"}, {}]>
#b_zigzag = #spmd.sharding<@mesh, [{"b" zigzag}, {}]>
#b_columns = #spmd.sharding<@mesh, [{}, {"b"}]>
#a_columns = #spmd.sharding<@mesh, [{}, {"a"}]>

// CHECK-LABEL: @split(%{{.*}}: tensor<16x16xf32>
// CHECK-NEXT: spmd.slice {{.*}} ["b"]> dim 0 zigzag : tensor<16x16xf32> -> tensor<4x16xf32>
// CHECK-NEXT: return
func.func @split(%x: !t {spmd.sharding = #whole}) -> (!t {spmd.sharding = #b_zigzag}) {
  return %x : !t
}

// CHECK-LABEL: @transpose_the_split
// CHECK-NEXT: spmd.all_to_all {{.*}} ["b"]> split 1 join 0 zigzag : tensor<4x16xf32> -> tensor<16x4xf32>
// CHECK-NEXT: return
func.func @transpose_the_split(%x: !t {spmd.sharding = #b_zigzag}) -> (!t {spmd.sharding = #b_columns}) {
  return %x : !t
}

// CHECK-LABEL: @gather_the_minor_axis
// CHECK-NEXT: spmd.all_gather {{.*}} ["b"]> dim 0 : tensor<2x16xf32> -> tensor<8x16xf32>
// CHECK-NEXT: return
func.func @gather_the_minor_axis(%x: !t {spmd.sharding = #ab}) -> (!t {spmd.sharding = #a}) {
  return %x : !t
}

// Four shards of 2 rows are not one shard of 5, so the split goes by way of the columns.
// CHECK-LABEL: @shards_do_not_nest
// CHECK-NEXT: spmd.all_to_all {{.*}} ["a", "b"]> split 1 join 0 : tensor<2x16xf32> -> tensor<9x2xf32>
// CHECK-NEXT: spmd.all_to_all {{.*}} split 0 join 1 : tensor<9x2xf32> -> tensor<5x4xf32>
// CHECK-NEXT: spmd.permute
// CHECK-NEXT: spmd.all_gather {{.*}} ["b"]> dim 1 : tensor<5x4xf32> -> tensor<5x16xf32>
func.func @shards_do_not_nest(%x: !odd {spmd.sharding = #ab}) -> (!odd {spmd.sharding = #a}) {
  return %x : !odd
}

// CHECK-LABEL: @slice_before_gathering
// CHECK-NEXT: spmd.slice {{.*}} ["a"]> dim 1
// CHECK-NEXT: spmd.all_gather {{.*}} ["b"]> dim 0 : tensor<4x8xf32> -> tensor<16x8xf32>
func.func @slice_before_gathering(%x: !t {spmd.sharding = #b}) -> (!t {spmd.sharding = #a_columns}) {
  return %x : !t
}

// CHECK-LABEL: @swap_the_axes
// CHECK-NEXT: spmd.permute {{.*}} ["a", "b"]> to <@mesh, ["b", "a"]> shift 0
// CHECK-NEXT: return
func.func @swap_the_axes(%x: !t {spmd.sharding = #ab}) -> (!t {spmd.sharding = #spmd.sharding<@mesh, [{"b", "a"}, {}]>}) {
  return %x : !t
}

// Only the new shard travels.
// CHECK-LABEL: @to_a_longer_axis
// CHECK-NEXT: spmd.slice {{.*}} : tensor<8x16xf32> -> tensor<4x16xf32>
// CHECK-NEXT: spmd.permute {{.*}} to <@mesh, ["b", "a"]> shift 0
// CHECK-NEXT: return
func.func @to_a_longer_axis(%x: !t {spmd.sharding = #a}) -> (!t {spmd.sharding = #b}) {
  return %x : !t
}

// CHECK-LABEL: @to_a_shorter_axis
// CHECK-NEXT: spmd.permute {{.*}} : tensor<4x16xf32>
// CHECK-NEXT: spmd.all_gather {{.*}} : tensor<4x16xf32> -> tensor<8x16xf32>
// CHECK-NEXT: return
func.func @to_a_shorter_axis(%x: !t {spmd.sharding = #b}) -> (!t {spmd.sharding = #a}) {
  return %x : !t
}

// CHECK-LABEL: @deal_in_stripes
// CHECK-NEXT: spmd.all_to_all {{.*}} ["b"]> split 0 striped join 0 :
// CHECK-NEXT: return
func.func @deal_in_stripes(%x: !t {spmd.sharding = #b}) -> (!t {spmd.sharding = #spmd.sharding<@mesh, [{"b" striped}, {}]>}) {
  return %x : !t
}

// Both uses share one gather.
// CHECK-LABEL: @gathered_once
// CHECK-NEXT: %[[X:.*]] = spmd.all_gather
// CHECK-NEXT: return %[[X]], %[[X]]
func.func @gathered_once(%x: !t {spmd.sharding = #b}) -> (!t {spmd.sharding = #whole}, !t {spmd.sharding = #whole}) {
  return %x, %x : !t, !t
}
