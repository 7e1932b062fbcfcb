"""Work, traffic and memory, by counts and by the plan: nothing here is timed."""

import numpy as np
import pytest

from harness.program import HUGE, ORDERS, STRATEGIES, Attention, Program, sharded


def split(devices, order="contiguous", any_order=False, grad=False, **sizes):
    """A program of one op, whose tokens are split."""
    op = Attention(shardings=sharded(tokens="cp", order=order), **sizes)
    return Program([op], {"cp": devices}, any_order, grad)


@pytest.mark.parametrize("order", ORDERS)
def test_invisible_tiles_are_skipped(sm_80, order):
    def products(causal):
        sizes = {"queries": 1024, "heads": 1, "dtype": "f16", "strategy": "all_gather"}
        return sm_80.check(split(2, order, causal=causal, **sizes)).executed("mma.sync")

    # Half, plus the diagonal. A striped tile of queries spans twice the positions.
    assert 0.5 <= products(causal=True) / products(causal=False) <= 0.625


def test_other_documents_are_skipped(sm_80):
    program = Program([Attention(queries=1024, heads=1, dtype="f16", segments=True)])
    artifact, inputs = (
        sm_80.compile(program),
        Program([Attention(queries=1024, heads=1, dtype="f16")]).random_inputs(),
    )

    def products(documents):
        segments = np.arange(1024, dtype=np.int32)[None] * documents // 1024
        return sm_80.check(program, [*inputs, segments, segments], artifact).executed("mma.sync")

    assert products(documents=4) == products(documents=1) / 4


@pytest.mark.parametrize("order", ORDERS)
def test_workspace_is_small_and_linear(machine, order):
    def workspace(tokens):
        program = split(4, order, queries=tokens, heads=8, kv_heads=2, causal=True)
        plan = machine.plan(program)
        assert plan["devices"] == 4
        assert plan["flops"] == pytest.approx(program.ops[0].flops, rel=1e-3)
        return plan["workspace_bytes"]

    base = workspace(32768)
    assert 0 < base < 64 << 20
    assert workspace(327680) <= 10.01 * base


@pytest.mark.parametrize("strategy", [*STRATEGIES, "auto"])
def test_backward_workspace_is_linear(machine, strategy):
    def workspace(tokens):
        sizes = {"queries": tokens, "heads": 8, "kv_heads": 2, "dtype": "bf16", "causal": True}
        sizes |= {"dropout": 0.1, "bias": "hk", "alibi_slopes": True, "sinks": True}
        ways = {"strategy": strategy, "deterministic": True}
        return machine.plan(split(4, "zigzag", grad=True, **sizes, **ways))["workspace_bytes"]

    base = workspace(32768)
    # One head's scores on one device would take 1 GiB.
    assert 0 < base < 512 << 20
    assert workspace(327680) <= 10.01 * base


@pytest.mark.parametrize("grad", [False, True], ids=["forward", "training"])
@pytest.mark.parametrize("order", ORDERS)
def test_ring_workspace_is_flat(machine, order, grad):
    def workspace(devices):
        sizes = {"heads": 8, "kv_heads": 2, "dtype": "bf16", "causal": True, "strategy": "ring"}
        program = split(devices, order, grad=grad, queries=4096 * devices, **sizes)
        return machine.plan(program)["workspace_bytes"]

    base = workspace(8)
    for devices in (32, 256, 1024):
        assert workspace(devices) == pytest.approx(base, rel=0.01)


@pytest.mark.parametrize("strategy", [*STRATEGIES, "auto"])
@pytest.mark.parametrize(("order", "grad"), [*((x, False) for x in ORDERS), ("zigzag", True)])
def test_a_run_takes_the_planned_bytes(machine, strategy, order, grad):
    sizes = {"queries": 150, "heads": 4, "kv_heads": 2, "dtype": "f16", "causal": True}
    program = split(4, order, grad=grad, strategy=strategy, **sizes)
    plan, run = machine.plan(program), machine.check(program, trace=True)

    shards = [event["args"] for event in run.events if event["name"] == "shards"]
    assert [shard["workspace_bytes"] for shard in shards] == [plan["workspace_bytes"]] * 4
    assert max(run.bytes_sent().values()) == plan["bytes_sent"] > 0


def causal_imbalance(tokens, devices, order):
    """If each device attends with its own queries. Query i sees i + 1 keys."""
    index = np.arange(tokens)
    chunk = index // -(-tokens // (2 * devices))
    owner = {
        "contiguous": index // -(-tokens // devices),
        "zigzag": np.minimum(chunk, 2 * devices - 1 - chunk),
        "striped": index % devices,
    }[order]
    work = np.bincount(owner, weights=index + 1, minlength=devices)
    return work.max() / work.mean()


@pytest.mark.parametrize("any_order", [False, True], ids=["contiguous", "any order"])
@pytest.mark.parametrize(
    ("tokens", "devices", "heads", "kv_heads"),
    [(4096, 2, 8, 2), (8192, 4, 1, 1), (32768, 8, 32, 8), (100_003, 7, 3, 1), (1 << 20, 64, 40, 8)],
)
def test_auto_balances_causal_attention(machine, any_order, tokens, devices, heads, kv_heads):
    sizes = {"queries": tokens, "heads": heads, "kv_heads": kv_heads, "dtype": "bf16"}
    plan = machine.plan(split(devices, any_order=any_order, causal=True, **sizes))
    assert 1 <= plan["imbalance"] <= 1.02
    (chosen,) = plan["attention"]
    if chosen["strategy"] in ("ring", "all_gather"):
        counted = causal_imbalance(tokens, devices, chosen["order"])
        assert plan["imbalance"] == pytest.approx(counted, abs=0.005)


def test_planned_imbalance_is_the_counted_one(cpu):
    plan = cpu.plan(split(4, any_order=True, queries=8190, heads=1, causal=True))
    candidates = plan["attention"][0]["candidates"]
    counted = [each for each in candidates if each["strategy"] in ("ring", "all_gather")]
    assert {each["order"] for each in counted} == set(ORDERS)
    for each in counted:
        assert each["imbalance"] == pytest.approx(
            causal_imbalance(8190, 4, each["order"]), abs=0.005
        )


def test_a_huge_mesh_gives_a_small_artifact(both_passes):
    assert both_passes.compile(HUGE).stat().st_size < 5_000_000
