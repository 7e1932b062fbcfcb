// RUN: meshattn-compile %s --grad --cpu=znver5 --emit=kernels | FileCheck %s

// Intel's cores have the instruction but gain nothing by it, and Zen 3 lacks it.
// RUN: meshattn-compile %s --grad --cpu=sapphirerapids --emit=kernels | FileCheck %s --check-prefix=WIDENED --implicit-check-not=x86vector
// RUN: meshattn-compile %s --grad --cpu=znver3 --emit=kernels | FileCheck %s --check-prefix=WIDENED --implicit-check-not=x86vector
// WIDENED: vector.fma

// RUN: meshattn-compile %s --grad --cpu=emulated-bf16 --emit=kernels | FileCheck %s --check-prefix=EMULATED --implicit-check-not=x86vector
// EMULATED: vector.shuffle {{.*}} [0, 4, 1, 5, 2, 6, 3, 7] : vector<4xi16>

// The artifact asks for the extension.
// RUN: meshattn-compile %s --cpu=znver5 -o %t.mattn
// RUN: grep -c avx512bf16 %t.mattn

// The weights are rounded between the two products.
// CHECK-LABEL: func.func @forward_bf16_d19_v19(
// CHECK:         x86vector.avx512.dot
// CHECK:         x86vector.avx512.cvt.packed.f32_to_bf16
// CHECK:         x86vector.avx512.dot

// CHECK-LABEL: func.func @backward_bf16_d19_v19_final(
// CHECK:         x86vector.avx512.dot
// CHECK:         x86vector.avx512.cvt.packed.f32_to_bf16
// CHECK:         x86vector.avx512.dot

// CHECK-LABEL: func.func @matmul_bf16_bf16_bf16(
// CHECK:         x86vector.avx512.dot {{.*}} : vector<32xbf16> -> vector<16xf32>

!t = tensor<1x100x2x19xbf16>
!m = tensor<40x40xbf16>

func.func @main(%a: !m, %b: !m, %q: !t, %k: !t, %v: !t) -> (!m, !t) {
  %zeros = arith.constant dense<0.0> : !m
  %product = linalg.matmul ins(%a, %b : !m, !m) outs(%zeros : !m) -> !m
  %out, %lse = attn.attention %q, %k, %v : !t, !t, !t -> !t, tensor<1x2x100xf32>
  return %product, %out : !m, !t
}
