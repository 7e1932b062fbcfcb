// RUN: meshattn-opt %s --spmd-propagate | FileCheck %s

spmd.mesh @mesh = <["dp"=2, "cp"=2, "tp"=4]>
!q = tensor<2x64x8x16xf32>
!kv = tensor<2x64x2x16xf32>
!lse = tensor<2x8x64xf32>
#all = #spmd.sharding<@mesh, [{"dp"}, {"cp" zigzag}, {"tp"}, {}]>

// Two KV heads follow eight query heads only as far as two devices.
// CHECK-LABEL: @forwards
// CHECK-SAME: tensor<2x64x2x16xf32> {spmd.sharding = #spmd.sharding<@mesh, [{"dp"}, {}, {"tp":(1)2}, {}]>}
// CHECK-SAME: -> (tensor<2x8x64xf32> {spmd.sharding = #spmd.sharding<@mesh, [{"dp"}, {"tp"}, {"cp" zigzag}]>})
func.func @forwards(%q: !q {spmd.sharding = #all}, %k: !kv) -> !lse {
  %out, %lse = attn.attention %q, %k, %k : !q, !kv, !kv -> !q, !lse
  return %lse : !lse
}

// CHECK-LABEL: @backwards
// CHECK-SAME: (%{{[^:]*}}: tensor<2x64x8x16xf32> {spmd.sharding = #spmd.sharding<@mesh, [{"dp"}, {"cp" zigzag}, {"tp"}, {}]>}
func.func @backwards(%q: !q, %k: !kv) -> (!q {spmd.sharding = #all}) {
  %first, %lse = attn.attention %q, %k, %k : !q, !kv, !kv -> !q, !lse
  %second, %lse2 = attn.attention %first, %k, %k : !q, !kv, !kv -> !q, !lse
  return %second : !q
}

// CHECK-LABEL: @through_an_alias
// CHECK-SAME: (%{{[^:]*}}: tensor<2x64x8x16xf32> {spmd.sharding = #spmd.sharding<@mesh, [{"dp"}, {"cp" zigzag}, {"tp"}, {}]>}
func.func @through_an_alias(%state: !q, %x: !q {spmd.sharding = #all}) -> (!q {spmd.alias = 0}) {
  return %x : !q
}
