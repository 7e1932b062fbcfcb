// Each way in which a file can fail to be a tuning table.

// RUN: split-file %s %t
// DEFINE: %{compile} = meshattn-compile %examples/causal_gqa.mlir --target=sm_90 --explain
// DEFINE: %{refuse} = not %{compile} 2>>%t/errors --tuning=%t
// RUN: rm -f %t/errors
// RUN: python3 -c "print('[\"]\", ' * 1000000)" > %t/deep
// RUN: %{refuse}/absent && %{refuse} && %{refuse}/deep && %{refuse}/text && %{refuse}/list
// RUN: %{refuse}/top-key && %{refuse}/number && %{refuse}/entry-key && %{refuse}/no-kernel
// RUN: %{refuse}/target && %{refuse}/no-tuning && %{refuse}/fraction && %{refuse}/sizes && %{refuse}/range
// RUN: env MESHATTN_TUNING=%t/absent not %{compile} 2>>%t/errors
// RUN: FileCheck %s < %t/errors

// The option overrides the variable, and an empty one means no table.
// RUN: env MESHATTN_TUNING=%t/absent %{compile} --tuning=%t/sound
// RUN: env MESHATTN_TUNING=%t/absent %{compile} --tuning=

// CHECK: error: cannot read the tuning table {{.*}}absent: No such file or directory
// CHECK-NEXT: it must be a regular file of at most 16 MiB
// CHECK-NEXT: deep: its brackets nest too deeply at line 1; the limit is 32
// CHECK-NEXT: text: it is not JSON: [1:
// CHECK-NEXT: list: it must be an object with a list of 'entries'
// CHECK-NEXT: top-key: unknown key 'version'
// CHECK-NEXT: number: in entry 2, it must be an object
// CHECK-NEXT: entry-key: in entry 1, unknown key 'size'
// CHECK-NEXT: no-kernel: in entry 1, 'target' and 'kernel' must be strings
// CHECK-NEXT: target: in entry 1, unknown target 'sm_91'
// CHECK-NEXT: no-tuning: in entry 1, 'tuning' must be null or an object of integers
// CHECK-NEXT: fraction: in entry 1, 'tuning' must be null or an object of integers
// CHECK-NEXT: sizes: in entry 1, 'sizes' must be an object
// CHECK-NEXT: range: in entry 1, size 'keys' must be two integers, [least, greatest]
// CHECK-NEXT: absent: No such file or directory

//--- sound
{"comment": "[[", "entries": [{"target": "sm_90", "kernel": "*", "tuning": null, "comment": 1}]}
//--- text
keys = 128
//--- list
[]
//--- top-key
{"version": 1, "entries": []}
//--- number
{"entries": [{"target": "sm_90", "kernel": "*", "tuning": {}}, 7]}
//--- entry-key
{"entries": [{"target": "sm_90", "kernel": "*", "tuning": {}, "size": {}}]}
//--- no-kernel
{"entries": [{"target": "sm_90", "tuning": {}}]}
//--- target
{"entries": [{"target": "sm_91", "kernel": "*", "tuning": {}}]}
//--- no-tuning
{"entries": [{"target": "sm_90", "kernel": "*"}]}
//--- fraction
{"entries": [{"target": "sm_90", "kernel": "*", "tuning": {"keys": 1.5}}]}
//--- sizes
{"entries": [{"target": "sm_90", "kernel": "*", "tuning": {}, "sizes": [1, 2]}]}
//--- range
{"entries": [{"target": "sm_90", "kernel": "*", "tuning": {}, "sizes": {"keys": [9, 1]}}]}
