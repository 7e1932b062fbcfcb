// DEFINE: %{convert} = meshattn-opt %s --meshattn-grad --meshattn-partition
// RUN: %{convert} --convert-attn-to-exec | FileCheck %s --implicit-check-not=arith.truncf

// On a CPU the backward kernel starts and rounds all three gradients, so no other pass touches them.
// CHECK-DAG: kernel.backward @backward_bf16_d8_v8_final {finalizes,
// CHECK-DAG: kernel.large_row_grads @large_row_grads_bf16_d8_v8_final {finalizes,
// CHECK:     @backward_bf16_d8_v8_final {{.*}} outs(dk = %{{[0-9]+}} : tensor<1x40x2x8xbf16>, {{.*}} dq_sums = %{{[0-9]+}} : tensor<1x40x2x8xf32>)
!t = tensor<1x40x2x8xbf16>
func.func @main(%q: !t, %k: !t, %v: !t) -> !t {
  %out, %lse = attn.attention %q, %k, %v : !t, !t, !t -> !t, tensor<1x2x40xf32>
  return %out : !t
}

// RUN: %{convert} --convert-attn-to-exec --exec-generate-tiles \
// RUN:   | not meshattn-opt --tile-schedule=target=sm_80 2>&1 | FileCheck %s --check-prefix=GPU
// GPU: error: 'tile.kernel' op has 'finalizes', which only a CPU takes
