"""Work and memory, by counts and by the plan: nothing here is timed."""

import json

import pytest

from harness.program import ORDERS, Attention, Program, sharded


@pytest.mark.parametrize("order", ORDERS)
def test_invisible_tiles_are_skipped(sm_80, order):
    def products(causal):
        shardings = sharded(tokens="cp", order=order)
        op = Attention(queries=1024, heads=1, dtype="f16", causal=causal, shardings=shardings)
        return sm_80.check(Program([op], {"cp": 2})).executed("mma.sync")

    # Half, plus the diagonal. A striped tile of queries spans twice the positions.
    assert 0.5 <= products(causal=True) / products(causal=False) <= 0.625


@pytest.mark.parametrize("order", ORDERS)
def test_workspace_is_small_and_linear(machine, order):
    def workspace(tokens):
        shardings = sharded(tokens="cp", order=order)
        op = Attention(queries=tokens, heads=8, kv_heads=2, causal=True, shardings=shardings)
        source = machine.folder / "long.mlir"
        source.write_text(str(Program([op], {"cp": 4})))
        options = [f"--target={machine.target}", "--explain=json"]
        plan = json.loads(machine.commands.call("meshattn-compile", source, *options))
        assert plan["devices"] == 4
        assert plan["flops"] == pytest.approx(op.flops, rel=1e-3)
        return plan["workspace_bytes"]

    base = workspace(32768)
    assert 0 < base < 64 << 20
    assert workspace(327680) <= 10.01 * base


def test_a_run_takes_the_planned_workspace(cpu):
    op = Attention(queries=300, shardings=sharded(tokens="cp", order="zigzag"))
    program = Program([op], {"cp": 4})
    artifact = cpu.compile(program)
    options = ["--target=cpu", "--explain=json"]
    plan = json.loads(
        cpu.commands.call("meshattn-compile", artifact.with_suffix(".mlir"), *options)
    )
    run = cpu.check(program, artifact=artifact, trace=True)

    shards = [event["args"] for event in run.events if event["name"] == "shards"]
    assert [shard["workspace_bytes"] for shard in shards] == [plan["workspace_bytes"]] * 4
    sent = [event["args"]["bytes_sent"] for event in run.spans("collective") if event["pid"] == 0]
    assert sum(sent) == plan["bytes_sent"]
