// Stock mlir-opt knows nothing of our dialects until it loads the plugin.
// RUN: not mlir-opt %s 2>&1 | FileCheck %s --check-prefix=STOCK
// RUN: mlir-opt %s --load-dialect-plugin=%plugin --load-pass-plugin=%plugin \
// RUN:   --pass-pipeline='builtin.module(meshattn-partition,canonicalize)' | FileCheck %s

// It lowers the program exactly as our own tool does.
// RUN: mlir-opt %s --load-dialect-plugin=%plugin --load-pass-plugin=%plugin \
// RUN:   --pass-pipeline='builtin.module(meshattn-partition,meshattn-lower)' -o %t
// RUN: meshattn-opt %s --meshattn-partition --meshattn-lower | diff - %t

// STOCK: error: {{.*}}spmd
spmd.mesh @mesh = <["cp"=2]>

#tokens = #spmd.sharding<@mesh, [{}, {"cp"}, {}, {}]>
!t = tensor<1x16x2x8xf32>

// CHECK-LABEL: func.func @main
// CHECK-SAME: tensor<1x8x2x8xf32>
// CHECK: spmd.
// CHECK: attn.
func.func @main(%x: !t {spmd.sharding = #tokens}) -> (!t {spmd.sharding = #tokens}) {
  %out, %lse = attn.attention %x, %x, %x {causal} : !t, !t, !t -> !t, tensor<1x2x16xf32>
  return %out : !t
}
