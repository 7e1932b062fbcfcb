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

// So do the tile programs, with every term. Hopper's are the tuned forms of the two passes.
// DEFINE: %{on-tiles} = \
// DEFINE:   meshattn-opt %t.declared --exec-generate-tiles -o %t.0 && \
// DEFINE:   meshattn-opt %t.0 --tile-schedule=target=%{target} -o %t.1 && \
// DEFINE:   meshattn-opt %t.1 --tile-expand-math -o %t.2 && \
// DEFINE:   meshattn-opt %t.2 --tile-lower=target=%{target} -o %t.3 && \
// DEFINE:   meshattn-opt %t.declared --exec-generate-kernels=target=%{target} | diff - %t.3 && \
// DEFINE:   meshattn-opt %t.3 | not grep -e unrealized -e ' tile\.'
// RUN: cp %S/Inputs/every-term.mlir %t.declared
// REDEFINE: %{target} = cpu
// RUN: %{on-tiles}
// REDEFINE: %{target} = sm_80
// RUN: %{on-tiles}
// RUN: sed '/^kernel.\(for\|back\)ward/s/{/{target = "sm_90", tuning = {}, /' %S/Inputs/every-term.mlir > %t.declared
// REDEFINE: %{target} = sm_90
// RUN: %{on-tiles}
// RUN: grep 'gpu.module.*sm_90a' %t.3 | count 2
