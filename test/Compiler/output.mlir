// Linking a CPU kernel leaves the process's command-line options as they were.
// RUN: rm -f %t.mattn
// RUN: meshattn-compile %examples/causal_gqa.mlir --explain -o %t.mattn | FileCheck %s
// RUN: FileCheck %s --check-prefix=FILE < %t.mattn

// CHECK: 4 devices
// FILE: MESHATTN
