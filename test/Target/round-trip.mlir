// Real kernels print, parse and verify after each pass, and hold no unrealized cast.
// Running the passes one by one gives what the compiler gives.

// RUN: meshattn-compile %examples/causal_gqa.mlir --grad --emit=kernels -o %t.0
// RUN: meshattn-opt %t.0 --pass-pipeline='builtin.module(builtin.module(cpu-expand-conversions))' -o %t.1
// RUN: meshattn-opt %t.1 --convert-scf-to-cf -o %t.2
// RUN: meshattn-opt %t.2 --pass-pipeline='builtin.module(builtin.module(cpu-convert-to-llvm))' -o %t.3
// RUN: meshattn-compile %examples/causal_gqa.mlir --grad --emit=llvm | meshattn-opt | diff - %t.3
// RUN: not grep unrealized %t.0 %t.1 %t.2 %t.3

// DEFINE: %{target} =
// DEFINE: %{on-gpu} = \
// DEFINE:   meshattn-compile %examples/causal_gqa.mlir --grad --target=%{target} --emit=kernels -o %t.0 && \
// DEFINE:   meshattn-opt %t.0 --pass-pipeline='builtin.module(builtin.module(gpu.module(nvptx-select-instructions)))' -o %t.1 && \
// DEFINE:   meshattn-opt %t.1 --convert-scf-to-cf -o %t.2 && \
// DEFINE:   meshattn-opt %t.2 --pass-pipeline='builtin.module(builtin.module(gpu.module(nvptx-convert-to-llvm)))' -o %t.3 && \
// DEFINE:   meshattn-compile %examples/causal_gqa.mlir --grad --target=%{target} --emit=llvm | meshattn-opt | diff - %t.3 && \
// DEFINE:   not grep unrealized %t.0 %t.1 %t.2 %t.3
// REDEFINE: %{target} = sm_80
// RUN: %{on-gpu}
// REDEFINE: %{target} = sm_90
// RUN: %{on-gpu}
