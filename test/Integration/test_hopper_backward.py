"""Hopper's backward kernel: each layout, its rings, its padding, its phases and its tuning."""

import random

import numpy as np
import pytest

from harness.commands import CommandError, tuning_option
from harness.functions import CURVED_SCORE_FUNCTION, MASK_FUNCTION
from harness.program import Attention, Program

BULK_ADD = "cp.reduce.async.bulk.tensor"
# A small tile compiles quickly.
SMALL_FORWARD = {"queries": 64, "keys": 16, "pingpong": 0}
FEATURES = {
    "causal": True,
    "window": (70, 30),
    "segments": True,
    "mask": "qk",
    "mask_mod": MASK_FUNCTION,
    "softcap": 8.0,
    "bias": "hqk",
    "alibi_slopes": True,
    "score_mod": CURVED_SCORE_FUNCTION,
    "dropout": 0.2,
}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def training(**options):
    return Program([Attention(**{"dtype": "f16", **options})], grad=True)


def tuned(machine, program, **tuning):
    entries = [
        {"target": "sm_90", "kernel": kernel, "tuning": own}
        for kernel, own in (("forward_*", SMALL_FORWARD), ("backward_*", tuning))
    ]
    return machine.compile(program, tuning_option(machine.folder / "tuning.json", *entries))


@pytest.mark.parametrize(
    ("dtype", "head_size", "value_size", "causal"),
    [
        ("f16", 40, 64, True),
        ("bf16", 128, 128, False),
        ("bf16", 192, 128, True),
        ("f16", 200, 256, True),
        long("bf16", 64, 64, False),
        long("f16", 128, 128, True),
        long("f16", 72, 8, False),
        long("f16", 24, 104, True),
        long("f16", 168, 192, False),
        long("bf16", 256, 256, False),
        long("bf16", 8, 256, True),
        long("f16", 256, 16, True),
        long("f16", 136, 56, True),
    ],
)
def test_each_tiling(sm_90, dtype, head_size, value_size, causal):
    sizes = {"head_size": head_size, "value_size": value_size}
    program = training(queries=170, keys=140, kv_heads=1, dtype=dtype, causal=causal, **sizes)
    run = sm_90.check(program, schedule_seed=3)
    # Only the largest heads leave no room to stage dQ.
    assert (run.executed(BULK_ADD) > 0) == (min(head_size, value_size) <= 192)


@pytest.mark.parametrize("head_size", [64, long(128), long(192), long(256)])
def test_every_variant_on_offer(sm_90, head_size):
    program = training(queries=330, keys=40, kv_heads=1, head_size=head_size)
    source = sm_90.folder / "offered.mlir"
    source.write_text(str(program))
    entries = sm_90.commands.tunings(source, "sm_90", "--grad")
    tunings = [entry["tuning"] for entry in entries if entry["kernel"].startswith("backward")]
    assert len(tunings) > 1
    for seed, tuning in enumerate(tunings):
        run = sm_90.check(program, artifact=tuned(sm_90, program, **tuning), schedule_seed=seed)
        (name,) = (name for name in run.emulator["launches"] if name.startswith("backward"))
        assert all(f"_{key}{value}" in name for key, value in tuning.items())


def test_there_are_five_products_and_hidden_tiles_are_skipped(sm_90):
    def products(**options):
        program = training(queries=256, heads=1, **options)
        entry = {"target": "sm_90", "kernel": "forward_*", "tuning": None}
        artifact = sm_90.compile(program, tuning_option(sm_90.folder / "tuning.json", entry))
        counts = sm_90.check(program, artifact=artifact, any_kernel=True).emulator["instructions"]
        shape = "wgmma.mma_async.sync.aligned.m64n{}k16"
        # Each of a warpgroup's four warps counts.
        return sum(
            64 * n * 16 * count // 4
            for opcode, count in counts.items()
            for n in (64, 128)
            if opcode.startswith(shape.format(n))
        )

    assert products() == 5 * 256 * 256 * 64
    assert products(causal=True) == 5 * 256 * 256 * 64 * 3 // 4


@pytest.mark.parametrize("head_size", [32, 256, long(128), long(192)])
def test_every_term_at_once(sm_90, head_size):
    shape = {"batch": 2, "queries": 100, "keys": 140, "kv_heads": 1, "head_size": head_size}
    program = training(**shape, **FEATURES)
    run = sm_90.check(program, artifact=tuned(sm_90, program), schedule_seed=head_size // 32)
    assert all(result.any() for result in run.results)


def random_program(rng):
    options = dict(rng.sample(list(FEATURES.items()), rng.randint(0, 3)))
    for name in "positions", "kv_lengths", "sinks", "deterministic":
        options[name] = rng.random() < 0.3
    for name in "head_size", "value_size":
        options[name] = 8 * rng.randint(1, rng.choice([8, 16, 32]))
    options |= {name: rng.randint(1, 300) for name in ("queries", "keys")}
    # One row might be all padding.
    options["batch"] = 3 if "segments" in options or options["kv_lengths"] else 1
    op = Attention(dtype=rng.choice(["f16", "bf16"]), kv_heads=rng.randint(1, 2), **options)
    return Program([op], grad=True, lse=rng.random() < 0.5)


def random_tuning(rng):
    """It may need too many registers or too much shared memory."""
    tiles = [
        {"warpgroups": 2, "queries": 16 * rng.randint(1, 8), "keys": 128},
        {"warpgroups": 2, "queries": 64, "keys": 16 * rng.randint(1, 7)},
        {"warpgroups": 3, "queries": 64, "keys": 48 * rng.randint(1, 2)},
    ]
    stages = {"stages": (2, 5), "cotangent_stages": (1, 3), "score_stages": (1, 2)}
    return rng.choice(tiles) | {name: rng.randint(*limits) for name, limits in stages.items()}


@pytest.mark.parametrize("seed", [0, 1, *map(long, range(2, 60))])
def test_any_tuning_that_is_accepted_is_right(sm_90, seed):
    rng = random.Random(seed)
    program, artifact = random_program(rng), None
    while artifact is None:
        try:
            artifact = tuned(sm_90, program, **random_tuning(rng))
        except CommandError as error:
            if "cannot take this tuning: these tiles" not in str(error):
                raise
    sm_90.check(program, program.random_inputs(seed), artifact, schedule_seed=seed)


@pytest.mark.parametrize("head_size", [32, 256, long(192)])
def test_phases_make_runs_bit_equal(sm_90, head_size):
    shape = {"queries": 150, "keys": 520, "heads": 1, "head_size": head_size}
    program = training(alibi_slopes=True, deterministic=True, **shape)
    artifact = sm_90.compile(program)
    first, second = (sm_90.check(program, artifact=artifact, schedule_seed=s) for s in (0, 5))
    assert first.equals(second)
    (launches,) = (n for name, n in first.emulator["launches"].items() if "backward" in name)
    assert launches > 1


def test_more_tiles_than_the_producer_classes_at_once(sm_90):
    program = training(queries=2100, keys=20, heads=1, head_size=16)
    sm_90.check(program, artifact=tuned(sm_90, program, queries=16))


@pytest.mark.parametrize("head_size", [16, 256])
def test_a_query_that_sees_no_key_may_have_any_cotangent(sm_90, head_size):
    program = training(queries=150, keys=20, heads=1, head_size=head_size, causal=True)
    artifact, inputs = sm_90.compile(program), program.random_inputs()
    clean = sm_90.check(program, inputs, artifact)
    q, dout = inputs[0], inputs[3]
    q[:, :130] = dout[:, :130] = np.nan
    assert sm_90.run(artifact, inputs, program.result_count).equals(clean)


@pytest.mark.parametrize(
    ("tuning", "message"),
    [
        ({"queries": 144}, "'queries' is 144, but must be from 16 to 128"),
        ({"keys": 72}, "'keys' is 72, but must be a multiple of 16"),
        ({"stages": 1}, "'stages' is 1, but must be from 2 to 8"),
        ({"keys": 96}, "2 warpgroups cannot share 80 queries by 96 keys"),
        ({"queries": 128}, "need 280 registers a thread, but there are 2"),
        ({"stages": 8}, "bytes of shared memory, but there are 232448"),
    ],
)
def test_a_tuning_that_cannot_work_is_refused(sm_90, tuning, message):
    with pytest.raises(CommandError, match=message):
        tuned(sm_90, training(queries=64, head_size=128), **tuning)
