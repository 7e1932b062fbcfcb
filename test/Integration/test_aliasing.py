"""A result left in an argument's buffer, which the kernel is still reading."""

from harness.program import Attention, Program, sharded


def test_result_in_each_argument(machine):
    ops = [
        Attention(queries=150, dtype="f16", causal=True, shardings=shardings, alias=tensor)
        for tensor in "qkv"
        for shardings in (sharded(tokens="x", order="zigzag"), sharded(heads="x"))
    ]
    program = Program(ops, {"x": 2})
    artifact = machine.compile(program)
    machine.check(program, artifact=artifact)
    assert machine.commands.call("meshattn-run", artifact, "--plan").count("left in") == len(ops)
