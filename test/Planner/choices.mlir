// RUN: split-file %s %t
// RUN: meshattn-opt %t/long.mlir --spmd-propagate --attn-plan=target=sm_80 | FileCheck %s --check-prefix=FIXED
// RUN: sed 's/attributes {}/attributes {spmd.any_order}/' %t/long.mlir > %t/free.mlir
// RUN: meshattn-opt %t/free.mlir --spmd-propagate --attn-plan=target=sm_80 | FileCheck %s --check-prefix=FREE

// Two heads cannot fill 16 devices, so contiguous tokens are dealt out inside,
// unless the arguments themselves may take another order.
// FIXED: {"node", "gpu"}
// FIXED: attn.attention {{.*}}restripe
// FREE:     {"node", "gpu" {{zigzag|striped}}}
// FREE-NOT: restripe

// Two layers cannot each have their own order, so both keep the written one.
// RUN: sed 's/^  return %out/  %next, %l = attn.attention %out, %k, %v {causal, window = array<i64: 9, 0>} \
// RUN:   : !t, !t, !t -> !t, tensor<1x2x262144xf32> return %next/' %t/free.mlir \
// RUN:   | meshattn-opt --spmd-propagate --attn-plan=target=sm_80 | FileCheck %s --check-prefix=FIXED

// Where nothing reaches 1.02, the most even still wins.
// RUN: sed 's/262144/200/g' %t/free.mlir | meshattn-compile - --target=sm_80 --explain | FileCheck %s --check-prefix=SHORT
// SHORT: {{ 1\.0[0-9]+ .*}} ms chosen

// A slow link must show in the prediction.
// RUN: meshattn-compile %t/long.mlir --target=sm_80 --explain --link node=1e3 | FileCheck %s --check-prefix=SLOW
// SLOW: {{ [0-9]{7,}\.[0-9]+}} ms chosen

// RUN: meshattn-compile %t/long.mlir --target=sm_80 --explain --link node=infiniband --memory-budget=100000000 \
// RUN:   | FileCheck %s --check-prefix=BUDGET
// BUDGET: all_gather {{.*}} over the memory budget
// BUDGET: chosen

// RUN: sed 's/{causal}/{causal, strategy = "all_gather"}/' %t/long.mlir > %t/gather.mlir
// RUN: not meshattn-compile %t/gather.mlir --explain --memory-budget=100000000 2>&1 | FileCheck %s --check-prefix=OTHER
// OTHER: error: {{.*}} of workspace under all_gather, but the memory budget is 95.4 MiB; strategy ring{{.*}} would fit
// RUN: not meshattn-compile %t/long.mlir --explain --memory-budget=0 2>&1 | FileCheck %s --check-prefix=NONE
// NONE: error: {{.*}} the memory budget is 0 B; a budget of {{[0-9]+}} bytes would fit

// RUN: not meshattn-compile %t/long.mlir --explain --link rack=nvlink 2>&1 | FileCheck %s --check-prefix=AXIS
// AXIS: error: a link is given for "rack", which is no axis of the mesh
// RUN: not meshattn-compile %t/long.mlir --explain --link gpu=wifi 2>&1 | FileCheck %s --check-prefix=KIND
// KIND: error: the link of axis "gpu" is "wifi"; give nvlink
// RUN: not meshattn-compile %t/misspelt.mlir --explain 2>&1 | FileCheck %s --check-prefix=KEY
// KEY: error: 'attn.machine' takes {{.*}} but has {budget = 1 : i64}

//--- long.mlir
spmd.mesh @mesh = <["node"=2, "gpu"=8]>
#tokens = #spmd.sharding<@mesh, [{}, {"node", "gpu"}, {}, {}]>
!t = tensor<1x262144x2x64xbf16>
func.func @main(%q: !t {spmd.sharding = #tokens}, %k: !t {spmd.sharding = #tokens},
                %v: !t {spmd.sharding = #tokens}) -> !t attributes {} {
  %out, %lse = attn.attention %q, %k, %v {causal} : !t, !t, !t -> !t, tensor<1x2x262144xf32>
  return %out : !t
}

//--- misspelt.mlir
module attributes {attn.machine = {budget = 1}} {
  func.func @main() { return }
}
