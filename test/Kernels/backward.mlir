// RUN: meshattn-opt %s --exec-generate-tiles | meshattn-opt | FileCheck %s

// Keys stay, and the queries of each head in their group pass.
// CHECK-LABEL: tile.kernel @backward_bf16_d64_v32_causal work
// CHECK-SAME:    traits = Differentiates | Triangular>
// CHECK:       tile.grid[%batch, %kv_heads]
// CHECK:         %[[QUERIES:.+]] = tile.tokens %q_tags, %q_bounds
// CHECK:         %[[KEYS:.+]] = tile.tokens %kv_tags, %kv_bounds
// CHECK:         tile.for %keys (%[[COLUMNS:.+]]: tensor<1x?xi32>)
// CHECK-NEXT:      %[[K:.+]] = tile.load %k[{{.*}}, %[[COLUMNS]] * %k_token_stride] finite
// CHECK-NEXT:      %[[V:.+]] = tile.load %v[{{.*}}, %[[COLUMNS]] * %v_token_stride] finite
// CHECK:           %[[SUMS:.+]]:2 = scf.for %[[H:[a-z0-9]+]] =
// CHECK-NEXT:        tile.for_visible %[[QUERIES]] to %[[KEYS]][%[[COLUMNS]] :
// CHECK:             } do (%[[ROWS:.+]]: tensor<?x1xi32>, %{{.+}}: i1, %[[DK:.+]]: tensor<?x64xf32>, %[[DV:.+]]: tensor<?x32xf32>)
// CHECK:               %[[LSE:.+]] = tile.read %lse[
// CHECK:               %[[TERMS:.+]]:4 = tile.map %[[LSE]],
// CHECK:               %[[Q:.+]] = tile.load %q[{{.*}}, %[[H]] * %q_head_stride, %[[ROWS]] * %q_token_stride] where %[[TERMS]]#2
// CHECK-NEXT:          %[[DOUT:.+]] = tile.load %dout[{{.*}}] where %[[TERMS]]#2
// CHECK-NEXT:          %[[PRODUCTS:.+]] = tile.dot %[[Q]], %[[K]] transposed
// One FMA scales a product, changes its base and subtracts the log-sum-exp.
// CHECK-NEXT:          tile.map %[[PRODUCTS]], %[[TERMS]]#0
// CHECK:                 math.fma
// CHECK:                 tile.exp2 %{{.+}} times 1.000000e+00
// CHECK:               tile.dot %[[DOUT]], %[[V]] transposed
// CHECK-NEXT:          tile.map %[[WEIGHTS:[a-z0-9]+]], {{.*}}%[[TERMS]]#1
// CHECK:               %[[NEW_DV:.+]] = tile.dot %[[WEIGHTS]] transposed, %[[DOUT]] into %[[DV]]
// CHECK-NEXT:          %[[NEW_DK:.+]] = tile.dot %[[GRADS:.+]] transposed, %[[Q]] into %[[DK]]
// CHECK:               tile.dot %[[GRADS]], %[[K]] :
// CHECK:               tile.store add %{{.+}} as f32, %dq[{{.*}}] where %[[TERMS]]#3
// CHECK-NEXT:          tile.yield %[[NEW_DK]], %[[NEW_DV]]
// CHECK:           %[[SCALED:.+]] = tile.map %[[SUMS]]#0
// CHECK:           tile.store add %[[SCALED]] as f32, %dk[
// CHECK:           tile.store add %[[SUMS]]#1 as f32, %dv[
kernel.backward @plain {type = bf16, head_size = 64, value_size = 32, causal}

// CHECK-LABEL: tile.kernel @backward_f16_d8_v8_rounded work
// CHECK:       tile.store %{{.+}} as f16, %dk[
// CHECK:       tile.store %{{.+}} as f16, %dv[
kernel.backward @rounds {type = f16, head_size = 8, value_size = 8, writes = f16}

// A score function is still a region, and gives its derivative too.
// CHECK-LABEL: tile.kernel @backward_f32_d8_v8_bias_f32_alibi_score_mod_
// CHECK:       %{{.+}}:2 = tile.apply {{.*}} to (%[[S:.+]]: f32,
// CHECK-NEXT:    math.sin %[[S]]
// CHECK-NEXT:    math.cos %[[S]]
// CHECK:       tile.add %{{.+}}, %dbias[{{.*}}] contended %{{[0-9]+}}
// CHECK:       tile.reduce sum {{.*}} -> tensor<1x?xf32>
// CHECK:       tile.add %{{.+}}, %dslopes[{{.*}}] contended %false
kernel.backward @terms {type = f32, head_size = 8, value_size = 8,
                        bias = f32, bias_grad, alibi, alibi_grad} score_mod {
^bb0(%s: f32, %b: i32, %h: i32, %q: i32, %k: i32):
  %bent = math.sin %s : f32
  kernel.yield %bent : f32
}
