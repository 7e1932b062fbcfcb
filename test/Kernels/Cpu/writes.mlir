// RUN: not meshattn-opt %s --exec-generate-kernels=target=cpu 2>&1 | FileCheck %s

// CHECK: writes.mlir:[[@LINE+1]]:1: error: backward_f16_d8_v8_causal_rounded cannot run: it has 'writes', which only a GPU takes
kernel.backward @k {type = f16, head_size = 8, value_size = 8, causal, writes = f16}
