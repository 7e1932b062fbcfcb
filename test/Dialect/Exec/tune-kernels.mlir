// RUN: split-file %s %t
// RUN: meshattn-opt %t/program.mlir --meshattn-partition --meshattn-lower -o %t/plain.mlir
// DEFINE: %{tune} = meshattn-opt %t/plain.mlir --exec-tune-kernels

// Rows of 40 bytes are not for a tensor map, and f32 has no tuned kernel.
// RUN: %{tune}=target=sm_90 -o %t/tuned.mlir
// RUN: FileCheck %s < %t/tuned.mlir
// CHECK-NOT: kernel.forward @forward_f16_d64_v64 {
// CHECK: kernel.forward @[[TUNED:forward_f16_d64_v64_sm90_[a-z0-9_]+]] {{.*}} target = "sm_90", tuning = {
// CHECK-NOT: kernel.forward @forward_f16_d64_v64 {
// CHECK: exec.launch {{.*}} @[[TUNED]] {{.*}} counters = {{.*}} keys = 100 :
// CHECK: exec.launch {{.*}} @[[TUNED]] {{.*}} counters = {{.*}} keys = 5000 :
// CHECK: exec.launch {{.*}} @forward_f16_d20_v20 ins
// CHECK: exec.launch {{.*}} @forward_f32_d64_v64 ins

// A second pass, and another target, change nothing.
// RUN: meshattn-opt %t/tuned.mlir --exec-tune-kernels=target=sm_90 | diff - %t/tuned.mlir
// RUN: %{tune}=target=sm_80 | diff - %t/plain.mlir

// The first entry for the target, the name and the sizes wins.
// RUN: %{tune}="target=sm_90 table=%t/table.json" | FileCheck %s --check-prefix=TABLE
// TABLE: exec.launch {{.*}} @forward_f16_d64_v64 ins{{.*}} keys = 100 :
// TABLE: exec.launch {{.*}} @forward_f16_d64_v64_sm90_{{.*}}keys64_{{.*}} keys = 5000 :
// TABLE: exec.launch {{.*}} @forward_f16_d20_v20 ins

// RUN: not %{tune}="target=sm_90 table=%t/name.json" 2>%t/errors
// RUN: not %{tune}="target=sm_90 table=%t/value.json" 2>>%t/errors
// RUN: not %{tune}="target=sm_90 table=%t/size.json" 2>>%t/errors
// RUN: not meshattn-opt %t/tuned.mlir --exec-tune-kernels=target=sm_80 2>>%t/errors
// RUN: FileCheck %s --check-prefix=ERROR < %t/errors
// ERROR: error: in entry 1 of the tuning table {{.*}}name.json, kernel forward_f16_d64_v64 has no 'key' to tune, only {{.*}}keys
// ERROR: error: in entry 1 of the tuning table {{.*}}value.json, {{.*}}keys
// ERROR: error: in entry 1 of the tuning table {{.*}}size.json, kernel forward_f16_d64_v64 has no size 'tokens'
// ERROR: error: kernel forward_f16_d64_v64_sm90_{{.*}} is for sm_90, not sm_80

//--- program.mlir
!short = tensor<1x100x1x64xf16>
!long = tensor<1x5000x1x64xf16>
!odd = tensor<1x100x1x20xf16>
!wide = tensor<1x100x1x64xf32>
!lse = tensor<1x1x100xf32>
func.func @main(%a: !short, %b: !long, %c: !odd, %d: !wide) -> (!short, !short, !odd, !wide) {
  %0:2 = attn.attention %a, %a, %a : !short, !short, !short -> !short, !lse
  %1:2 = attn.attention %a, %b, %b : !short, !long, !long -> !short, !lse
  %2:2 = attn.attention %c, %c, %c : !odd, !odd, !odd -> !odd, !lse
  %3:2 = attn.attention %d, %d, %d : !wide, !wide, !wide -> !wide, !lse
  return %0#0, %1#0, %2#0, %3#0 : !short, !short, !odd, !wide
}

//--- table.json
{"entries": [
  {"target": "sm_80", "kernel": "*", "tuning": null},
  {"target": "sm_90", "kernel": "forward_bf16_*", "tuning": null},
  {"target": "sm_90", "kernel": "forward_*", "sizes": {"keys": [1, 100]}, "tuning": null},
  {"target": "sm_90", "kernel": "forward_f16_d64_v64", "tuning": {"keys": 64}},
  {"target": "sm_90", "kernel": "*", "tuning": null}
]}
//--- name.json
{"entries": [{"target": "sm_90", "kernel": "*", "tuning": {"key": 64}}]}
//--- value.json
{"entries": [{"target": "sm_90", "kernel": "*", "tuning": {"keys": -1}}]}
//--- size.json
{"entries": [{"target": "sm_90", "kernel": "*", "sizes": {"tokens": [1, 2]}, "tuning": {}}]}
