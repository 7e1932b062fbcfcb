// RUN: meshattn-opt %s --meshattn-partition --meshattn-lower | meshattn-opt | FileCheck %s

spmd.mesh @mesh = <["cp"=16]>
#tokens = #spmd.sharding<@mesh, [{}, {"cp" zigzag}, {}, {}]>
!t = tensor<1x256x1x16xf32>

// Two buffers alternate, and each transfer is waited for only after a kernel.
// CHECK:      exec.collective permute %arg0 into %[[A:[^ ]*]] {{.*}} {event = [[FIRST:[0-9]+]]
// CHECK:      exec.launch "attn.partial_attention" {{.*}} k = %arg0
// CHECK:      exec.wait [[FIRST]]
// CHECK:      scf.for
// CHECK:        exec.collective permute %[[A]] into %[[B:[^ ]*]] {{.*}} {event = [[SECOND:[0-9]+]]
// CHECK:        exec.launch "attn.partial_attention" {{.*}} k = %[[A]]
// CHECK-NOT:    exec.collective
// CHECK:        exec.wait [[SECOND]]
// CHECK:        exec.collective permute %[[B]] into %[[A]] {{.*}} {event = [[THIRD:[0-9]+]]
// CHECK:        exec.launch "attn.partial_attention" {{.*}} k = %[[B]]
// CHECK-NEXT:   exec.wait [[THIRD]]
// CHECK-NOT:  exec.copy
func.func @main(%x: !t {spmd.sharding = #tokens}, %v: !t {spmd.sharding = #tokens}) -> !t {
  %out, %lse = attn.attention %x, %x, %v {causal, strategy = "ring"} : !t, !t, !t -> !t, tensor<1x1x256xf32>
  return %out : !t
}
