// RUN: meshattn-opt %s | meshattn-opt | FileCheck %s
// RUN: meshattn-opt %s --emit-bytecode | meshattn-opt | FileCheck %s

// CHECK: kernel.bounds @bounds{{$}}
kernel.bounds @bounds
// CHECK: kernel.tags @tags {lengths = #kernel.side<queries>, positions}
kernel.tags @tags {positions, lengths = #kernel.side<queries>}
// CHECK: kernel.counted_tags @counted_tags {segments}
kernel.counted_tags @counted_tags {segments}
// CHECK: kernel.check_pages @check_pages{{$}}
kernel.check_pages @check_pages
// CHECK: kernel.combine @combine {reduction = #kernel.reduction<max>, type = i1}
kernel.combine @combine {type = i1, reduction = #kernel.reduction<max>}
// CHECK: kernel.matmul @grouped {{.*}} grouped = #kernel.grouped<k>
kernel.matmul @grouped {a_type = f32, b_type = f32, type = f16, grouped = #kernel.grouped<k>}
kernel.matmul @batched {a_type = bf16, b_type = i8, type = f32, b_transposed, few_rows, batch_dims = 32}

// Only a backward kernel needs its score function to have a derivative.
// CHECK:      kernel.forward @forward {{.*}} score_mod {
// CHECK:        math.copysign
// CHECK:      } mask_mod {
// CHECK-NEXT: ^bb0(%{{.*}}: i32, %{{.*}}: i32, %[[Q:.*]]: i32, %[[K:.*]]: i32):
// CHECK-NEXT:   %[[VISIBLE:.*]] = arith.cmpi sge, %[[Q]], %[[K]]
// CHECK-NEXT:   kernel.yield %[[VISIBLE]] : i1
kernel.forward @forward {type = f16, head_size = 256, value_size = 1, causal, accumulates, finalizes,
                         window, softcap, sinks, bias = bf16, mask} score_mod {
^bb0(%s: f32, %b: i32, %h: i32, %q: i32, %k: i32):
  %signed = math.copysign %s, %s : f32
  kernel.yield %signed : f32
} mask_mod {
^bb0(%b: i32, %h: i32, %q: i32, %k: i32):
  %visible = arith.cmpi sge, %q, %k : i32
  kernel.yield %visible : i1
}
kernel.backward @backward {type = bf16, head_size = 256, value_size = 1, causal, window, softcap, alibi,
                           bias = f16, mask, dropout, deterministic, dlse, bias_grad, alibi_grad}

// These take any head size.
kernel.forward @wide {type = f16, head_size = 257, value_size = 1000, causal}
kernel.large_row_grads @keys {type = f16, head_size = 257, value_size = 1000, sinks, every_row}
kernel.decode @decode {type = bf16, head_size = 576, value_size = 512, quantized, paged}

// CHECK: kernel.map @fill {kept = 1 : i64, type = f16} function {
kernel.map @fill {type = f16, kept = 1} function {
  %zero = arith.constant 0.0 : f16
  kernel.yield %zero : f16
}

// The reference pages take their examples from here.
kernel.add_rows @add_rows {ids = i64, type = f16}
kernel.admit @admit
kernel.advance @advance
kernel.append @append {type = f16}
kernel.bias_grad @bias_grad {type = bf16, head_size = 64, value_size = 32, sinks, alibi, bias = bf16, deterministic}
kernel.column_reduce @column_reduce {type = bf16, kept = 2, reduced = 1, split, scatters, access = "sbip", reduction = #kernel.reduction<sum>} function {
^bb0(%x: f32, %y: f32, %i: i64, %p: i64):
  %z = arith.mulf %x, %y : f32
  kernel.yield %z : f32
}
kernel.constant @constant {value = dense<[1, 2, 3]> : tensor<3xi32>}
kernel.count_choices @count_choices
kernel.delta @delta {type = f32}
kernel.fold @fold
kernel.head_sums @head_sums
kernel.list_runs @list_runs
kernel.lookup @lookup {ids = i32, unit = 8}
kernel.merge @merge {type = bf16}
kernel.needs @needs {causal, window} mask_mod {
^bb0(%b: i32, %h: i32, %q: i32, %k: i32):
  %visible = arith.cmpi ne, %q, %k : i32
  kernel.yield %visible : i1
}
kernel.pack @pack {unit = 4}
kernel.partial_pack @partial_pack
kernel.pick @pick {unit = 16}
kernel.place_choices @place_choices
kernel.reorder @reorder {unit = 4, back}
kernel.row_reduce @row_reduce {type = f32, kept = 1, reduced = 2, access = "cbop", reduction = #kernel.reduction<max>} function {
^bb0(%x: f32, %y: f32, %i: i64, %p: i64):
  %z = arith.mulf %x, %y : f32
  kernel.yield %z : f32
}
kernel.rows @rows {kept = 1, access = "c", stages = "sE"} stage0 {
^bb0(%x: f32):
  kernel.yield %x : f32
} stage1 {
^bb0(%x: f32, %sum: f32):
  %share = arith.divf %x, %sum : f32
  kernel.yield %share : f32
}
kernel.row_totals @row_totals {type = bf16, head_size = 64, value_size = 32, sinks, dlse}
kernel.spread @spread {unit = 2}
kernel.sum_rows @sum_rows {type = bf16}
kernel.top_k @top_k
kernel.unpack @unpack {unit = 16}
kernel.unpick @unpick
kernel.add_partial @add_partial {statistics}
kernel.cut_requests @cut_requests
kernel.find_slots @find_slots
kernel.list_batch @list_batch {type = bf16, head_size = 64, value_size = 32, listed, back, side = #kernel.side<keys>}
kernel.list_keys @list_keys {lengths}
kernel.list_mask @list_mask
kernel.check_lists @check_lists
kernel.listed_grads @listed_grads {type = bf16, head_size = 64, value_size = 32, listed, side = #kernel.side<queries>}
kernel.capture_grad @capture_grad {type = f32, head_size = 64, value_size = 32, capture_grads = array<i64: 0>} score_mod {
^bb0(%score: f32, %b: i32, %h: i32, %pq: i32, %pk: i32):
  %factor = kernel.captured 0[%h] of f16 : (i32) -> f32
  %scaled = arith.mulf %score, %factor : f32
  kernel.yield %scaled : f32
}
kernel.frame_cells @frame_cells {kv_tags}
kernel.mark_cells @mark_cells {causal, mask}
kernel.sum_cells @sum_cells
