// RUN: split-file %s %t
// RUN: meshattn-lsp-server --lit-test < %t/session | FileCheck %s

// The first document is right, and one of our verifiers faults the second.
// CHECK:      "method": "textDocument/publishDiagnostics"
// CHECK:      "diagnostics": [],
// CHECK-NEXT: "uri": "test:///right.mlir"
// CHECK:      "method": "textDocument/publishDiagnostics"
// CHECK:      "message": "{{.*}}has no 'wide'
// CHECK:      "uri": "test:///wrong.mlir"

//--- session
{"jsonrpc":"2.0","id":0,"method":"initialize","params":{"processId":1,"rootPath":"meshattn","capabilities":{}}}
// -----
{"jsonrpc":"2.0","method":"textDocument/didOpen","params":{"textDocument":{"uri":"test:///right.mlir","languageId":"mlir","version":1,
  "text":"spmd.mesh @mesh = <[\"cp\"=2]>\nkernel.bounds @k\nfunc.func private @f(memref<4xf32>)"}}}
// -----
{"jsonrpc":"2.0","method":"textDocument/didOpen","params":{"textDocument":{"uri":"test:///wrong.mlir","languageId":"mlir","version":1,
  "text":"kernel.bounds @k {wide}"}}}
// -----
{"jsonrpc":"2.0","id":1,"method":"shutdown"}
// -----
{"jsonrpc":"2.0","method":"exit"}
