// RUN: split-file %s %t
// RUN: meshattn-opt %t/forward.mlir --exec-generate-tiles -o %t/forward
// RUN: meshattn-opt %t/backward.mlir --exec-generate-tiles -o %t/backward
// DEFINE: %{says} = 2>&1 | FileCheck %s --check-prefix

// A schedule refuses a program that is not what its work describes.
// RUN: sed '/tile.store/d' %t/forward | not meshattn-opt --tile-schedule %{says}=FORWARD
// RUN: sed 's/head_size = 16,/head_size = 32,/' %t/forward | not meshattn-opt --tile-schedule %{says}=FORWARD
// RUN: sed 's/stored = f16/stored = i8/' %t/forward | not meshattn-opt --tile-schedule %{says}=FORWARD
// RUN: sed 's/traits = /&Accumulates | /' %t/forward | not meshattn-opt --tile-schedule=target=sm_80 %{says}=FORWARD
// RUN: sed 's/reduce max/reduce sum/' %t/forward | not meshattn-opt --tile-schedule %{says}=FORWARD
// RUN: sed 's/tile.store/tile.store add/' %t/forward | not meshattn-opt --tile-schedule %{says}=FORWARD
// RUN: sed 's/tile.load %%v/tile.load %%k/' %t/forward | not meshattn-opt --tile-schedule %{says}=FORWARD
// RUN: sed 's/tile.for %%queries/tile.for %%keys/' %t/forward | not meshattn-opt --tile-schedule %{says}=FORWARD
// RUN: sed 's/constant 0.0*e+00/constant 2.0/' %t/forward | not meshattn-opt --tile-schedule %{says}=FORWARD
// FORWARD: error: 'tile.kernel' op does not have the loops, loads and products of the forward pass that its work states
// FORWARD: note: it has grid batch heads{for
// FORWARD: note: its schedule takes grid batch heads{for queries{load q
// RUN: sed '/tile.store.*dq/d' %t/backward | not meshattn-opt --tile-schedule %{says}=BACKWARD
// RUN: sed 's/traits = /&Differentiates | /' %t/forward | not meshattn-opt --tile-schedule=target=sm_80 %{says}=BACKWARD
// RUN: sed 's/ finite//' %t/backward | not meshattn-opt --tile-schedule %{says}=BACKWARD
// RUN: sed 's/tile.store add/tile.store/' %t/backward | not meshattn-opt --tile-schedule %{says}=BACKWARD
// BACKWARD: error: 'tile.kernel' op does not have the loops, loads and products of the backward pass

// RUN: sed 's/%%group/%%readers/g' %t/forward \
// RUN:   | not meshattn-opt --tile-schedule=target=sm_80 --tile-lower=target=sm_80 %{says}=PARAMETER
// PARAMETER: error: 'tile.kernel' op lacks the parameter 'group', which its schedule reads

// Only the layouts that the target states are lowered.
// RUN: meshattn-opt %t/forward --tile-schedule=target=sm_80 -o %t/scheduled
// RUN: not meshattn-opt %t/forward --tile-lower=target=sm_80 %{says}=LAYOUTS
// RUN: meshattn-opt %t/forward --tile-schedule | not meshattn-opt --tile-lower=target=sm_80 %{says}=LAYOUTS
// RUN: sed 's/row_warps = 4/row_warps = 8/g' %t/scheduled | not meshattn-opt --tile-lower=target=sm_80 %{says}=LAYOUTS
// LAYOUTS: error: 'tile.kernel' op does not have the layouts that sm_80 states; run --tile-schedule for that target first

// A scope emits arithmetic on scalars, and no user's function that has not been expanded.
// RUN: not meshattn-opt %t/functions.mlir --exec-generate-tiles --tile-schedule --tile-lower %{says}=PLACE
// PLACE: error: 'tile.apply' op has no place in this target's schedule

// The schedule finds a head's first key before the loop, so that cannot depend on the loop.
// RUN: sed 's/\(tile.load %%k\[\)%%arg0\(.*\)(!tile.ptr, i64,/\1%%step\2(!tile.ptr, i32,/; s/.*tile.load %%k/%%step = arith.extui %%arg4 : i1 to i32 &/' %t/forward \
// RUN:   | not meshattn-opt --tile-schedule --tile-lower %{says}=EARLY
// EARLY: error: the schedule needs this value too early

// RUN: not meshattn-opt %t/forward --tile-schedule=target=tpu %{says}=TARGET
// TARGET: error: unknown target 'tpu'; the targets are cpu, sm_80 and sm_90

// RUN: not meshattn-opt %t/other.mlir --tile-schedule=target=cpu %{says}=WORK
// RUN: not meshattn-opt %t/other.mlir --tile-schedule=target=sm_90 %{says}=WORK
// WORK: error: sort cannot run: no schedule is for its work

// RUN: not meshattn-opt %t/wide.mlir --exec-generate-kernels=target=sm_80 %{says}=WIDE
// WIDE: error: backward_f16_d584_v16 cannot run: a GPU's tiles take keys of size up to 576 and values up to 512

// RUN: meshattn-opt %t/tuned.mlir --exec-generate-tiles -o %t/tuned
// RUN: not meshattn-opt %t/tuned --tile-schedule=target=sm_80 %{says}=PLAIN
// PLAIN: error: kernel forward_f16_d64_v64 has no tuned form on sm_80
// RUN: sed '/tile.kernel/s/keys = 64/columns = 64/' %t/tuned | not meshattn-opt --tile-schedule=target=sm_90 %{says}=NAME
// NAME: error: kernel forward_f16_d64_v64 has no 'columns' to tune, only bit_masks, cluster, heads, keys, overlap, pingpong, queries, query_stages, stages, tanh_cap, threshold
// RUN: sed '/tile.kernel/s/keys = 64/keys = 65/' %t/tuned | not meshattn-opt --tile-schedule=target=sm_90 %{says}=VALUE
// VALUE: error: forward_f16_d64_v64 cannot take this tuning: 'keys' is 65, but must be a multiple of 16

//--- forward.mlir
kernel.forward @k {type = f16, head_size = 16, value_size = 16, finalizes}
//--- backward.mlir
kernel.backward @k {type = f16, head_size = 16, value_size = 16}
//--- functions.mlir
kernel.forward @k {type = f16, head_size = 16, value_size = 16, finalizes} score_mod {
^bb0(%s: f32, %b: i32, %h: i32, %q: i32, %k: i32):
  %less = arith.negf %s : f32
  kernel.yield %less : f32
}
//--- other.mlir
tile.kernel @sort work "sorting" () {}
//--- wide.mlir
kernel.backward @k {type = f16, head_size = 584, value_size = 16}
//--- tuned.mlir
kernel.forward @k {type = f16, head_size = 64, value_size = 64, finalizes, target = "sm_90", tuning = {keys = 64}}
