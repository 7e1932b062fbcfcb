"""The schedule of Hopper's forward kernel: its variants, its planner and its padding."""

import json
from dataclasses import replace

import numpy as np
import pytest

from harness.commands import CommandError, tuning_option
from harness.functions import TERMS
from harness.program import Attention, Program, sharded

# Several items for each of the emulator's blocks, with tiles of every class.
PACKED = Attention(
    queries=300, keys=420, batch=2, kv_heads=1, dtype="f16", causal=True, segments=True
)
SMALL_TILES = {"queries": 64, "keys": 16, "pingpong": 0}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def compile_tuned(sm_90, program, tuning):
    entry = {"target": "sm_90", "kernel": "forward_*", "tuning": tuning}
    return sm_90.compile(program, tuning_option(sm_90.folder / "tuning.json", entry))


@pytest.mark.parametrize(
    "tuning",
    [
        {"queries": 192, "keys": 48, "stages": 3, "overlap": 1, "pingpong": 1},
        {"queries": 128, "keys": 80, "stages": 1, "overlap": 1, "pingpong": 1},
        {"queries": 128, "keys": 32, "stages": 1, "overlap": 0, "pingpong": 1},
        {"queries": 64, "keys": 256, "stages": 2, "overlap": 0, "pingpong": 0},
    ],
    ids=json.dumps,
)
def test_a_tuning_holds_under_any_order_of_warps(sm_90, tuning):
    program = Program([PACKED])
    artifact = compile_tuned(sm_90, program, tuning)
    first, *others = (sm_90.check(program, artifact=artifact, schedule_seed=s) for s in range(3))
    assert all(first.equals(other) for other in others)


@pytest.mark.long
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
def test_every_offered_variant_holds(sm_90, sizes, causal):
    op = replace(PACKED, batch=1, head_size=sizes[0], value_size=sizes[1], causal=causal)
    program = Program([op])
    source = sm_90.compile(program).with_suffix(".mlir")
    for seed, entry in enumerate(sm_90.commands.tunings(source, "sm_90")):
        artifact = compile_tuned(sm_90, program, entry["tuning"])
        sm_90.check(program, artifact=artifact, schedule_seed=seed)


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        ("bf16", (192, 128)),
        long("f16", (64, 64)),
        long("bf16", (128, 128)),
        long("f16", (256, 256)),
        long("bf16", (8, 200)),
    ],
    ids=str,
)
def test_every_term_at_once_in_each_step_of_a_ring(sm_90, dtype, sizes):
    ring = {"strategy": "ring", "shardings": sharded(tokens="cp", order="zigzag")}
    op = replace(PACKED, batch=1, dtype=dtype, head_size=sizes[0], value_size=sizes[1])
    program = Program([replace(op, **TERMS, **ring)], {"cp": 3})
    artifact = sm_90.compile(program)
    first, second = (sm_90.check(program, artifact=artifact, schedule_seed=s) for s in (0, 3))
    assert first.equals(second)


def test_the_planner_searches_a_long_row(sm_90):
    """Its 32 lanes take several rounds, of which some find nothing and some overfill the ring."""
    dense = Attention(queries=70, keys=1100, heads=1, dtype="f16", causal=True)
    program = Program([dense, replace(dense, window=(40, 0))])
    sm_90.check(program, artifact=compile_tuned(sm_90, program, SMALL_TILES), schedule_seed=1)


def test_hidden_tiles_are_skipped(sm_90):
    program = Program([Attention(queries=512, heads=1, dtype="f16", causal=True)])
    artifact = compile_tuned(sm_90, program, {"queries": 128, "keys": 128})
    tiles, warps, products = 1 + 2 + 3 + 4, 8, (64 + 128) // 16
    run = sm_90.check(program, artifact=artifact)
    assert run.executed("wgmma.mma_async") == tiles * warps * products


def test_items_that_see_nothing(sm_90):
    """They come between others, in a kernel alone and in each step of a ring."""
    alone = Attention(queries=400, keys=130, heads=3, dtype="f16", causal=True)
    ring = replace(alone, keys=400, strategy="ring", shardings=sharded(tokens="cp"))
    sm_90.check(Program([alone, ring], {"cp": 3}), schedule_seed=2)


@pytest.mark.parametrize("sizes", [(72, 136), long((128, 128))], ids=str)
def test_padding_has_no_effect(sm_90, sizes):
    op = replace(PACKED, head_size=sizes[0], value_size=sizes[1], causal=False, kv_lengths=True)
    program = Program([op])
    artifact, inputs = sm_90.compile(program), program.random_inputs()
    assert np.isnan(inputs[2]).any()
    runs = [sm_90.check(program, op.padded_with(inputs, x), artifact) for x in (0, np.nan, np.inf)]
    assert runs[0].equals(runs[1]) and runs[0].equals(runs[2])


@pytest.mark.parametrize(
    ("tuning", "message"),
    [
        ({"queries": 256}, "'queries' is 256, but must be from 64 to 192"),
        ({"keys": 100}, "'keys' is 100, but must be a multiple of 16"),
        ({"stages": 0}, "'stages' is 0, but must be from 1 to 4"),
        ({"overlap": 2}, "'overlap' is 2, but must be from 0 to 1"),
        ({"queries": 64}, "'pingpong' is 1, but must be 0 with 64 queries"),
        ({"stages": 4}, r"need \d+ bytes of shared memory, but there are 232448"),
        ({"queries": 192, "query_stages": 1}, r"need \d+ registers a thread, but there are 160"),
        ({"head_size": 64, "queries": 192, "keys": 208, "overlap": 0}, "130 registers for one"),
    ],
)
def test_a_tuning_that_cannot_work_is_refused(sm_90, tuning, message):
    tuning = dict(tuning)
    op = replace(PACKED, head_size=tuning.pop("head_size", 128))
    with pytest.raises(CommandError, match=message):
        compile_tuned(sm_90, Program([op]), tuning)
