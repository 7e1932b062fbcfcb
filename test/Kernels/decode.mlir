// RUN: meshattn-opt %s --exec-generate-tiles | meshattn-opt | FileCheck %s

// It is the forward program on one split of the keys. A row is a query of one of a KV head's heads.
// CHECK-LABEL: tile.kernel @decode_bf16_d64_v64_causal_partial work
// CHECK-SAME:    traits = Decodes | Triangular>
// CHECK:       tile.grid[%batch, %splits, %kv_heads] (%[[B:.+]]: i64, %[[SPLIT:.+]]: i64, %[[KV_HEAD:.+]]: i64)
// CHECK:         tile.for %{{.+}} (%[[ROWS:.+]]: tensor<?x1xi32>)
// CHECK-NEXT:      %[[ROW:.+]]:2 = tile.map %[[ROWS]]
// CHECK:           %[[Q:.+]] = tile.load %q[%[[B]] * %q_batch_stride, %[[ROW]]#1 * %q_head_stride, %[[ROW]]#0 * %q_token_stride]
// CHECK:           %[[LAST:.+]]:3 = tile.for_visible %{{.+}} part %[[SPLIT]] of %splits to %{{.+}}[%[[ROW]]#0 :
// CHECK:             %[[K:.+]] = tile.load %k[{{.*}}%[[KV_HEAD]] * %k_head_stride,
// CHECK-NEXT:        tile.dot %[[Q]], %[[K]] transposed
// CHECK:           tile.write %[[LAST]]#1, %max[
// CHECK:           tile.store %[[LAST]]#0 as f32, %acc[
kernel.decode @plain {type = bf16, head_size = 64, value_size = 64, causal}

// Rows stay int8. Their scales multiply the products and the weights, and are at the same slots.
// CHECK-LABEL: tile.kernel @decode_f16_d64_v32_partial_i8_paged work
// CHECK-SAME:    stored = i8
// CHECK:       %[[ENTRIES:.+]] = tile.read %pages[
// CHECK-NEXT:  %[[PAGES:.+]] = tile.map %[[ENTRIES]]
// CHECK:       %[[K:.+]] = tile.load %k[{{.*}}, %[[PAGES]] * %k_batch_stride, %[[SLOTS:.+]] * %k_token_stride] {{.*}} -> tensor<?x64xi8>
// CHECK-NEXT:  %[[PRODUCTS:.+]] = tile.dot %{{.+}}, %[[K]] transposed
// CHECK-NEXT:  %[[K_SCALES:.+]] = tile.read %k_scales[{{.*}}, %[[PAGES]] * %scale_batch_stride, %[[SLOTS]] * %scale_token_stride]
// CHECK-NEXT:  tile.map %[[PRODUCTS]], %[[K_SCALES]]
// CHECK:       tile.reduce sum %[[WEIGHTS:[a-z0-9]+]] into
// CHECK-NEXT:  %[[V_SCALES:.+]] = tile.read %v_scales[{{.*}}, %[[PAGES]] * %scale_batch_stride, %[[SLOTS]] * %scale_token_stride]
// CHECK-NEXT:  %[[SCALED:.+]] = tile.map %[[WEIGHTS]], %[[V_SCALES]]
// CHECK:       %[[V:.+]] = tile.load %v[{{.*}} -> tensor<?x32xi8>
// CHECK-NEXT:  tile.dot %[[SCALED]], %[[V]] into
kernel.decode @pages {type = f16, head_size = 64, value_size = 32, quantized, paged}

// CHECK-LABEL: tile.kernel @decode_f32_d8_v8_partial_strided work
// CHECK:       tile.load %k[{{.*}}] step %
// CHECK:       tile.load %v[{{.*}}] step %
kernel.decode @strided {type = f32, head_size = 8, value_size = 8, strided}
