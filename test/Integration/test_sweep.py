"""Seeded random programs against the reference. `--long` runs many more seeds."""

import itertools
import math
import random
from dataclasses import replace
from functools import partial

import pytest

from harness import sweep
from harness.caches import Step, Steps
from harness.experts import Layers, Moe
from harness.meshes import device_count, large_mesh, random_sharding
from harness.program import STRATEGIES, Attention, Program, Split
from harness.sweep import random_length

LONG_SEEDS = 150
QUICK_HOPPER_SEEDS = (12, 13)
KINDS = ("forward", "training", "sized")
# Seed 13 has deterministic gradients of slopes, and of a bias that the rows share.
QUICK_DATA_CASES = [("cpu", "sized", 13), ("sm_80", "training", 1), ("sm_90", "forward", 12)]
# The most devices of a small mesh. The axes of a larger one are cut into factors too.
MOST_SMALL = 12
TYPES = ("f32", "f16", "bf16")
# Sizes at which kernels change their tiling or their vector width.
HEAD_SIZES = (1, 256, 64, 128, 3, 96, 8, 255, 32, 129, 80, 192)


def pytest_generate_tests(metafunc):
    for name, count in ("seed", sweep.SEEDS), ("few_seed", 5):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, range(LONG_SEEDS if metafunc.config.option.long else count))
    for name, counts in ("compiled_seed", (2, 60)), ("run_seed", (1, 12)), ("sized_seed", (2, 24)):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, range(counts[metafunc.config.option.long]))
    if "data_seed" in metafunc.fixturenames:
        every = itertools.product(("cpu", "sm_80", "sm_90"), KINDS, range(4 * sweep.SEEDS))
        cases = list(every) if metafunc.config.option.long else QUICK_DATA_CASES
        metafunc.parametrize(("target", "kind", "data_seed"), cases)
    if "hopper_seed" in metafunc.fixturenames:
        seeds = range(2 * sweep.SEEDS) if metafunc.config.option.long else QUICK_HOPPER_SEEDS
        metafunc.parametrize("hopper_seed", seeds)


@pytest.fixture(params=["cpu", "sm_80"])
def machine(request):
    """Hopper has a sweep of its own."""
    return request.getfixturevalue(request.param)


def random_mesh(rng, rank):
    if rank == 0:
        return rng.choice([None, {}])
    while True:
        mesh = {name: rng.choice([1, 2, 2, 3, 4, 5]) for name in "abc"[:rank]}
        if 1 < math.prod(mesh.values()) <= MOST_SMALL:
            return mesh


def random_shardings(rng, mesh):
    """Mostly one sharding for all tensors, as in real models, with strays and omissions."""
    if mesh is None:
        return {}
    draw = partial(random_sharding, rng, mesh, factored=math.prod(mesh.values()) > MOST_SMALL)
    weights = (2, 6, 3, 0.5, 1)
    common = batch, tokens, heads, _ = draw(weights)
    stray = rng.choice([0, 0.3, 1])
    shardings = {
        tensor: draw(weights) if rng.random() < stray else common
        for tensor in ("q", "k", "v", "out")
    }
    stray_lse = draw((2, 3, 6, 1))
    shardings["lse"] = stray_lse if rng.random() < stray else (batch, heads, tokens)
    return {tensor: value for tensor, value in shardings.items() if rng.random() > stray / 4}


def random_program(seed, longest, mesh=None):
    """Plain ops at any head size, whose tensors may each be sharded in their own way."""
    rng = random.Random(seed)
    mesh = mesh or random_mesh(rng, seed % 4)
    head_sizes = (HEAD_SIZES[seed] if seed < len(HEAD_SIZES) else None, None)
    ops = []
    for i, head_size in enumerate(head_sizes):
        kernel = {
            "dtype": TYPES[(seed + i) % 3],
            "head_size": head_size or rng.randint(1, 256),
            "value_size": rng.choice([None, None, rng.randint(1, 256)]),
            "causal": rng.random() < 0.6,
            "strategy": rng.choice(["auto", *STRATEGIES]),
        }
        for _ in range(3):
            kv_heads = rng.randint(1, 3)
            ops.append(
                Attention(
                    batch=rng.choice([1, 1, 2, 3]),
                    queries=random_length(rng, longest),
                    keys=rng.choice([None, random_length(rng, longest)]),
                    heads=kv_heads * rng.choice([1, 1, 2, 3]),
                    kv_heads=kv_heads,
                    scale=rng.choice([None, None, None, 1.0, 0.3125, 0.0, -0.125]),
                    shardings=random_shardings(rng, mesh),
                    **kernel,
                )
            )
    return Program(ops, mesh, any_order=mesh is not None and rng.random() < 0.25)


def test_head_sizes_and_shardings(machine, seed):
    program = random_program(seed, longest=160 if machine.is_gpu else 700)
    inputs = program.random_inputs(seed)
    artifact = machine.compile(program)
    first = machine.check(program, inputs, artifact)

    # Neither the schedule, the thread count nor the communicator may change a bit.
    options = ["--communicator=in-process"] if machine.is_gpu else ["--threads=3"]
    again = machine.run(artifact, inputs, program.result_count, *options, schedule_seed=seed + 1)
    assert again.equals(first)


def test_gradients_at_any_head_size_and_sharding(machine, few_seed):
    program = random_program(few_seed, longest=130 if machine.is_gpu else 700)
    ops = [replace(op, deterministic=few_seed % 3 == 2) for op in program.ops[:3]]
    program = replace(program, ops=ops, grad=True, lse=few_seed % 5 < 2)
    machine.check(program, program.random_inputs(few_seed), schedule_seed=few_seed)


def check_with_plan(machine, program, seed):
    run = machine.check(program, program.random_inputs(seed), schedule_seed=seed, trace=True)
    plan = machine.plan(program)
    assert max(run.bytes_sent().values()) == plan["bytes_sent"]
    for op, planned in zip(program.ops, plan["attention"], strict=True):
        assert op.strategy in ("auto", planned["strategy"])
        assert planned["fused"] == (op.head_size <= 576 or machine.target == "cpu")


def test_features_under_every_strategy_and_order(machine, seed):
    check_with_plan(machine, sweep.random_program(seed), seed)


@pytest.mark.parametrize("chosen", [81, 90, 105])
def test_gradients_of_peaked_rows(cpu, chosen):
    test_gradients_at_any_head_size_and_sharding(cpu, chosen)


def test_the_bytes_of_rings_that_run_opposite_ways(cpu):
    check_with_plan(cpu, sweep.random_program(61), 61)


def test_gradients_of_features_under_every_strategy(machine, seed, pytestconfig):
    check_with_plan(machine, sweep.training_program(seed, pytestconfig.option.long), seed)


def check_at_two_sizes(machine, program, seed, **keywords):
    program = sweep.at_run_time_sizes(program, seed)
    artifact = machine.compile(program)
    for each in program, sweep.at_least_sizes(program, seed):
        machine.check(each, each.random_inputs(seed), artifact, schedule_seed=seed, **keywords)


def test_run_time_sizes(machine, sized_seed, pytestconfig):
    """Odd seeds have gradients."""
    program = sweep.training_program(sized_seed, pytestconfig.option.long)
    check_at_two_sizes(machine, replace(program, grad=sized_seed % 2 == 1), sized_seed)


def test_run_time_sizes_under_any_sharding(machine, sized_seed):
    program = random_program(sized_seed, longest=130)
    program = replace(program, ops=program.ops[:3], grad=sized_seed % 2 == 0)
    check_at_two_sizes(machine, program, sized_seed)


def with_more_heads(rng, program):
    """Half the ops get heads enough to be split by several axes."""
    ops = []
    for op in program.ops:
        times, group = rng.choice([(1, 1), (1, 1), (4, 1), (2, 4)])
        ops.append(replace(op, heads=op.heads * times * group, kv_heads=op.kv_heads * times))
    return replace(program, ops=ops)


def stray_shardings(rng, mesh):
    program = random_program(rng.randrange(1 << 30), longest=300, mesh=mesh)
    ops = [replace(op, head_size=8, value_size=None, dtype="f32") for op in program.ops]
    return with_more_heads(rng, replace(program, ops=ops, grad=True))


def features(rng, mesh):
    program = sweep.training_program(rng.randrange(1 << 30), every_order=False, mesh=mesh)
    return with_more_heads(rng, program)


def fetches_and_layouts(rng, mesh):
    program = sweep.random_program(rng.randrange(1 << 30), mesh, sweep.DATA_WAYS)
    return with_more_heads(rng, replace(program, grad=True))


def cache_steps(rng, mesh):
    steps = []
    for _ in range(4):
        cache, new = (random_sharding(rng, mesh, (1, 3, 1, 0, 1)) for _ in range(2))
        # Only the tokens of a cache have an order.
        cache = tuple(split if i == 1 else Split(split.axes) for i, split in enumerate(cache))
        shardings = dict.fromkeys("kv", cache)
        shardings |= dict.fromkeys(("q", "out", "new_k", "new_v"), rng.choice([cache, new]))
        kv_heads, keys = rng.choice([1, 3, 8]), random_length(rng, 300)
        # A cache is never moved, so a group of query heads cannot straddle its parts.
        group = 1 if kv_heads % device_count(cache[2], mesh) else 4
        op = Attention(
            batch=rng.randint(1, 5),
            queries=min(rng.choice([1, 3, 20]), keys),
            keys=keys,
            heads=kv_heads * group,
            kv_heads=kv_heads,
            head_size=16,
            kv_lengths=True,
            causal=True,
            shardings=shardings,
        )
        steps.append(Step(op, new_tokens=rng.randint(0, keys), restart=rng.random() < 0.5))
    return Steps(steps, mesh)


def experts(rng, mesh):
    ops = [
        Moe(
            batch=rng.randint(1, 4),
            tokens=random_length(rng, 70),
            experts=rng.choice([2, 7, 8, 24]),
            capacity_factor=rng.choice([None, 0.8]),
            capacity_groups=rng.choice([1, 3]),
            dispatch=rng.choice(["auto", "gather", "all_to_all"]),
            x_split=random_sharding(rng, mesh, (2, 4, 0.3, 1)),
            expert_split=random_sharding(rng, mesh, (4, 0.5, 1, 1)),
        )
        for _ in range(2)
    ]
    return Layers(ops, mesh, grad=True)


def on_a_large_mesh(draw, seed):
    rng = random.Random(f"{draw.__name__} {seed}")
    return draw(rng, large_mesh(rng))


@pytest.mark.parametrize("draw", [stray_shardings, features, cache_steps, experts])
def test_compiles_on_large_meshes(cpu, compiled_seed, draw):
    program = on_a_large_mesh(draw, 100 + compiled_seed)
    assert cpu.plan(program)["devices"] == math.prod(program.mesh.values())


@pytest.mark.parametrize(
    "draw",
    [stray_shardings, cache_steps]
    + [
        pytest.param(draw, marks=pytest.mark.long)
        for draw in (features, fetches_and_layouts, experts)
    ],
)
def test_runs_on_large_meshes(cpu, run_seed, draw):
    cpu.check(on_a_large_mesh(draw, run_seed))


def test_tokens_and_experts_on_factors_that_do_not_line_up(cpu):
    halves, thirds, whole = Split(("a:(1)2",)), Split(("a:(1)3",)), Split()
    op = Moe(tokens=12, x_split=(whole, halves, whole), expert_split=(thirds, whole, whole))
    cpu.check(Layers([op], {"a": 6}, grad=True))


def suited_to_hopper(op):
    def rounded(size):
        return size and min(-(-size // 8) * 8, 256)

    sizes = {name: rounded(getattr(op, name)) for name in ("head_size", "value_size")}
    return replace(op, dtype="f16" if op.dtype == "f32" else op.dtype, **sizes)


@pytest.mark.parametrize("grad", [False, True], ids=["forward", "training"])
@pytest.mark.parametrize("sort", ["sizes", "features"])
def test_hopper_under_several_schedules(request, sm_90, hopper_seed, sort, grad):
    """The sweeps above as they are, then further seeds with no op that would fall back."""
    seed, is_long = hopper_seed, request.config.option.long
    program = random_program(seed, longest=300) if sort == "sizes" else sweep.random_program(seed)
    ops = program.ops if is_long else program.ops[::4]
    if seed >= sweep.SEEDS:
        ops = list(map(suited_to_hopper, ops))
    program = replace(program, ops=ops, grad=grad, lse=not grad or seed % 4 < 2)
    artifact, inputs = sm_90.compile(program), program.random_inputs(seed)
    first = sm_90.check(program, inputs, artifact)
    # An odd schedule reverses the blocks too.
    for schedule in (2 * seed + 1, 2 * seed + 2)[: 1 + is_long]:
        if grad and not all(op.deterministic for op in ops):
            sm_90.check(program, inputs, artifact, schedule_seed=schedule)
        else:
            again = sm_90.run(artifact, inputs, program.result_count, schedule_seed=schedule)
            assert again.equals(first)


@pytest.mark.long
@pytest.mark.parametrize("ways", [sweep.FIXED_WAYS, sweep.DATA_WAYS], ids=["fixed", "data"])
def test_wide_heads_on_hopper(sm_90, ways):
    """Hopper's other sweeps narrow the heads of this seed."""
    program = replace(sweep.random_program(39, ways=ways), grad=True)
    assert program.ops[0].head_size == 576
    sm_90.check(program, program.random_inputs(39), schedule_seed=39)


def test_fetches_and_layouts(request, target, kind, data_seed):
    machine, seed = request.getfixturevalue(target), data_seed
    program = sweep.random_program(seed, ways=sweep.DATA_WAYS)
    # The slice has both kinds of op, and the one that is both.
    ops = program.ops if request.config.option.long or not machine.is_gpu else program.ops[::2]
    if target == "sm_90" and seed >= sweep.SEEDS:
        ops = list(map(suited_to_hopper, ops))
    grad = kind != "forward"
    program = replace(program, ops=ops, grad=grad, lse=not grad or seed % 4 < 2)
    if kind == "sized":
        check_at_two_sizes(machine, program, seed, any_kernel=True)
        return

    artifact, inputs = machine.compile(program), program.random_inputs(seed)
    first = machine.check(program, inputs, artifact, schedule_seed=seed)
    option = "--communicator=in-process" if machine.is_gpu else "--threads=3"
    again = machine.run(artifact, inputs, program.result_count, option, schedule_seed=seed + 1)
    if not grad or ops[0].deterministic:
        assert again.equals(first)
    else:
        assert all(each.holds for each in program.verdicts(inputs, again.results).values())


def test_the_support_table_has_no_empty_cell():
    rows = sweep.coverage()
    assert [(row, cell) for row in rows for cell, count in rows[row].items() if not count] == []
