"""Attention, caches and experts that are compiled once, and run at many sizes."""

from dataclasses import replace

import numpy as np
import pytest

from devtool.environment import EXAMPLE
from harness.caches import Step, Steps
from harness.commands import CommandError
from harness.experts import Layers, Moe
from harness.functions import MASK_FUNCTION, SCORE_FUNCTION
from harness.program import CAUSAL_GQA, ORDERS, STRATEGIES, Attention, Program, Split, sharded

SELF = {"batch": "batch:1", "queries": "tokens:4096"}
CROSS = {**SELF, "keys": "keys:4096"}
SMALL = Attention(queries=1, heads=4, kv_heads=2, head_size=32, dtype="f16", causal=True)
# As batch and tokens.
SHORT = [(1, 0), (1, 1), (2, 35)]
LONG = [(0, 5), (2, 2), (1, 3), (3, 8), (1, 64), (1, 65), (1, 513), (1, 4097)]


@pytest.fixture(params=["cpu", "sm_80", "sm_90"])
def target(request):
    return request.getfixturevalue(request.param)


def resized(program, **sizes):
    return replace(program, ops=[replace(op, **sizes) for op in program.ops])


def check(machine, program, artifact, **sizes):
    """Which kernels run depends on the sizes."""
    return machine.check(resized(program, **sizes), None, artifact, any_kernel=True, trace=True)


def launches(run):
    return [event["name"] for event in run.spans("kernel") if event["pid"] == 0]


def example(strategy):
    """examples/causal_gqa.mlir, with `?` for its batch and tokens."""
    text = EXAMPLE.read_text().replace("<1x4096x", "<?x?x").replace("<1x8x4096x", "<?x8x?x")
    assert "4096" not in text
    return text.replace("{causal}", f'{{causal, strategy = "{strategy}"}}')


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "sizes", [SHORT, pytest.param(LONG, marks=pytest.mark.long)], ids=["short", "long"]
)
def test_the_example_at_any_size(target, strategy, sizes):
    artifact = target.compile(example(strategy), "--grad")
    for batch, tokens in sizes:
        op = replace(CAUSAL_GQA, batch=batch, queries=tokens)
        program = Program([op], grad=True, lse=False)
        *inputs, dout = program.random_inputs(tokens)
        # The reference's cost follows the queries that it looks at.
        sample = 64 if tokens > 600 else None
        dout = op.sampled(dout, sample) if sample else dout
        out, *gradients = target.run(artifact, [*inputs, dout], program.result_count).results
        judge = op.gradient_oracle(inputs, dout).gradient
        verdicts = [op.oracle(inputs, sample).out(out), *map(judge, "qkv", gradients)]
        assert all(verdict.holds for verdict in verdicts), (batch, tokens, verdicts)


def test_each_run_chooses_its_kernel(target):
    program = Program([replace(SMALL, run_time=CROSS, sinks=True)])
    artifact = target.compile(program)
    forward, decode = ["attn.partial_attention"], ["attn.partial_attention", "attn.finalize"]
    for queries, keys, expected in [
        (20, 20, forward),
        (25, 600, forward),
        (17, 255, forward),
        (17, 256, forward if target.is_gpu else decode),
        (70, 33, forward),
        (1, 1100, decode),
        (8, 512, decode),
        (1, 20, forward if target.is_gpu else decode),
        (3, 0, forward),
    ]:
        run = check(target, program, artifact, batch=2, queries=queries, keys=keys)
        assert launches(run) == expected, (queries, keys)
        assert run.spans("copy") == []


@pytest.mark.parametrize(
    "features",
    [
        {"window": (20, 0), "dropout": 0.3, "bias": "bhqk", "alibi_slopes": True},
        pytest.param(
            {"causal": False, "window": (40, 3), "mask": "qk", "softcap": 2.0},
            marks=pytest.mark.long,
        ),
        pytest.param(
            {"causal": False, "mask_mod": MASK_FUNCTION, "score_mod": SCORE_FUNCTION},
            marks=pytest.mark.long,
        ),
    ],
    ids=["terms", "masks", "functions"],
)
def test_features_see_the_tags_that_a_kernel_works_out(target, features):
    program = Program([replace(SMALL, run_time=CROSS, **features)])
    artifact = target.compile(program)
    for queries, keys in (3, 530), (150, 201), (70, 33):
        run = check(target, program, artifact, batch=2, queries=queries, keys=keys)
        assert "attn.tags" not in launches(run)
    if target.target == "sm_90":
        assert run.executed("wgmma.mma_async") > 0 == run.executed("mma.sync")


def test_a_long_prompt_needs_no_room_for_a_decode_step(cpu):
    assert cpu.plan(Program([replace(SMALL, run_time=CROSS)]))["workspace_bytes"] == 0


def test_no_queries_or_no_keys(target):
    op = replace(SMALL, heads=2, run_time=CROSS)
    split = [replace(op, strategy=way, shardings=sharded(tokens="x")) for way in STRATEGIES]
    program = Program([op, *split], {"x": 2}, grad=True)
    artifact = target.compile(program)
    for queries, keys in (0, 40), (40, 0), (1, 40), (40, 1):
        check(target, program, artifact, queries=queries, keys=keys)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("window", [(2, 0), (1, 1)], ids=["causal", "both-sides"])
def test_a_window_shortens_the_ring_where_it_can(cpu, order, window):
    stated = {"queries": "queries:96", "keys": "keys:96"}
    op = replace(SMALL, dtype="f32", causal=window[1] == 0, window=window, strategy="ring")
    op = replace(op, queries=96, keys=96, sinks=True, shardings=sharded(tokens="x", order=order))
    static = Program([op], {"x": 6}, grad=True)
    program = resized(static, run_time=stated)
    artifact, plan = cpu.compile(program), cpu.plan(program)
    assert plan["attention"][0]["ring_steps"] == cpu.plan(static)["attention"][0]["ring_steps"] < 5
    assert plan["typical_sizes"] == {"queries": 96, "keys": 96}

    def permutes(queries, keys):
        run = check(cpu, program, artifact, queries=queries, keys=keys)
        assert run.spans("copy") == []
        return len(run.spans("collective")), max(run.bytes_sent().values())

    few, sent = permutes(96, 96)
    assert sent == plan["bytes_sent"] == cpu.plan(static)["bytes_sent"]
    assert permutes(301, 301)[0] == few < permutes(40, 96)[0]
    for tokens in 1, 6, 7, 12, 13:
        permutes(tokens, tokens)


def test_the_planner_chooses_at_the_typical_sizes(sm_90):
    op = replace(CAUSAL_GQA, shardings=sharded(tokens="x"))
    chosen = []
    for queries, keys in (1, 1 << 16), (1 << 16, 1 << 16):
        static = Program([replace(op, queries=queries, keys=keys)], {"x": 4})
        program = resized(static, run_time={"queries": f"q:{queries}", "keys": f"k:{keys}"})
        own, expected = sm_90.plan(program), sm_90.plan(static)
        assert own["flops"] == expected["flops"]
        assert own["predicted_seconds"]["total"] == pytest.approx(
            expected["predicted_seconds"]["total"], rel=0.1
        )
        chosen.append(own["attention"][0]["strategy"])
    assert chosen[0] == "split_kv" != chosen[1]


@pytest.mark.parametrize(
    "stored",
    [{}, {"quantized": True, "page_slots": 10, "has_counts": True}],
    ids=["plain", "paged"],
)
def test_caches(machine, stored):
    op = replace(SMALL, keys=70, kv_lengths=True, run_time={"batch": "b:2", "queries": "new:1"})
    layouts = [{}, {"tokens": "x", "order": "striped"}, {"batch": "x"}]

    def steps(batch, queries):
        ops = (replace(op, batch=batch, queries=queries, shardings=sharded(**x)) for x in layouts)
        each = (Step(op, pools=2, restart=i == 1, **stored) for i, op in enumerate(ops))
        return Steps(list(each), {"x": 2})

    artifact = machine.compile(steps(3, 1))
    # The harness gives a pool pages for its share of the batch.
    batches = (3, 4, 4, 3) if stored else (1, 3, 0, 2)
    for batch, queries in zip(batches, (1, 19, 8, 0), strict=True):
        machine.check(steps(batch, queries), None, artifact)


def test_experts(machine):
    whole, split = Split(), Split(("x",))
    op = Moe(tokens=1, run_time={"batch": "b:1", "tokens": "s:64"})
    spread = replace(op, x_split=(whole, split, whole), expert_split=(split, whole, whole))
    ops = [
        replace(spread, dispatch="all_to_all", capacity_factor=0.8, capacity_groups=2),
        replace(spread, dispatch="gather"),
        # 1.15 * 20 is 23 in fractions, and just below it in floats.
        replace(op, experts=2, top_k=1, capacity_factor=1.15, capacity_groups=3),
    ]
    program = Layers(ops, {"x": 2}, grad=True)
    artifact = machine.compile(program)
    for batch, tokens in (1, 0), (0, 3), (1, 1), (3, 7), (2, 120):
        machine.check(resized(program, batch=batch, tokens=tokens), None, artifact)


def test_sizes_past_the_limits_are_refused(cpu):
    artifact = cpu.compile(Layers([Moe(tokens=1, width=1, run_time={"tokens": "s:64"})]))
    with pytest.raises(CommandError, match="at most 1073741824 choices of experts"):
        cpu.run(artifact, [], 0, "--random", f"--size=s={2**29 + 1}")
    step = Step(replace(SMALL, keys=70, kv_lengths=True))
    with pytest.raises(CommandError, match="only its batch can have a run-time size"):
        cpu.compile(str(Steps([step])).replace("x70x", "x?x"))


EMBEDDING = """
spmd.mesh @mesh = <["x"=2, "y"=2]>
!ids = tensor<?x?xi32, #spmd.sizes<b:1, s:64>>
!rows = tensor<?x?x6xf32, #spmd.sizes<b:1, s:64>>
func.func @main(%table: tensor<11x6xf32> {spmd.sharding = #spmd.sharding<@mesh, [{"x"}, {}]>},
                %ids: !ids {spmd.sharding = #spmd.sharding<@mesh, [{}, {"y" zigzag}]>}) -> !rows {
  %rows = attn.embed %table, %ids : tensor<11x6xf32>, !ids -> !rows
  return %rows : !rows
}
"""


def test_embedding(machine):
    artifact, random = machine.compile(EMBEDDING, "--grad"), np.random.default_rng(0)
    table = random.standard_normal((11, 6), np.float32)
    for shape in (2, 0), (1, 1), (3, 70):
        ids = random.integers(0, 11, shape, np.int32)
        cotangent = random.integers(-4, 5, (*shape, 6)).astype(np.float32)
        rows, gradient = machine.run(artifact, [table, ids, cotangent], 2).results
        expected = np.zeros_like(table)
        np.add.at(expected, ids, cotangent)
        np.testing.assert_array_equal(rows, table[ids])
        np.testing.assert_array_equal(gradient, expected)
