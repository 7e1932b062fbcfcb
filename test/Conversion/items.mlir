// RUN: meshattn-opt %s --split-input-file --meshattn-partition --convert-attn-to-exec | FileCheck %s

!q = tensor<1x3x4x16xf32>
!kv = tensor<1x131072x2x16xf32>
!lists = tensor<1x3x1x64xi32>

// Nothing is as long as the keys, and the decode kernel has an item for each query and KV head.
// CHECK-LABEL: func.func @main
// CHECK-NOT:   exec.launch{{.*}}3x131072xi32
// CHECK:       @list_keys
// CHECK-NOT:   exec.launch{{.*}}3x131072xi32
// CHECK:       @decode_f32_d16_v16_causal_partial_listed
// CHECK-SAME:  all_keys = 131072{{.*}} batch = 6{{.*}} keys = 64
func.func @main(%q: !q, %k: !kv, %lists: !lists) -> !q {
  %out, %lse = attn.attention %q, %k, %k key_indices(%lists : !lists) {causal}
      : !q, !kv, !kv -> !q, tensor<1x4x3xf32>
  return %out : !q
}

// -----

!q = tensor<1x300x4x16xf32>
!pool = tensor<1x9x4x1x16xf32>

// An item has up to 512 rows, so 128 queries. There are three such stretches and two requests.
// CHECK-LABEL: func.func @main
// CHECK:       @cut_requests {{.*}}tensor<5x3xi32>
// CHECK:       @decode_f32_d16_v16_partial_paged_counted_ragged
// CHECK-SAME:  all_queries = 300{{.*}} batch = 5{{.*}} queries = 128
func.func @main(%q: !q, %k: !pool, %pages: tensor<2x5xi32>, %lengths: tensor<2xi32>,
                %starts: tensor<3xi32>) -> !q {
  %out, %lse = attn.cache_attend %q, %k, %k lengths(%lengths : tensor<2xi32>)
      pages(%pages : tensor<2x5xi32>) q_starts(%starts : tensor<3xi32>)
      : !q, !pool, !pool -> !q, tensor<1x4x300xf32>
  return %out : !q
}

// -----

!q = tensor<2x32x4x16xf32>
!kv = tensor<2x32x2x16xf32>
!lists = tensor<2x32x2x8xi32>

// With the fewest queries and the most keys that allow it, lists become a mask.
// CHECK-LABEL: func.func @main
// CHECK:       @check_lists
// CHECK:       @list_mask {{.*}}tensor<2x4x32x32xi8>
// CHECK:       @forward_f32_d16_v16_mask
// CHECK-NOT:   exec.launch{{.*}}@list_keys
// CHECK:       return
func.func @main(%q: !q, %k: !kv, %lists: !lists) -> !q {
  %out, %lse = attn.attention %q, %k, %k key_indices(%lists : !lists)
      : !q, !kv, !kv -> !q, tensor<2x4x32xf32>
  return %out : !q
}

// -----

!q = tensor<2x32x4x16xf32>
!kv = tensor<2x33x2x16xf32>
!lists = tensor<2x32x2x8xi32>

// CHECK-LABEL: func.func @main
// CHECK-NOT:   @list_mask
// CHECK:       @list_keys
func.func @main(%q: !q, %k: !kv, %lists: !lists) -> !q {
  %out, %lse = attn.attention %q, %k, %k key_indices(%lists : !lists)
      : !q, !kv, !kv -> !q, tensor<2x4x32xf32>
  return %out : !q
}
