// RUN: meshattn-opt %s --exec-generate-tiles | meshattn-opt | FileCheck %s

// A transposed factor is loaded the way round that it lies in memory.
// CHECK-LABEL: tile.kernel @matmul_bf16_i8t_f32_batch1
// CHECK-SAME:    work #kernel.matmul<a = bf16, b = i8, out = f32, b_transposed = true, batch_dims = 1>
// CHECK:       tile.grid[%batch0] (%[[BATCH:.*]]: i64)
// CHECK:         %[[A:.*]] = tile.offset %a by %a_offset
// CHECK:         %[[B:.*]] = tile.offset %b by %b_offset
// CHECK:         tile.for %m (%[[ROWS:.*]]: tensor<?x1xi32>)
// CHECK-NEXT:      tile.for %n (%[[COLUMNS:.*]]: tensor<1x?xi32>)
// CHECK-NEXT:        %[[ZEROS:.*]] = tile.splat
// CHECK-NEXT:        %[[SUMS:.*]] = tile.for %k from %[[ZEROS]] {{.*}} (%[[STEPS:.*]]: tensor<1x?xi32>, %[[SUM:.*]]: tensor<?x?xf32>)
// CHECK-NEXT:          %[[LEFT:.*]] = tile.load %[[A]][%[[BATCH]] * %a_batch0_stride, %[[ROWS]] * %a_m_stride, %[[STEPS]] * %a_k_stride]
// CHECK-NEXT:          %[[RIGHT:.*]] = tile.load %[[B]][%[[BATCH]] * %b_batch0_stride, %[[COLUMNS]] * %b_n_stride, %[[STEPS]] * %b_k_stride]
// CHECK-NEXT:          tile.dot %[[LEFT]], %[[RIGHT]] transposed into %[[SUM]]
// CHECK:             tile.store %[[SUMS]] as f32, %out[%[[BATCH]] * %out_batch0_stride, %[[ROWS]] * %out_m_stride, %[[COLUMNS]] * %out_n_stride]
kernel.matmul @batched {a_type = bf16, b_type = i8, type = f32, b_transposed, batch_dims = 1}

// Two more points have the rows in no group, and no depth.
// CHECK-LABEL: tile.kernel @matmul_bf16_bf16_bf16_grouped_m
// CHECK:       %[[POINTS:.*]] = arith.addi %groups, %c2_i64
// CHECK:       tile.grid[%[[POINTS]]] (%[[POINT:.*]]: i64)
// CHECK:         %[[GROUP:.*]] = arith.subi %[[POINT]], %c1_i64
// CHECK:         tile.read %offsets
// CHECK:         %[[FIRST:.*]] = arith.select {{.*}}, %c0_i64
// CHECK:         tile.read %offsets
// CHECK:         %[[DEPTH:.*]] = arith.select {{.*}}, %k, %c0_i64
// CHECK:         tile.for %[[DEPTH]] from
// CHECK-NEXT:      tile.load {{.*}}[%[[FIRST]] * %a_m_stride,
// CHECK-NEXT:      tile.load {{.*}}[%[[GROUP]] * %group_stride,
// CHECK:         tile.store {{.*}} %out[%[[FIRST]] * %out_m_stride,
kernel.matmul @rows {a_type = bf16, b_type = bf16, type = bf16, grouped = #kernel.grouped<m>}

// CHECK-LABEL: tile.kernel @matmul_f32t_f32_f32_grouped_k
// CHECK:       tile.grid[%groups] (%[[GROUP:.*]]: i64)
// CHECK:         tile.read %offsets[%[[GROUP]]]
// CHECK:         %[[FIRST:.*]] = arith.minsi {{.*}}, %k
// CHECK:         tile.load {{.*}}[%[[FIRST]] * %a_k_stride,
// CHECK-NEXT:    tile.load {{.*}}[%[[FIRST]] * %b_k_stride,
// CHECK-NEXT:    tile.dot %{{[0-9]+}} transposed,
// CHECK:         tile.store {{.*}} %out[%[[GROUP]] * %group_stride,
kernel.matmul @depth {a_type = f32, b_type = f32, type = f32, a_transposed, grouped = #kernel.grouped<k>}
