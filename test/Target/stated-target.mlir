// RUN: meshattn-compile %examples/causal_gqa.mlir --target=sm_90 --emit=kernels | FileCheck %s --check-prefix=HOPPER
// RUN: meshattn-compile %examples/causal_gqa.mlir --target=sm_80 --emit=kernels \
// RUN:   | FileCheck %s --check-prefix=AMPERE --implicit-check-not=sm_90
// RUN: meshattn-opt %s --exec-generate-kernels=target=cpu | FileCheck %s --check-prefix=CPU
// RUN: meshattn-opt %examples/causal_gqa.mlir --meshattn-partition --meshattn-lower --exec-tune-kernels=target=sm_90 \
// RUN:   | not meshattn-opt --exec-generate-kernels=target=sm_80 2>&1 | FileCheck %s --check-prefix=OTHER

// Only a tuned kernel needs the newer chip.
// HOPPER-DAG: gpu.module @bounds [#nvvm.target<chip = "sm_80", features = "+ptx70">]
// HOPPER-DAG: gpu.module @forward_{{.+}} [#nvvm.target<chip = "sm_90a", features = "+ptx{{[0-9]+}}">]
// AMPERE:     gpu.module @forward_{{.+}} [#nvvm.target<chip = "sm_80", features = "+ptx70">]
// CPU:        module attributes {llvm.target = #llvm.target<triple = "{{.+}}", chip = "{{.+}}", features = <["+
// OTHER:      error: kernel forward_{{.+}} has no tuned form on sm_80

kernel.bounds @bounds
