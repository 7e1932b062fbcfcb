// RUN: not meshattn-opt %s --split-input-file 2>&1 | FileCheck %s

// CHECK: error: 'zigzg' is not a token order
#a = #spmd.sharding<@mesh, [{"cp" zigzg}]>

// -----

// CHECK: error: 'cp' is not a token order; {{.*}} put axis names in quotes
#a = #spmd.sharding<@mesh, [{cp}]>

// -----

// CHECK: error: a factor of an axis takes sizes from 1 to 65536
#a = #spmd.sharding<@mesh, [{"cp":(0)2}]>
