// RUN: meshattn-opt %s --nvptx-convert-to-llvm --split-input-file --verify-diagnostics \
// RUN:   | FileCheck %s --implicit-check-not=unrealized_conversion_cast

// Only the argument that says so is passed by value.
// CHECK-LABEL: gpu.module @kernels [#nvvm.target<chip = "sm_90a">]
// CHECK:       llvm.func @entry(%[[OUT:[^:]+]]: !llvm.ptr,
// CHECK-SAME:      !llvm.ptr {llvm.align = 64 : i64, llvm.byval = !llvm.array<128 x i8>, nvvm.grid_constant})
// CHECK-SAME:      nvvm.kernel
// CHECK:       nvvm.read.ptx.sreg.tid.x
// CHECK:       nvvm.barrier
// CHECK:       llvm.store %{{.+}}, %[[OUT]]
gpu.module @kernels [#nvvm.target<chip = "sm_90a">] {
  gpu.func @entry(%out: !llvm.ptr, %map: !llvm.ptr {llvm.align = 64 : i64, llvm.byval = !llvm.array<128 x i8>}) kernel {
    %thread = gpu.thread_id x
    %number = arith.index_cast %thread : index to i32
    gpu.barrier
    llvm.store %number, %out : i32, !llvm.ptr
    gpu.return
  }
}

// -----

gpu.module @structured {
  gpu.func @entry(%p: i1) kernel {
    // expected-error @below {{failed to legalize operation 'scf.if'}}
    scf.if %p {
      gpu.barrier
    }
    gpu.return
  }
}
