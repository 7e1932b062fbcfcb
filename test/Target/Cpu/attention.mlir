// RUN: meshattn-opt %s --exec-generate-tiles --tile-schedule='cpu=x86-64-v3' -o %t
// RUN: FileCheck %s --input-file=%t --implicit-check-not='{{\?|tile.convert}}' \
// RUN:   -DDOWN='#tile.lanes<along = rows, count = 8>' -DACROSS='#tile.lanes<along = columns, count = 8>' \
// RUN:   -DROWS='#tile.scratch<form = rows, word = f32>' -DPANELS='#tile.scratch<form = panels, word = f32>'
// RUN: meshattn-opt %t --tile-lower='cpu=x86-64-v3' | FileCheck %s --check-prefix=LOWERED --implicit-check-not=' tile.'

// Queries lie across the lanes, so both products broadcast from rows of K or V.
// CHECK-LABEL: tile.kernel @forward_bf16_d64_v64_causal work
// CHECK:       tile.load %q{{.*}} -> tensor<512x64xbf16, [[PANELS]]>
// CHECK:       tile.load %k{{.*}} -> tensor<192x64xbf16, [[ROWS]]>
// CHECK-NEXT:  tile.dot {{.*}} -> tensor<512x192xf32, [[DOWN]]>
// CHECK:       tile.load %v{{.*}} -> tensor<192x64xbf16, [[ROWS]]>
// CHECK-NEXT:  %[[WEIGHTS:.+]] = tile.convert {{.*}} to tensor<512x192xf32, [[PANELS]]>
// CHECK-NEXT:  tile.dot %[[WEIGHTS]], {{.*}} -> tensor<512x64xf32, [[DOWN]]>
// LOWERED:       llvm.target<{{.*}}chip = "x86-64-v3"
// LOWERED-LABEL: func.func @forward_bf16_d64_v64_causal(
// LOWERED:       llvm.intr.prefetch
// LOWERED:       vector.fma {{.*}} : vector<8xf32>
kernel.forward @forward {type = bf16, head_size = 64, value_size = 64, causal, finalizes}

// A cache goes straight into registers.
// CHECK-LABEL: tile.kernel @decode_bf16_d64_v64_partial_i8 work
// CHECK:       tile.load %q{{.*}} -> tensor<64x64xbf16, [[ROWS]]>
// CHECK:       tile.load %k{{.*}} -> tensor<128x64xi8, [[ACROSS]]>
// CHECK-NEXT:  tile.dot {{.*}} -> tensor<64x128xf32, [[ACROSS]]>
// CHECK:       tile.load %v{{.*}} -> tensor<128x64xi8, [[ACROSS]]>
// CHECK-NEXT:  %[[WEIGHTS:.+]] = tile.convert {{.*}} to tensor<64x128xf32, [[ROWS]]>
// CHECK-NEXT:  tile.dot %[[WEIGHTS]],
// LOWERED-LABEL: func.func @decode_bf16_d64_v64_partial_i8(
// LOWERED:       arith.sitofp {{.*}} : vector<8xi8> to vector<8xf32>
// LOWERED:       vector.fma
kernel.decode @decode {type = bf16, head_size = 64, value_size = 64, quantized}

// Keys lie across the lanes, and then a row's elements. The last three products take their left factors from scratch.
// CHECK-LABEL: tile.kernel @backward_f32_d320_v8 work
// CHECK:       tile.load %k{{.*}} -> tensor<64x320xf32, [[PANELS]]>
// CHECK:       tile.load %q{{.*}} -> tensor<192x320xf32, [[ROWS]]>
// CHECK:       tile.dot {{.*}} -> tensor<192x64xf32, [[ACROSS]]>
// CHECK:       %[[WEIGHTS:.+]] = tile.convert {{.*}} to tensor<192x64xf32, [[PANELS]]>
// CHECK-NEXT:  tile.dot %[[WEIGHTS]] transposed, {{.*}} -> tensor<64x8xf32, [[ACROSS]]>
// CHECK:       %[[GRADS:.+]] = tile.convert {{.*}} to tensor<192x64xf32, [[PANELS]]>
// CHECK-NEXT:  tile.dot %[[GRADS]] transposed, {{.*}} -> tensor<64x320xf32, [[ACROSS]]>
// CHECK:       %[[AGAIN:.+]] = tile.convert {{.*}} to tensor<192x64xf32, [[PANELS]]>
// CHECK-NEXT:  tile.dot %[[AGAIN]], {{.*}} -> tensor<192x320xf32, [[ACROSS]]>
// No two tasks of a phase add to one row.
// LOWERED-LABEL: func.func @backward_f32_d320_v8(
// LOWERED:       vector.fma
// LOWERED-NOT:   atomicrmw
kernel.backward @backward {type = f32, head_size = 320, value_size = 8}
