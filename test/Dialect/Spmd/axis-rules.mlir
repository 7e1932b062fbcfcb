// RUN: meshattn-opt %s --split-input-file --spmd-apply-axis-rules --verify-diagnostics | FileCheck %s

spmd.mesh @mesh = <["dp"=2, "cp"=2, "tp"=2]>
spmd.axis_rules @mesh <["batch" = {"dp"}, "length" = {"cp" zigzag}, "embed" = {"dp", "cp"}, "embed" = {"tp"}, "rank" = {}]>

// The weight takes the first rule for its width. The activation's batch has used that rule's axes.
// CHECK-LABEL: @main
// CHECK-SAME:  {spmd.sharding = #spmd.sharding<@mesh, [{"dp", "cp"}, {}, {}]>}
// CHECK-NEXT:  spmd.constraint %arg0 <@mesh, [{"dp"}, {"cp" zigzag}, {"tp"}]>
func.func @main(%w: tensor<4x4x4xf32> {spmd.names = ["embed", "mlp", "rank"]}) -> tensor<4x4x4xf32> {
  %x = spmd.name %w ["batch", "length", "embed"] : tensor<4x4x4xf32>
  return %x : tensor<4x4x4xf32>
}

// -----

// With no table, names mean nothing.
// CHECK-LABEL: @alone(%arg0: tensor<4xf32>)
// CHECK-NEXT:  return %arg0
func.func @alone(%w: tensor<4xf32> {spmd.names = ["rank"]}) -> tensor<4xf32> {
  %x = spmd.name %w ["batch"] : tensor<4xf32>
  return %x : tensor<4xf32>
}

// -----

spmd.mesh @mesh = <["dp"=2]>
spmd.axis_rules @mesh <["batch" = {"dp"}]>
// expected-error @below {{no axis rule has the name "bacth"; correct it, or give it a rule with no axes}}
func.func private @slip(tensor<4xf32> {spmd.names = ["bacth"]})

// -----

spmd.mesh @mesh = <["dp"=2]>
// expected-error @below {{there is an axis rule for "bacth", but no dimension has that name}}
spmd.axis_rules @mesh <["bacth" = {"dp"}]>

// -----

spmd.mesh @mesh = <["dp"=2]>
// expected-error @below {{the rule for "batch" names axis "data", but @mesh has only "dp"}}
spmd.axis_rules @mesh <["batch" = {"data"}]>

// -----

// expected-error @below {{'spmd.names' must be a string for each dimension of 'tensor<4xf32>'}}
func.func private @too_many(tensor<4xf32> {spmd.names = ["batch", "embed"]})

// -----

func.func @too_few(%x: tensor<4x4xf32>) {
  // expected-error @below {{gives 1 names, but 'tensor<4x4xf32>' has 2 dimensions}}
  %y = spmd.name %x ["batch"] : tensor<4x4xf32>
  return
}
