// RUN: meshattn-opt %s --meshattn-partition | meshattn-opt | FileCheck %s

spmd.mesh @mesh = <["cp"=8]>
#flat = #spmd.sharding<@mesh, [{}, {"cp"}, {}, {}]>
#zigzag = #spmd.sharding<@mesh, [{}, {"cp" zigzag}, {}, {}]>
#whole = #spmd.sharding<@mesh, [{}, {}, {}, {}]>
!q = tensor<1x128x8x16xf32>
!kv = tensor<1x128x2x16xf32>
!lse = tensor<1x8x128xf32>

// Causal keys go only one way, and the first devices skip the later steps.
// CHECK-LABEL: @causal_ring
// CHECK:       spmd.permute {{.*}} shift 1 {open}
// CHECK:       attn.partial_attention
// CHECK:       scf.for
// CHECK:         scf.if
// CHECK-NOT:   shift -1
func.func @causal_ring(%q: !q {spmd.sharding = #flat}, %k: !kv {spmd.sharding = #flat}) -> !q {
  %out, %lse = attn.attention %q, %k, %k {causal, strategy = "ring"} : !q, !kv, !kv -> !q, !lse
  return %out : !q
}

// CHECK-LABEL:   @short_window
// CHECK-COUNT-1: spmd.permute
// CHECK-NOT:     spmd.permute
// CHECK:         attn.finalize
func.func @short_window(%q: !q {spmd.sharding = #flat}, %k: !kv {spmd.sharding = #flat}) -> !q {
  %out, %lse = attn.attention %q, %k, %k {causal, window = array<i64: 16, 0>, strategy = "ring"}
      : !q, !kv, !kv -> !q, !lse
  return %out : !q
}

// A zigzag device's two chunks have their neighbours on either side.
// CHECK-LABEL: @zigzag_window
// CHECK:       spmd.permute {{.*}} shift 1 {open}
// CHECK-NOT:   shift 1
// CHECK:       spmd.permute {{.*}} shift -1 {open}
// CHECK-NOT:   spmd.permute
// CHECK:       attn.finalize
func.func @zigzag_window(%q: !q {spmd.sharding = #zigzag}, %k: !kv {spmd.sharding = #zigzag}) -> !q {
  %out, %lse = attn.attention %q, %k, %k {causal, window = array<i64: 8, 0>, strategy = "ring"}
      : !q, !kv, !kv -> !q, !lse
  return %out : !q
}

// Each of eight devices gets one query head, and the one KV head that it reads.
// CHECK-LABEL: @ulysses
// CHECK:       spmd.all_to_all {{.*}} split 2 join 1 zigzag : tensor<1x16x8x16xf32> -> tensor<1x128x1x16xf32>
// CHECK:       attn.spread_heads {{.*}} tensor<1x16x2x16xf32> -> tensor<1x16x8x16xf32>
// CHECK:       attn.finalize
// CHECK-NEXT:  spmd.all_to_all {{.*}} split 1 zigzag join 2
// CHECK-NEXT:  return
func.func @ulysses(%q: !q {spmd.sharding = #zigzag}, %k: !kv {spmd.sharding = #zigzag}) -> !q {
  %out, %lse = attn.attention %q, %k, %k {strategy = "ulysses"} : !q, !kv, !kv -> !q, !lse
  return %out : !q
}

// CHECK-LABEL: @hybrid
// CHECK-NOT:   attn.spread_heads
// CHECK:       spmd.all_to_all {{.*}} ["cp":(4)2]>
// CHECK:       attn.tags {{.*}} {chunk = 16 : i64, devices = 4 : i64, mirrored
// CHECK:       spmd.permute {{.*}} ["cp":(1)4]> shift 1 : tensor<1x32x1x16xf32>
func.func @hybrid(%q: !q {spmd.sharding = #zigzag}, %k: !kv {spmd.sharding = #zigzag}) -> !q {
  %out, %lse = attn.attention %q, %k, %k {strategy = "hybrid", exchange = 2} : !q, !kv, !kv -> !q, !lse
  return %out : !q
}

// The planner sees that one query should go to the keys.
!one = tensor<1x1x8x16xf32>
!cache = tensor<1x65536x2x16xf32>
// CHECK-LABEL: @decode
// CHECK-NOT:   spmd.all_
// CHECK:       attn.partial_attention
// CHECK-NEXT:  %[[PACKED:.*]] = attn.pack_partial
// CHECK-NEXT:  %[[ALL:.*]] = spmd.all_gather %[[PACKED]] {{.*}} dim 0
// CHECK-NEXT:  attn.finalize_packed %[[ALL]] {parts = 8 : i64}
func.func @decode(%q: !one {spmd.sharding = #whole}, %k: !cache {spmd.sharding = #flat}) -> !one {
  %out, %lse = attn.attention %q, %k, %k : !one, !cache, !cache -> !one, tensor<1x8x1xf32>
  return %out : !one
}

!ids = tensor<1x128xi32>
func.func private @layer(%q: !q, %k: !kv, %shared: !attn.bounds) -> !q {
  %out, %lse = attn.attention %q, %k, %k bounds(%shared) score_mod {
  ^bb0(%score: f32, %b: i32, %h: i32, %pq: i32, %pk: i32):
    %capped = math.tanh %score : f32
    attn.yield %capped : f32
  } {strategy = "all_gather"} : !q, !kv, !kv -> !q, !lse
  return %out : !q
}

// CHECK-LABEL:   @layers_share_bounds
// CHECK-SAME:    tensor<1x16xi32>
// CHECK-COUNT-2: attn.tile_bounds
// CHECK-NOT:     attn.tile_bounds
// CHECK-COUNT-2: math.tanh
// CHECK-NOT:     attn.tile_bounds
func.func @layers_share_bounds(%q: !q {spmd.sharding = #flat}, %k: !kv {spmd.sharding = #flat}, %ids: !ids) -> !q {
  %shared = attn.bounds segments(%ids, %ids : !ids, !ids)
  %first = call @layer(%q, %k, %shared) : (!q, !kv, !attn.bounds) -> !q
  %second = call @layer(%first, %k, %shared) : (!q, !kv, !attn.bounds) -> !q
  return %second : !q
}
