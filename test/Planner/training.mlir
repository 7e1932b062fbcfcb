// RUN: meshattn-compile %s --target=sm_80 --explain --link cp=1e11 | FileCheck %s --check-prefix=INFER
// RUN: meshattn-compile %s --grad --target=sm_80 --explain --link cp=1e11 | FileCheck %s --check-prefix=TRAIN

// One KV head is cheap to gather. Training would gather it twice and scatter its
// gradients in f32, all in the open, and a ring hides most of that.
// INFER: strategy all_gather,
// TRAIN: attention and its gradient
// TRAIN: strategy ring,

// Two devices compute for 39 ms. That hides every transfer but backward's first,
// which is 8 MiB of K and V.
// RUN: sed 's/"cp"=8/"cp"=2/' %s | meshattn-compile - --grad --target=sm_80 --explain --link cp=1e9 \
// RUN:   | FileCheck %s --check-prefix=FIRST
// FIRST: ring {{.* 47\.[0-9]+}} ms chosen

spmd.mesh @mesh = <["cp"=8]>
#tokens = #spmd.sharding<@mesh, [{}, {"cp"}, {}, {}]>
!q = tensor<1x32768x8x128xbf16>
!kv = tensor<1x32768x1x128xbf16>
func.func @main(%q: !q {spmd.sharding = #tokens}, %k: !kv {spmd.sharding = #tokens},
                %v: !kv {spmd.sharding = #tokens}) -> !q {
  %out, %lse = attn.attention %q, %k, %v : !q, !kv, !kv -> !q, tensor<1x8x32768xf32>
  return %out : !q
}
