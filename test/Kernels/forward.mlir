// RUN: meshattn-opt %s --exec-generate-tiles | meshattn-opt | FileCheck %s

// The example's program is one short text for all targets, with no layout in it.
// DEFINE: %{tiles} = meshattn-compile %examples/causal_gqa.mlir --emit=tiles
// DEFINE: %{forward} = sed -n -e 's/ attributes {tuning[^}]*}}//' -e '/^  tile.kernel @forward/,/^  }/p'
// RUN: %{tiles} --target=cpu | %{forward} > %t
// RUN: %{tiles} --target=sm_80 | %{forward} | diff - %t
// RUN: %{tiles} --target=sm_90 | %{forward} | diff - %t
// RUN: sed -n 300p %t | count 0
// RUN: FileCheck %s --check-prefix=EXAMPLE --input-file=%t --implicit-check-not='#tile.'
// EXAMPLE: tile.kernel @forward_bf16_d64_v64_causal work

// CHECK-LABEL: tile.kernel @forward_bf16_d64_v32_causal work
// CHECK-SAME:    #kernel.attention<type = bf16, head_size = 64, value_size = 32, stored = bf16, traits = Finalizes | Triangular>
// CHECK:       tile.grid[%batch, %heads] (%[[B:.+]]: i64, %[[H:.+]]: i64)
// CHECK:         %[[QUERIES:.+]] = tile.tokens %q_tags, %q_bounds
// CHECK:         %[[KEYS:.+]] = tile.tokens %kv_tags, %kv_bounds
// CHECK:         tile.for %queries (%[[ROWS:.+]]: tensor<?x1xi32>)
// CHECK:           %[[Q:.+]] = tile.load %q[%[[B]] * %q_batch_stride, %[[H]] * %q_head_stride, %[[ROWS]] * %q_token_stride] {{.*}} -> tensor<?x64xbf16>
// CHECK:           %[[LAST:.+]]:3 = tile.for_visible %[[KEYS]] to %[[QUERIES]][%[[ROWS]] :
// CHECK:           } do (%[[COLUMNS:.+]]: tensor<1x?xi32>, %[[FULL:.+]]: i1, %[[ACC:.+]]: tensor<?x32xf32>, %[[MAX:.+]]: tensor<?x1xf32>, %[[SUM:.+]]: tensor<?x1xf32>)
// CHECK-NEXT:        %[[K:.+]] = tile.load %k[{{.*}}, %[[COLUMNS]] * %k_token_stride]
// CHECK-NEXT:        %[[PRODUCTS:.+]] = tile.dot %[[Q]], %[[K]] transposed
// A full tile evaluates no mask.
// CHECK-NEXT:        %[[SCORES:.+]] = scf.if %[[FULL]]
// CHECK-NEXT:          scf.yield %[[PRODUCTS]]
// CHECK:               tile.tag position %[[KEYS]][%[[COLUMNS]]]
// CHECK:             %[[PEAKS:.+]] = tile.reduce max %[[SCORES]]
// CHECK-NEXT:        %[[RAISED:.+]] = tile.map %[[PEAKS]], %[[MAX]]
// CHECK:             %[[DECAY:.+]] = tile.map %[[MAX]], %[[RAISED]]
// CHECK:             %[[WEIGHTS:.+]] = tile.map %[[SCORES]], %[[RAISED]]
// CHECK-NEXT:          tile.exp {{.*}} times {{.*}} fused
// CHECK:             %[[ADDED:.+]] = tile.reduce sum %[[WEIGHTS]] into %[[SUM]] by %[[DECAY]]
// CHECK-NEXT:        %[[V:.+]] = tile.load %v[{{.*}}, %[[COLUMNS]] * %v_token_stride] {{.*}} -> tensor<?x32xbf16>
// CHECK-NEXT:        %[[MIXED:.+]] = tile.dot %[[WEIGHTS]], %[[V]] into %[[ACC]] by %[[DECAY]] unless_hidden %[[SCORES]]
// CHECK-NEXT:        tile.yield %[[MIXED]], %[[RAISED]], %[[ADDED]]
// CHECK:           tile.write %{{.+}}, %lse[
// CHECK-NEXT:      %[[OUT:.+]] = tile.map %[[LAST]]#0,
// CHECK:           tile.store %[[OUT]] as bf16, %out[
kernel.forward @plain {type = bf16, head_size = 64, value_size = 32, causal, finalizes}

// A middle step of a ring starts from a partial and leaves one.
// CHECK-LABEL: tile.kernel @forward_f32_d8_v8_resumed_partial work
// CHECK:       %[[ACC:.+]] = tile.load %acc[
// CHECK:       %[[MAX:.+]] = tile.read %max[
// CHECK:       %[[SUM:.+]] = tile.read %sum[
// CHECK:       %[[LAST:.+]]:3 = tile.for_visible {{.*}} from %[[ACC]], %[[MAX]], %[[SUM]]
// CHECK-NOT:   tile.log
// CHECK:       tile.store %[[LAST]]#0 as f32, %acc[
kernel.forward @step {type = f32, head_size = 8, value_size = 8, accumulates}

// A user's functions are still regions. Only a partial tile asks the mask's.
// CHECK-LABEL: tile.kernel @forward_f16_d8_v8_mask_mod_{{.+}}_score_mod_
// CHECK:       } do (%{{.+}}: tensor<1x?xi32>, %[[FULL:.+]]: i1,
// CHECK:       tile.apply {{.*}} to (%[[S:.+]]: f32,
// CHECK-NEXT:    %[[BENT:.+]] = math.sin %[[S]]
// CHECK-NEXT:    tile.yield %[[BENT]]
// CHECK:       scf.if %[[FULL]]
// CHECK:       } else {
// CHECK:         tile.apply {{.*}} to (%{{.+}}: i32, %[[H:.+]]: i32, %[[Q:.+]]: i32, %[[K:.+]]: i32)
// CHECK-NEXT:      %[[REST:.+]] = arith.remui %[[K]], %[[Q]]
// CHECK-NEXT:      arith.cmpi ne, %[[REST]], %[[H]]
// CHECK:       tile.reduce max
kernel.forward @functions {type = f16, head_size = 8, value_size = 8, finalizes} score_mod {
^bb0(%s: f32, %b: i32, %h: i32, %q: i32, %k: i32):
  %bent = math.sin %s : f32
  kernel.yield %bent : f32
} mask_mod {
^bb0(%b: i32, %h: i32, %q: i32, %k: i32):
  %rest = arith.remui %k, %q : i32
  %visible = arith.cmpi ne, %rest, %h : i32
  kernel.yield %visible : i1
}
