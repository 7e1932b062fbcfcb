// DEFINE: %{check} = FileCheck %s --implicit-check-not="{{ (attn|scf|vector|nvgpu|math)\.[a-z_.0-9]+ [^=]|unrealized}}"
// RUN: meshattn-opt %examples/causal_gqa.mlir --meshattn-pipeline | %{check} --check-prefixes=CHECK,CPU
// RUN: meshattn-opt %examples/causal_gqa.mlir --meshattn-pipeline=target=sm_80 | %{check} --check-prefixes=CHECK,AMPERE
// RUN: meshattn-opt %examples/causal_gqa.mlir --meshattn-pipeline=target=sm_90 | %{check} --check-prefixes=CHECK,HOPPER

// CHECK:       kernel.forward @[[FORWARD:forward_[a-z0-9_]+]] {{.*}} code {
// CHECK:       llvm.func @[[FORWARD]](
// CPU:         llvm.intr.fmuladd
// AMPERE:      nvvm.mma.sync
// HOPPER-SAME: nvvm.grid_constant
// CHECK:       func.func @main(%{{.+}}: memref<
// CHECK:       exec.launch "attn.{{[a-z_]+}}" @[[FORWARD]]

// RUN: meshattn-opt %s --meshattn-pipeline="target=sm_80 grad" | FileCheck %s --check-prefix=GRAD
// GRAD: func.func @main(%{{[^:]+}}: memref<4xf32>{{.*}}, %{{[^:]+}}: memref<4xf32>

// RUN: not meshattn-opt %s --meshattn-pipeline=target=sm_70 2>&1 | FileCheck %s --check-prefix=TARGET
// TARGET: unknown target 'sm_70'; the targets are cpu, sm_80 and sm_90
// RUN: not meshattn-opt %s --meshattn-pipeline=tuning=%t.missing 2>&1 | FileCheck %s --check-prefix=TABLE
// TABLE: pipeline.mlir.tmp.missing

// The compiler runs the same passes, and prints and times them even for a kernel in its cache.
// RUN: meshattn-compile %s --target=sm_80 -o %t.plain
// RUN: meshattn-compile %s --target=sm_80 -o %t.watched --mlir-print-ir-after-all 2>&1 | grep "IR Dump" > %t.compiler
// RUN: cmp %t.plain %t.watched
// RUN: FileCheck %s --check-prefix=PASSES < %t.compiler
// RUN: meshattn-opt %s --meshattn-pipeline=target=sm_80 --mlir-print-ir-after-all -o %t.out 2>&1 \
// RUN:   | grep "IR Dump" | grep -v exec-generate-tiles | diff - %t.compiler
// PASSES:      (meshattn-select-entry)
// PASSES:      (attn-plan)
// PASSES:      (exec-tune-kernels)
// PASSES-NEXT: (tile-schedule)
// PASSES-NEXT: (tile-expand-math)
// PASSES-NEXT: (tile-lower)
// PASSES-NEXT: (nvptx-select-instructions)
// PASSES-NEXT: (convert-scf-to-cf)
// PASSES-NEXT: (nvptx-convert-to-llvm)

// RUN: meshattn-compile %s -o %t.cpu --mlir-print-ir-after=cpu-convert-to-llvm 2>&1 | FileCheck %s --check-prefix=ONE
// ONE-NOT: IR Dump
// ONE:     IR Dump After {{.*}}(cpu-convert-to-llvm)
// ONE:     llvm.func @map_
// ONE-NOT: IR Dump

// RUN: meshattn-compile %s -o %t.cpu --mlir-timing 2>&1 | FileCheck %s --check-prefix=TIMING
// TIMING: Execution time report
// TIMING: )  Partition
// TIMING: )    PartitionPass
// TIMING: )  map_
// TIMING: )    Generate
// TIMING: )    CpuConvertToLlvmPass
// TIMING: )    Emit machine code

func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %empty = tensor.empty() : tensor<4xf32>
  %y = linalg.mul ins(%x, %x : tensor<4xf32>, tensor<4xf32>) outs(%empty : tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
