// RUN: meshattn-compile %examples/causal_gqa.mlir --explain | FileCheck %s
// RUN: meshattn-compile %examples/causal_gqa.mlir --explain=json | FileCheck %s --check-prefix=JSON

// CHECK: 4 devices: cp=2 x tp=2
// CHECK: queries over cp, keys over cp, heads over tp
// CHECK: candidate order sends workspace imbalance predicted verdict
// CHECK: all_gather contiguous 512.0 KiB {{.*}} 1.500 {{.*}} ms unbalanced
// CHECK: 1.000 {{.*}} ms chosen
// CHECK: each device sends 1.5 MiB

// JSON: {{^}}  "bytes_sent": 1572864
// JSON: "devices": 4

// What --emit=partitioned prints is a program that compiles.
// RUN: meshattn-compile %examples/causal_gqa.mlir --emit=partitioned -o %t.mlir
// RUN: meshattn-compile %t.mlir --explain=json | FileCheck %s --check-prefix=JSON
