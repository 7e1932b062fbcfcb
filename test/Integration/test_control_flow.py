"""Loops and conditions in a hand-written per-device program."""

import numpy as np

PROGRAM = """
spmd.mesh @mesh = <["a"=2, "b"=3]>
#rows = #spmd.sharding<@mesh, [{"a", "b"}]>
!t = tensor<1xf32>
func.func @main(%x: !t {spmd.sharding = #rows, spmd.global_type = tensor<6xf32>})
    -> (!t {spmd.sharding = #rows, spmd.global_type = tensor<6xf32>}) attributes {spmd.per_device} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %a = spmd.index <@mesh, ["a"]>
  %turns = arith.addi %a, %c1 : index
  %moved = scf.for %i = %c0 to %turns step %c1 iter_args(%held = %x) -> !t {
    %next = spmd.permute %held over <@mesh, ["b"]> shift 1 : !t
    scf.yield %next : !t
  }
  %first = arith.cmpi eq, %a, %c0 : index
  %result = scf.if %first -> !t {
    %sum = spmd.all_reduce <sum> %moved over <@mesh, ["b"]> : !t
    scf.yield %sum : !t
  } else {
    scf.yield %moved : !t
  }
  return %result : !t
}
"""


def test_groups_take_their_own_paths(machine):
    x = np.array([1, 2, 4, 8, 16, 32], np.float32)
    run = machine.run(machine.compile(PROGRAM), [x], 1)
    np.testing.assert_array_equal(run.results[0], [7, 7, 7, 16, 32, 8])
