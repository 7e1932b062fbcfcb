// RUN: meshattn-opt %s --attn-expand-moe | meshattn-opt | FileCheck %s --check-prefix=EXPAND
// RUN: meshattn-opt %s --meshattn-partition | meshattn-opt | FileCheck %s
// RUN: meshattn-opt %s --meshattn-partition --convert-attn-to-exec | FileCheck %s --check-prefix=LAUNCH

spmd.mesh @mesh = <["cp"=2, "ep"=4, "tp"=2]>
#tokens = #spmd.sharding<@mesh, [{}, {"cp", "ep"}, {}]>
#experts = #spmd.sharding<@mesh, [{"ep"}, {}, {}]>
#inward = #spmd.sharding<@mesh, [{"ep"}, {}, {"tp"}]>
#outward = #spmd.sharding<@mesh, [{"ep"}, {"tp"}, {}]>
!x = tensor<1x256x16xf16>
!router = tensor<16x8xf32>
!gate = tensor<8x16x48xf16>
!down = tensor<8x48x16xf16>

// EXPAND-LABEL: @limited
// EXPAND: %[[IDS:.*]] = attn.top_k %{{.*}} : tensor<1x256x8xf32> -> tensor<1x256x2xi32>
// EXPAND: %[[KEPT:.*]] = attn.admit %[[IDS]] {capacity = 10 : i64, experts = 8 : i64, run = 32 : i64}
// EXPAND: attn.experts %{{.*}}, %[[KEPT]], {{.*}} {capacity = 10 : i64, run = 32 : i64}

// Each device holds one run, so it admits by itself. It has 10 slots for each
// of the 8 experts, and nothing crosses "cp".
// CHECK-LABEL: @limited
// CHECK-NOT:  spmd.all_
// CHECK:      attn.admit {{.*}} : tensor<1x32x2xi32>
// CHECK:      attn.sort_choices {{.*}} padded} : tensor<32x2xi32> -> tensor<5xi32>, tensor<80xi32>
// CHECK:      spmd.all_to_all %{{.*}} over <@mesh, ["ep"]> {{.*}} -> tensor<80xi32>
// CHECK:      attn.sort_choices {{.*}} : tensor<80x1xi32> -> tensor<3xi32>, tensor<80xi32>
// CHECK:      spmd.all_to_all %{{.*}} over <@mesh, ["ep"]> {{.*}} -> tensor<80x16xf16>
// CHECK-COUNT-3: attn.grouped_matmul {{.*}} {expected_rows = 64 : i64}
// CHECK:      %[[BACK:.*]] = spmd.all_to_all %{{.*}} over <@mesh, ["ep"]> {{.*}} -> tensor<80x16xf16>
// CHECK:      attn.sum_rows %[[BACK]], {{.*}} -> tensor<32x16xf16>
// CHECK-NOT:  spmd.all_

// LAUNCH-LABEL: func.func @limited
// LAUNCH: exec.launch "attn.top_k" @top_k
// LAUNCH: exec.launch "attn.admit" @admit
// LAUNCH: exec.launch "attn.sort_choices" @count_choices
// LAUNCH: exec.launch "attn.sort_choices" @place_choices {{.*}}bucket_rows = 20
// LAUNCH: exec.launch "attn.grouped_matmul" @matmul_f16_f16_f16_grouped_m {{.*}}group_stride = 768
// LAUNCH: exec.launch "attn.sum_rows" @sum_rows_f16
func.func @limited(%x: !x {spmd.sharding = #tokens}, %router: !router,
                   %gate: !gate {spmd.sharding = #experts}, %up: !gate, %down: !down) -> !x {
  %out, %loss = attn.moe %x, %router, %gate, %up, %down {capacity_factor = 1.25, capacity_groups = 8}
      : !x, !router, !gate, !gate, !down -> !x, tensor<f32>
  return %out : !x
}

// A capacity of all the tokens is no limit.
// EXPAND-LABEL: @dropless
// EXPAND-NOT: attn.admit

// All-to-all would need room for both choices of a token on each device.
// CHECK-LABEL: @dropless
// CHECK:      spmd.all_gather %{{.*}} over <@mesh, ["ep"]> dim 0 : tensor<32x2xi32>
// CHECK:      spmd.all_gather %{{.*}} over <@mesh, ["ep"]> dim 0 : tensor<32x16xf16>
// CHECK:      attn.grouped_matmul {{.*}} : tensor<256x16xf16>, tensor<2x16x24xf16>, tensor<3xi32>
// CHECK:      spmd.reduce_scatter <sum> %{{.*}} over <@mesh, ["ep"]> dim 0 : tensor<128x16xf16>
// CHECK:      spmd.all_reduce <sum> %{{.*}} over <@mesh, ["tp"]> : tensor<1x32x16xf16>
func.func @dropless(%x: !x {spmd.sharding = #tokens}, %router: !router,
                    %gate: !gate {spmd.sharding = #inward}, %up: !gate {spmd.sharding = #inward},
                    %down: !down {spmd.sharding = #outward}) -> !x {
  %out, %loss = attn.moe %x, %router, %gate, %up, %down {capacity_factor = 4.0}
      : !x, !router, !gate, !gate, !down -> !x, tensor<f32>
  return %out : !x
}

// Every device has the token, and one sum joins experts and hidden units.
// CHECK-LABEL: @decode
// CHECK-NOT:  spmd.all_
// CHECK:      spmd.all_reduce <sum> %{{.*}} over <@mesh, ["ep", "tp"]>
// CHECK-NOT:  spmd.all_
// LAUNCH-LABEL: func.func @decode
// LAUNCH-COUNT-3: @matmul_f16_i8_f32_few_grouped_m
func.func @decode(%x: tensor<1x1x16xf16>, %router: !router,
                  %gate: tensor<8x16x48xi8> {spmd.sharding = #inward},
                  %up: tensor<8x16x48xi8>, %down: tensor<8x48x16xi8>,
                  %hidden: tensor<8x48xf32>, %width: tensor<8x16xf32>) -> tensor<1x1x16xf16> {
  %out, %loss = attn.moe %x, %router, %gate, %up, %down
      scales(%hidden, %hidden, %width : tensor<8x48xf32>, tensor<8x48xf32>, tensor<8x16xf32>)
      : tensor<1x1x16xf16>, !router, tensor<8x16x48xi8>, tensor<8x16x48xi8>, tensor<8x48x16xi8>
      -> tensor<1x1x16xf16>, tensor<f32>
  return %out : tensor<1x1x16xf16>
}
