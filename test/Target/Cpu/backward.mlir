// RUN: meshattn-compile %s --grad --cpu=x86-64 --emit=kernels | FileCheck %s -DLANES=4 -DSUMS=12 -DLAST=6
// RUN: meshattn-compile %s --grad --cpu=x86-64-v3 --emit=kernels | FileCheck %s -DLANES=8 -DSUMS=12 -DLAST=6
// RUN: meshattn-compile %s --grad --cpu=x86-64-v4 --emit=kernels | FileCheck %s -DLANES=16 -DSUMS=16 -DLAST=24

// Linking fails if a conversion, an exponential or an atomic became a library call.
// RUN: meshattn-compile %s --grad --cpu=x86-64 -o %t.mattn
// RUN: meshattn-compile %s --grad --cpu=sapphirerapids -o %t.mattn

// CHECK-LABEL: func.func @backward_f16_d66_v6_causal_bias_f16_dbias_final(

// The scores and the weights' gradients each take one register block.
// CHECK:       %{{[0-9]+}}:[[SUMS]] = scf.for
// CHECK:         vector.fma {{.*}} : vector<[[LANES]]xf32>
// CHECK:       %{{[0-9]+}}:[[SUMS]] = scf.for

// The mask is behind a branch, and keys lie across the lanes.
// CHECK:       } else {
// CHECK:         arith.cmpi sle, {{.*}} : vector<[[LANES]]xi32>

// A bias's gradient is added as vectors, unless other tasks add to it too.
// CHECK:       llvm.intr.masked.store {{.*}} : vector<[[LANES]]xf32>
// CHECK:       llvm.atomicrmw fadd

// Then come dV, dK and dQ. A row's odd vector is a slab, or with AVX-512 joins the one before.
// CHECK:       %{{[0-9]+}}:[[SUMS]] = scf.for
// CHECK:       %{{[0-9]+}}:[[LAST]] = scf.for

// The kernel rounds the gradients itself.
// CHECK:       arith.truncf {{.*}} to vector<{{[0-9]+}}xf16>
// CHECK:       return

!k = tensor<1x100x2x66xf16>
!v = tensor<1x100x2x6xf16>
!bias = tensor<1x1x100x100xf16>

func.func @main(%q: !k, %k: !k, %v: !v, %bias: !bias) -> !v {
  %out, %lse = attn.attention %q, %k, %v bias(%bias : !bias) {causal}
      : !k, !k, !v -> !v, tensor<1x2x100xf32>
  return %out : !v
}
