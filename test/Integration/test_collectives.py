"""Every collective, from a per-device program's IR to its results."""

from harness.collectives import Collectives


def test_every_collective(machine):
    program = Collectives(ranks=3)
    inputs, artifact = program.random_inputs(), machine.compile(program)
    run = machine.check(program, inputs, artifact)
    in_process = machine.run(artifact, inputs, program.result_count, "--communicator=in-process")
    assert in_process.equals(run)
