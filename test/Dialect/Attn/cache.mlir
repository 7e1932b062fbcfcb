// RUN: meshattn-opt %s --meshattn-partition | FileCheck %s
// RUN: meshattn-opt %s --meshattn-partition | meshattn-opt --meshattn-lower | FileCheck %s --check-prefix=LOWER
// RUN: meshattn-compile %s --explain | FileCheck %s --check-prefix=PLAN

spmd.mesh @mesh = <["dp"=2, "cp"=4]>
#striped = #spmd.sharding<@mesh, [{}, {"cp" striped}, {}, {}]>
#pools = #spmd.sharding<@mesh, [{"dp"}, {}, {}, {"cp" striped}, {}]>

!len = tensor<2xi32>
!q = tensor<2x1x8x16xf16>
!lse = tensor<2x8x1xf32>
!new = tensor<2x1x2x16xf16>
!k = tensor<2x8192x2x16xf16>

// A decode step sends one message, and the cache is updated where it lies.
// CHECK-LABEL: @main
// CHECK:       %[[LEN:.*]], %[[OK:.*]] = attn.advance_lengths
// CHECK:       %[[KV:.*]]:2 = attn.cache_write {{.*}} lengths(%[[LEN]] {{.*}} if(%[[OK]] {{.*}} into tensor<2x2048x2x16xf16>
// CHECK-NOT:   spmd.all
// CHECK:       attn.partial_attention %{{.*}}, %[[KV]]#0, %[[KV]]#1
// CHECK-NEXT:  attn.pack_partial
// CHECK-NEXT:  spmd.all_gather {{.*}} tensor<2x1x8x18xf32> -> tensor<8x1x8x18xf32>
// CHECK-NEXT:  attn.finalize_packed
// CHECK-NEXT:  return

// The splits are merged before they are sent.
// LOWER-LABEL: @main(
// LOWER-SAME:  %[[K:arg0]]: {{.*}}, %[[V:arg1]]:
// LOWER:       @append_f16 {{.*}} outs(k = %[[K]] {{.*}}, v = %[[V]]
// LOWER:       @decode_f16{{.*}} k = %[[K]] {{.*}} splits = 8
// LOWER:       "attn.pack_partial" {{.*}} parts = 8
// LOWER:       @merge_f16_packed {{.*}} parts = 4
// LOWER-NOT:   exec.copy

// PLAN:      attention over a cache at
// PLAN-NEXT: splits    keys over cp
// PLAN-NEXT: strategy  split_kv, striped order: keep cp
// PLAN-NEXT: cache     512.0 KiB on each device
// PLAN-NEXT: predicted {{.*}} ms when it is full, sending 3.4 KiB
// PLAN-NEXT: 1 x all_gather over cp sends 3.4 KiB
func.func @main(%k: !k {spmd.sharding = #striped}, %v: !k, %len: !len, %q: !q, %new: !new)
    -> (!k {spmd.alias = 0}, !k {spmd.alias = 1}, !q) {
  %k1, %v1, %len1, %ok = attn.cache_append %new, %new into %k, %v lengths(%len : !len) : !new, !new into !k, !k
  %out, %lse = attn.cache_attend %q, %k1, %v1 lengths(%len1 : !len) {causal} : !q, !k, !k -> !q, !lse
  return %k1, %v1, %out : !k, !k, !q
}

!prompt = tensor<2x2047x2x16xf16>

// CHECK-LABEL: @prefill
// CHECK-NOT:   spmd.all
// CHECK:       attn.cache_write {{.*}} dealt{{.*}} : tensor<2x512x2x16xf16>
// CHECK-NEXT:  return
// LOWER-LABEL: @prefill
func.func @prefill(%k: !k {spmd.sharding = #striped}, %v: !k, %len: !len, %new: !prompt {spmd.sharding = #striped})
    -> (!k {spmd.alias = 0}, !k {spmd.alias = 1}) {
  %r:4 = attn.cache_append %new, %new into %k, %v lengths(%len : !len) {restart} : !prompt, !prompt into !k, !k
  return %r#0, %r#1 : !k, !k
}

// Where the new tokens go then depends on the lengths.
// CHECK-LABEL: @later_chunk
// CHECK:       %[[NEW:.*]] = spmd.all_gather {{.*}} -> tensor<2x2047x2x16xf16>
// CHECK:       attn.cache_write %[[NEW]], %[[NEW]]
func.func @later_chunk(%k: !k {spmd.sharding = #striped}, %v: !k, %len: !len, %new: !prompt {spmd.sharding = #striped})
    -> (!k {spmd.alias = 0}, !k {spmd.alias = 1}) {
  %r:4 = attn.cache_append %new, %new into %k, %v lengths(%len : !len) : !prompt, !prompt into !k, !k
  return %r#0, %r#1 : !k, !k
}

// A cache takes no sharding from its queries, and is not sliced to suit them.
// CHECK-LABEL: @split_queries
// CHECK-NOT:   spmd.slice
// CHECK:       attn.partial_attention {{.*}} : tensor<2x1x2x16xf16>, tensor<2x8192x2x16xf16>, tensor<2x8192x2x16xf16>
func.func @split_queries(%k: !k, %len: !len, %q: !q {spmd.sharding = #spmd.sharding<@mesh, [{}, {}, {"cp"}, {}]>}) -> !q {
  %out, %lse = attn.cache_attend %q, %k, %k lengths(%len : !len) : !q, !k, !k -> !q, !lse
  return %out : !q
}

// With many queries, a cache that the forward kernel can read is left to it.
!chunk = tensor<2x64x8x16xf16>
!heads_first = tensor<2x2x100x16xf16>
// LOWER-LABEL: @chunk
// LOWER:       @forward_f16{{.*}} k_head_stride = 1600 : i64, k_token_stride = 16
func.func @chunk(%k: !heads_first, %len: !len, %q: !chunk) -> !chunk {
  %out, %lse = attn.cache_attend %q, %k, %k lengths(%len : !len) {axis_order = array<i64: 0, 2, 1, 3>}
      : !chunk, !heads_first, !heads_first -> !chunk, tensor<2x8x64xf32>
  return %out : !chunk
}

// Scales follow k, each page is dealt out by itself, and layers share their lengths and tags.
!paged = tensor<2x9x2x10x16xi8>
!scales = tensor<2x9x2x10xf32>
!pages = tensor<2x5xi32>
// CHECK-LABEL: @paged
// CHECK-SAME:  tensor<1x9x2x3xf32>
// CHECK:       attn.advance_lengths {{.*}} {pool_pages = 9 : i64, slots = 10 : i64, tokens = 1 : i64}
// CHECK:       attn.tags {{.*}} {block = 10 : i64, chunk = 1 : i64, devices = 4 : i64, padded_block = 12 : i64, size = 50 : i64} : tensor<1x3x15xi32>
// CHECK-NOT:   {{attn.advance_lengths|attn.tags}}
// CHECK:       return
func.func @paged(%k: !paged {spmd.sharding = #pools}, %s: !scales, %pages: !pages, %len: !len, %q: !q, %new: !new) -> !q {
  %a:6 = attn.cache_append %new, %new into %k, %k lengths(%len : !len) scales(%s, %s : !scales, !scales)
      pages(%pages : !pages) {axis_order = array<i64: 0, 2, 1, 3>} : !new, !new into !paged, !paged
  %first, %first_lse = attn.cache_attend %q, %a#0, %a#1 lengths(%a#4 : !len) scales(%a#2, %a#3 : !scales, !scales)
      pages(%pages : !pages) {axis_order = array<i64: 0, 2, 1, 3>} : !q, !paged, !paged -> !q, !lse
  %b:6 = attn.cache_append %new, %new into %a#0, %a#1 lengths(%len : !len) scales(%a#2, %a#3 : !scales, !scales)
      pages(%pages : !pages) {axis_order = array<i64: 0, 2, 1, 3>} : !new, !new into !paged, !paged
  %out, %lse = attn.cache_attend %first, %b#0, %b#1 lengths(%b#4 : !len) scales(%b#2, %b#3 : !scales, !scales)
      pages(%pages : !pages) {axis_order = array<i64: 0, 2, 1, 3>} : !q, !paged, !paged -> !q, !lse
  return %out : !q
}
