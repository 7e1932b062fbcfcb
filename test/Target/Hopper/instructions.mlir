// RUN: meshattn-compile %examples/causal_gqa.mlir --target=sm_90 --grad --emit=kernels > %t
// RUN: FileCheck %s --check-prefix=FORWARD < %t
// RUN: FileCheck %s --check-prefix=BACKWARD < %t
// RUN: meshattn-compile %examples/causal_gqa.mlir --target=sm_90 --grad --emit=ptx \
// RUN:   | FileCheck %s --check-prefix=PTX \
// RUN:     --implicit-check-not="{{cvta\.(to\.)?shared|membar|fence\.(sc|acq|rel)|prefetch\.tensormap}}"

// FORWARD-LABEL: gpu.func @forward_bf16_d64_v64_causal{{.*}}_sm90
// FORWARD:       nvvm.mbarrier.init
// FORWARD:       nvvm.fence.mbarrier.init
// FORWARD-NEXT:  }
// FORWARD-NEXT:  gpu.barrier
// FORWARD:       nvvm.setmaxregister decrease
// FORWARD:       nvvm.prefetch tensormap
// FORWARD:       nvvm.mbarrier.try_wait
// FORWARD:       nvvm.mbarrier.expect_tx
// FORWARD:       nvvm.cp.async.bulk.tensor.shared.cluster.global

// The lanes meet before one of them arrives for all.
// FORWARD:       nvvm.bar.warp.sync
// FORWARD-NEXT:  %[[ELECTED:.*]] = nvvm.elect.sync
// FORWARD-NEXT:  scf.if %[[ELECTED]] {
// FORWARD-NEXT:    nvvm.mbarrier.arrive

// FORWARD:       nvvm.cp.async.bulk.tensor.global.shared.cta
// FORWARD-NEXT:  nvvm.cp.async.bulk.commit.group
// FORWARD:       nvvm.cp.async.bulk.wait_group 0 {read}
// FORWARD:       nvvm.setmaxregister increase
// FORWARD:       nvvm.barrier id
// FORWARD:       nvvm.stmatrix
// FORWARD:       nvvm.fence.proxy
// FORWARD:       gpu.return

// BACKWARD-LABEL: gpu.func @backward_bf16_d64_v64_causal{{.*}}_sm90
// BACKWARD:       nvvm.cp.async.bulk.tensor.reduce {{.*}}<add>

// LLVM adds no fence and no generic address, and prefetches each map once.
// PTX:       .version 8.1
// PTX-NEXT:  .target sm_90a
// PTX:       prefetch.param.tensormap
