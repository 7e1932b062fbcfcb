// RUN: meshattn-compile %s --target=sm_80 --emit=ptx | FileCheck %s --implicit-check-not=mma

// Tensor cores would round f32 operands, so the products are FMAs.
// CHECK-LABEL: .entry forward_f32_d40_v40(
// CHECK-DAG:   cp.async.cg.shared.global
// CHECK-DAG:   ld.shared.v4.b32
// CHECK-DAG:   fma.rn.f32
!t = tensor<1x100x2x40xf32>
func.func @main(%q: !t, %k: !t, %v: !t) -> !t {
  %out, %lse = attn.attention %q, %k, %v : !t, !t, !t -> !t, tensor<1x2x100xf32>
  return %out : !t
}
