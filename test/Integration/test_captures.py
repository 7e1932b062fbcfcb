"""Score and mask functions that read captured arrays, and those arrays' gradients."""

import itertools
from dataclasses import replace

import pytest

from harness import sweep
from harness.caches import Step, Steps
from harness.captures import Capture
from harness.functions import LEARNED_SCORE_FUNCTION, LISTED_MASK_FUNCTION, Function
from harness.program import Attention, Program, Split, sharded

LONG = pytest.mark.long
GPUS = ("sm_80", "sm_90")
BOTH = {"score_mod": LEARNED_SCORE_FUNCTION, "mask_mod": LISTED_MASK_FUNCTION}
OP = Attention(batch=2, queries=70, keys=270, heads=4, kv_heads=2, head_size=16, **BOTH)
LEARNED = Attention(queries=50, head_size=16, score_mod=LEARNED_SCORE_FUNCTION)


def integers(least, end):
    return lambda random, shape: random.integers(least, end, shape)


def test_every_strategy_sums_the_gradients_over_the_mesh(cpu):
    ways = [("ring", "zigzag"), ("ulysses", "striped"), ("split_kv", "contiguous")]
    ops = [
        replace(OP, strategy=strategy, shardings=sharded(batch="dp", tokens="cp", order=order))
        for strategy, order in [*ways, ("fetch", "contiguous")]
    ]
    cpu.check(Program(ops, {"dp": 2, "cp": 3}, grad=True))


@pytest.mark.parametrize("target", ["sm_80", pytest.param("sm_90", marks=LONG)])
def test_on_tensor_cores(request, target):
    op = replace(OP, batch=1, heads=2, kv_heads=1, dtype="bf16", causal=True)
    request.getfixturevalue(target).check(Program([op], grad=True))


@LONG
@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("sizes", [(64, 64), (64, 128), (128, 128), (576, 512)], ids=str)
def test_gradients_in_the_tiles_of_each_size(request, target, sizes):
    op = replace(LEARNED, queries=150, heads=2, kv_heads=1, dtype="bf16", causal=True)
    op = replace(op, head_size=sizes[0], value_size=sizes[1])
    request.getfixturevalue(target).check(Program([op], grad=True))


# Its indices leave their arrays at both ends, one by more than 32 bits, and one is read itself.
WILD = Function(
    """^bb0(%score: f32, %b: i32, %h: i32, %pq: i32, %pk: i32):
        %far = attn.captured $far[%pk] : (i32) -> i64
        %step = attn.captured $steps[%pq] : (i32) -> i32
        %one = arith.constant 1 : i32
        %0 = attn.captured $cube[%step, %one, %far] : (i32, i32, i64) -> f32
        %1 = attn.captured $nothing[%pq, %pk] : (i32, i32) -> f32
        %2 = attn.captured $cube[%h, %pk, %pq] : (i32, i32, i32) -> f32
        %3 = arith.mulf %0, %2 : f32
        %4 = arith.addf %3, %1 : f32
        %5 = arith.addf %4, %score : f32
        attn.yield %5 : f32""",
    lambda score, b, h, pq, pk, far, steps, cube, nothing: (
        cube[steps[pq], 1, far[pk]] * cube[h, pk, pq] + nothing[pq, pk] + score
    ),
    (
        Capture(
            "far", "i64", (30,), lambda r, n: r.integers(-9, 9, n) + (r.integers(-1, 2, n) << 32)
        ),
        Capture("steps", "i8", (45,), integers(-7, 7)),
        Capture("cube", "f16", (3, 20, 6)),
        Capture("nothing", "f32", (4, 0)),
    ),
)
# Floats that only the mask reads have a gradient of zeros.
THRESHOLD = Function(
    """^bb0(%b: i32, %h: i32, %pq: i32, %pk: i32):
        %0 = attn.captured $levels[%pq] : (i32) -> f32
        %1 = attn.captured $levels[%pk] : (i32) -> f32
        %2 = arith.cmpf oge, %0, %1 : f32
        attn.yield %2 : i1""",
    lambda b, h, pq, pk, levels: levels[pq] >= levels[pk],
    (Capture("levels", "f32", ("keys",)),),
)


@pytest.mark.parametrize("grad", [False, pytest.param(True, marks=LONG)])
def test_indices_are_clamped_and_an_empty_array_is_zeros(machine, grad):
    op = replace(LEARNED, dtype=machine.exact_types[-1], score_mod=WILD, mask_mod=THRESHOLD)
    machine.check(Program([replace(op, keys=61)], grad=grad))


@pytest.mark.parametrize("target", ["cpu", *(pytest.param(x, marks=LONG) for x in GPUS)])
def test_deterministic_gradients_are_bit_equal(request, target):
    machine = request.getfixturevalue(target)
    program = Program([replace(LEARNED, queries=24, deterministic=True)], grad=True)
    artifact, inputs = machine.compile(program), program.random_inputs()
    first = machine.check(program, inputs, artifact)
    threads = () if machine.is_gpu else ("--threads=3",)
    assert machine.run(artifact, inputs, program.result_count, *threads, schedule_seed=5).equals(
        first
    )


@LONG
def test_rows_with_large_scores_and_wide_heads_add_to_the_gradients(machine):
    ops = [replace(LEARNED, bias="q"), replace(LEARNED, queries=20, head_size=1040, value_size=8)]
    program = Program(ops, grad=True)
    inputs = program.random_inputs()
    inputs[3][:, :, ::3] = 200
    machine.check(program, inputs, any_kernel=True)


@LONG
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_long_sums_do_not_drift(cpu, dtype):
    cpu.check(Program([replace(LEARNED, queries=2500, dtype=dtype)], grad=True))


@LONG
def test_sizes_are_not_compiled_in(machine):
    sizes = {"batch": "batch:1", "queries": "queries:64", "keys": "keys:64"}
    artifact = machine.compile(Program([replace(OP, run_time=sizes)], grad=True))
    for batch, queries, keys in (1, 1, 600), (2, 40, 33), (1, 0, 5), (1, 5, 0):
        op = replace(OP, batch=batch, queries=queries, keys=keys)
        machine.check(Program([op], grad=True), artifact=artifact)


def test_over_a_cache(machine):
    split = (Split(), Split(("cp",)), Split(), Split())
    op = replace(OP, queries=2, keys=320, kv_lengths=True, shardings=dict.fromkeys("kv", split))
    machine.check(Steps([Step(op, page_slots=16)], {"cp": 2}))


@LONG
@pytest.mark.parametrize(
    ("seed", "ways"), itertools.product(range(sweep.CAPTURING_SEEDS), ("FIXED", "DATA"))
)
def test_random_programs(machine, seed, ways):
    program = sweep.capturing_program(seed, getattr(sweep, f"{ways}_WAYS"))
    if seed % 3 == 2:
        program = sweep.at_run_time_sizes(program, seed)
    machine.check(replace(program, grad=True))
