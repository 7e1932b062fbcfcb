// RUN: meshattn-opt %s --split-input-file --convert-attn-to-exec --verify-diagnostics | FileCheck %s

!t = tensor<1x32x2x16xf16>
!acc = tensor<1x32x2x16xf32>
!row = tensor<1x2x32xf32>
!tags = tensor<1x3x32xi32>
!bounds = tensor<1x2x4xi32>

// CHECK:     kernel.forward @[[FIRST:[a-z0-9_]+_partial]] {head_size
// CHECK:     kernel.forward @[[LAST:.*]] {accumulates, finalizes,
// CHECK:     %[[P:.*]]:3 = exec.launch "attn.partial_attention" @[[FIRST]]
// CHECK:     %[[R:.*]]:2 = exec.launch "attn.partial_attention" @[[LAST]] ins({{.*}} acc = %[[P]]#0 {{.*}}) outs(out =
// CHECK-NEXT: return %[[R]]#0
func.func @two_blocks_of_keys(%q: !t, %k: !t, %k2: !t, %tags: !tags, %bounds: !bounds) -> !t {
  %c0 = arith.constant 0 : index
  %a, %m, %s = attn.partial_attention %q, %k, %k tags(%tags, %tags : !tags, !tags)
      bounds(%bounds, %bounds : !bounds, !bounds) offsets(%c0, %c0, %c0)
      {group = 1, scale = 1.0 : f32} : !t, !t, !t -> !acc, !row
  %a2, %m2, %s2 = attn.partial_attention %q, %k2, %k2 tags(%tags, %tags : !tags, !tags)
      bounds(%bounds, %bounds : !bounds, !bounds) offsets(%c0, %c0, %c0)
      after(%a, %m, %s : !acc, !row, !row) {group = 1, scale = 1.0 : f32} : !t, !t, !t -> !acc, !row
  %out, %lse = attn.finalize %a2, %m2, %s2 : !acc, !row -> !t, !row
  return %out : !t
}

// -----

!t = tensor<1x32x2x16xf16>
func.func @global(%q: !t) -> !t {
  // expected-error @+1 {{must be partitioned first}}
  %out, %lse = attn.attention %q, %q, %q : !t, !t, !t -> !t, tensor<1x2x32xf32>
  return %out : !t
}
