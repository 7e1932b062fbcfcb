// Linking a CPU kernel leaves the process's command-line options as they were.
// RUN: rm -f %t.mattn
// RUN: meshattn-compile %examples/causal_gqa.mlir --explain -o %t.mattn | FileCheck %s
// RUN: FileCheck %s --check-prefix=FILE < %t.mattn

// CHECK: 4 devices
// FILE: MESHATTN

// RUN: cp %examples/causal_gqa.mlir %t.mlir
// RUN: not meshattn-compile %t.mlir -o %t.mlir 2>&1 | FileCheck %s --check-prefix=SOURCE
// SOURCE: -o names the program itself

// RUN: ln -sf %t.mattn %t.link
// RUN: meshattn-compile %t.mlir --emit=partitioned -o %t.link
// RUN: FileCheck %s --check-prefix=LINK < %t.mattn
// LINK: spmd.per_device
