// RUN: meshattn-opt %s --meshattn-partition | meshattn-opt | FileCheck %s

spmd.mesh @mesh = <["cp"=2, "tp"=2]>
#tokens = #spmd.sharding<@mesh, [{}, {"cp" zigzag}, {"tp"}, {}]>
#heads = #spmd.sharding<@mesh, [{}, {}, {"tp"}, {}]>
!q = tensor<1x26x8x16xf16>
!kv = tensor<1x50x2x16xf16>
!lse = tensor<1x8x26xf32>

// CHECK-LABEL: @tokens_and_heads
// CHECK-SAME: (%[[Q:[^:]*]]: tensor<1x14x4x16xf16>
// CHECK:      %[[QTAGS:.*]] = attn.tags %{{.*}} {chunk = 7 : i64, devices = 2 : i64, mirrored, position_offset = 24 : i64, size = 26 : i64}
// CHECK:      %[[K:.*]] = spmd.all_gather {{.*}} ["cp"]> dim 1 zigzag : tensor<1x26x1x16xf16> -> tensor<1x50x1x16xf16>
// CHECK:      %[[V:.*]] = spmd.all_gather
// CHECK:      %[[KVTAGS:.*]] = attn.tags %{{.*}} {chunk = 50 : i64, devices = 1 : i64, size = 50 : i64}
// CHECK:      attn.partial_attention %[[Q]], %[[K]], %[[V]] tags(%[[QTAGS]], %[[KVTAGS]]
// CHECK-SAME:   {causal, group = 4 : i64, scale = 2.500000e-01 : f32}
// CHECK:      attn.finalize {{.*}} -> tensor<1x14x4x16xf16>, tensor<1x4x14xf32>
func.func @tokens_and_heads(%q: !q {spmd.sharding = #tokens}, %k: !kv {spmd.sharding = #tokens},
                            %v: !kv {spmd.sharding = #tokens}) -> !q {
  %out, %lse = attn.attention %q, %k, %v {causal, strategy = "all_gather"} : !q, !kv, !kv -> !q, !lse
  return %out : !q
}

// CHECK-LABEL: @layers_share_tags_and_send_nothing
// CHECK-NOT:     spmd.all_
// CHECK-COUNT-2: attn.tile_bounds
// CHECK-NOT:     {{attn.tile_bounds|spmd.all_}}
// CHECK:         return
func.func @layers_share_tags_and_send_nothing(%q: !q {spmd.sharding = #heads}, %k: !kv) -> !q {
  %first, %lse = attn.attention %q, %k, %k : !q, !kv, !kv -> !q, !lse
  %second, %lse2 = attn.attention %first, %k, %k : !q, !kv, !kv -> !q, !lse
  return %second : !q
}

// Device 0 has query heads 0 to 2, which read KV heads 0 and 1; device 1 reads 1 and 2.
!q6 = tensor<1x8x6x16xf32>
!kv3 = tensor<1x8x3x16xf32>
// CHECK-LABEL: @groups_straddle_devices
// CHECK: spmd.all_gather {{.*}} ["tp"]> dim 2 : tensor<1x8x2x16xf32> -> tensor<1x8x3x16xf32>
// CHECK: attn.partial_attention {{.*}} : tensor<1x8x3x16xf32>, tensor<1x8x3x16xf32>
func.func @groups_straddle_devices(%q: !q6 {spmd.sharding = #heads}, %k: !kv3 {spmd.sharding = #heads}) -> !q6 {
  %out, %lse = attn.attention %q, %k, %k : !q6, !kv3, !kv3 -> !q6, tensor<1x6x8xf32>
  return %out : !q6
}

// Of two tensors that disagree, the smaller one moves.
!few = tensor<1x4x2x16xf32>
!many = tensor<1x4096x2x16xf32>
// CHECK-LABEL: @queries_go_to_the_keys
// CHECK-NEXT: spmd.all_to_all {{.*}} tensor<1x2x2x16xf32> -> tensor<1x4x1x16xf32>
// CHECK-NOT:  spmd.all_gather
func.func @queries_go_to_the_keys(%q: !few {spmd.sharding = #spmd.sharding<@mesh, [{}, {"tp"}, {}, {}]>},
                                  %k: !many {spmd.sharding = #heads}) -> !few {
  %out, %lse = attn.attention %q, %k, %k : !few, !many, !many -> !few, tensor<1x2x4xf32>
  return %out : !few
}
