"""The schedule of Hopper's forward kernel: its variants, its planner and its padding."""

import json
from dataclasses import replace

import numpy as np
import pytest

from harness.commands import CommandError, tuning_option
from harness.floats import round_to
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
        long({"threshold": 0, "bit_masks": 0}),
        long({"queries": 128, "keys": 48, "stages": 3, "cluster": 2}),
        long({"queries": 192, "keys": 64, "stages": 1, "cluster": 2}),
        long({"queries": 192, "keys": 96, "heads": 4}),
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


def check_in_three_orders(sm_90, program, tuning, inputs=None):
    artifact = compile_tuned(sm_90, program, tuning)
    first, *others = (sm_90.check(program, inputs, artifact, schedule_seed=s) for s in range(3))
    assert all(first.equals(other) for other in others)
    return first


def climbing_inputs(program, rise, start=0):
    """Scores that go up from `start` by `rise` powers of two with every 16 keys."""
    [op] = program.ops
    q, k, v = program.random_inputs()
    q /= 8
    q[..., :2] = 8
    k[..., 0] = (np.arange(k.shape[1]) // 16 * rise * np.log(2))[:, None]
    k[..., 1] = start
    return [round_to(op.dtype, x) for x in (q, k, v)]


def test_a_maximum_is_kept_until_the_threshold(sm_90):
    program = Program([Attention(queries=16, keys=208, heads=1, dtype="f16")])
    # Only a raise compares a row's peaks, with two shuffles for each of a thread's two rows.
    shuffles = {
        (rise, threshold): sm_90.check(program, climbing_inputs(program, rise), artifact).executed(
            "shfl.sync.bfly"
        )
        for threshold in (0, 8)
        for artifact in [compile_tuned(sm_90, program, SMALL_TILES | {"threshold": threshold})]
        for rise in (3.4, 20)
    }
    assert shuffles[20, 8] == shuffles[20, 0] == shuffles[3.4, 0]
    # Of 12 later tiles, every third.
    assert shuffles[3.4, 0] - shuffles[3.4, 8] == 4 * (12 - 4)


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_kept_maximum_holds_in_a_ring_and_at_large_scores(sm_90, dtype):
    ring = {"strategy": "ring", "shardings": sharded(tokens="cp")}
    program = Program([Attention(queries=96, heads=1, dtype=dtype, **ring)], {"cp": 2})
    artifact = compile_tuned(sm_90, program, SMALL_TILES)
    for seed, (rise, start) in enumerate([(7.5, 0), (3, -6e3), (3, 6e3), (200, 0), (-9, 0)]):
        sm_90.check(program, climbing_inputs(program, rise, start), artifact, schedule_seed=seed)


def test_a_row_does_not_depend_on_when_others_raise_their_maximum(sm_90):
    program = Program([Attention(queries=16, keys=96, heads=1, dtype="f16")])
    artifact, (q, k, v) = compile_tuned(sm_90, program, SMALL_TILES), climbing_inputs(program, 1)
    steep = q.copy()
    steep[:, 8:] *= 16
    calm, stirred = (sm_90.check(program, [x, k, v], artifact).results[0] for x in (q, steep))
    np.testing.assert_array_equal(calm[:, :8], stirred[:, :8])


@pytest.mark.parametrize(
    ("changes", "cuts"),
    [
        ({"causal": True}, True),
        long({"kv_lengths": True, "batch": 3}, True),
        long({"causal": True, "segments": True, "batch": 3}, None),
        long({"causal": True, "positions": True}, None),
        long({"causal": True, "window": (150, 0)}, True),
        long({"causal": True, "softcap": 5}, True),
        long({"causal": True, "scale": -0.1}, False),
    ],
    ids=str,
)
def test_masks_as_bits_change_no_result(sm_90, changes, cuts):
    program = Program([Attention(queries=150, keys=333, heads=1, dtype="f16", **changes)])
    tile = {"queries": 128, "keys": 144}
    bits = check_in_three_orders(sm_90, program, tile)
    tags = sm_90.check(program, artifact=compile_tuned(sm_90, program, tile | {"bit_masks": 0}))
    assert bits.equals(tags)
    assert cuts in (None, bits.executed("ld.shared.v2") < tags.executed("ld.shared.v2"))


@pytest.mark.parametrize("dtype", ["bf16", long("f16")])
def test_the_hardwares_tanh_holds_up_to_its_cap(sm_90, dtype):
    """The worst case is scores that all saturate, where the exact ones are equal."""
    safe = {"bf16": 8, "f16": 1}[dtype]
    for cap, limit, holds in (safe, safe, True), (64, safe, True), (64, 64, False):
        program = Program([Attention(queries=64, keys=2, heads=1, dtype=dtype, softcap=cap)])
        q, k, v = program.random_inputs()
        inputs = [np.abs(q) * 64, np.abs(k) * 8, v]
        artifact = compile_tuned(sm_90, program, SMALL_TILES | {"tanh_cap": limit})
        run = sm_90.run(artifact, inputs, program.result_count)
        assert bool(run.executed("tanh.approx")) == (cap <= limit)
        assert all(x.holds for x in program.verdicts(inputs, run.results).values()) == holds


def test_heads_share_a_tile(sm_90):
    """Packs of four straddle the groups of three, and the last is short."""
    op = Attention(queries=40, keys=100, heads=6, kv_heads=2, dtype="f16", causal=True)
    run = check_in_three_orders(sm_90, Program([op]), {"queries": 128, "keys": 112, "heads": 4})
    items, warps, products = 3 * 2, 8, (64 + 112) // 16
    assert run.executed("wgmma.mma_async") == items * warps * products


@pytest.mark.long
@pytest.mark.parametrize("tuning", [{"heads": 8}, {"heads": 2}, {"cluster": 2}], ids=json.dumps)
def test_shared_tiles_hold_with_every_term_in_a_ring(sm_90, tuning):
    terms = {name: x for name, x in TERMS.items() if "cluster" in tuning or "mask" not in name}
    ring = {"strategy": "ring", "shardings": sharded(tokens="cp", heads="tp", order="zigzag")}
    op = replace(PACKED, batch=1, queries=100, keys=140, heads=6, kv_heads=3, **terms, **ring)
    tile = {"queries": 128, "keys": 32}
    check_in_three_orders(sm_90, Program([op], {"cp": 3, "tp": 2}), tile | tuning)


def test_a_cluster_reads_its_keys_once(sm_90):
    """A cluster takes several items, and in the last of a head its second block has no queries."""
    op = Attention(queries=130, keys=70, batch=2, heads=1, dtype="f16", kv_lengths=True)
    tuning = SMALL_TILES | {"keys": 32, "cluster": 2}
    run = check_in_three_orders(sm_90, Program([op]), tuning)
    assert any("multicast" in opcode for opcode in run.emulator["instructions"])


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
        ({"threshold": 9}, "'threshold' is 9, but must be from 0 to 8"),
        ({"heads": 3}, "3 heads cannot share 128 queries"),
        ({"heads": 2, "cluster": 2}, "'heads' must be 1 in a cluster"),
        ({"heads": 2, "mask": "hqk"}, "'heads' must be 1 with a mask tensor"),
        ({"stages": 4}, r"need \d+ bytes of shared memory, but there are 232448"),
        ({"queries": 192, "query_stages": 1}, r"need \d+ registers a thread, but there are 160"),
        ({"head_size": 64, "queries": 192, "keys": 208, "overlap": 0}, "130 registers for one"),
    ],
)
def test_a_tuning_that_cannot_work_is_refused(sm_90, tuning, message):
    tuning = dict(tuning)
    op = replace(PACKED, head_size=tuning.pop("head_size", 128), mask=tuning.pop("mask", None))
    with pytest.raises(CommandError, match=message):
        compile_tuned(sm_90, Program([op]), tuning)
