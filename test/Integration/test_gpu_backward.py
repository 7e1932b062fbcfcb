"""The GPU's backward schedule: each tiling, its pipeline, its lists of tiles and its phases."""

import numpy as np
import pytest

from harness.program import Attention, Program


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def training(**options):
    return Program([Attention(**options)], grad=True)


@pytest.mark.parametrize(
    ("dtype", "head_size", "value_size"),
    [
        ("bf16", 128, 128),
        ("f16", 250, 199),
        ("f32", 19, 5),
        long("f16", 64, 64),
        long("f16", 80, 40),
        long("bf16", 192, 128),
        long("bf16", 168, 192),
        long("bf16", 8, 256),
        long("f32", 64, 64),
        long("f32", 128, 128),
        long("f32", 160, 144),
        long("f32", 256, 256),
        long("f32", 255, 1),
    ],
)
def test_each_tiling(sm_80, dtype, head_size, value_size):
    sizes = {"head_size": head_size, "value_size": value_size}
    program = training(queries=100, keys=140, kv_heads=1, dtype=dtype, causal=True, **sizes)
    run = sm_80.check(program, schedule_seed=3)
    assert (run.executed("mma.sync") > 0) == (dtype != "f32")
    assert run.executed("red.global.add.f32") > 0


def test_there_are_five_products_and_hidden_tiles_are_skipped(sm_80):
    run = sm_80.check(training(queries=256, heads=1, head_size=16, dtype="f16", causal=True))
    # Tiles of 128 keys or queries leave three quarters of the pairs, in either pass.
    one_product = 256 * 256 * 16 // (16 * 8 * 16) * 3 // 4
    # dQ's is as wide as a line of shared memory, which is four times these heads.
    assert run.executed("mma.sync") == (2 + 4 + 4) * one_product


@pytest.mark.parametrize(("dtype", "head_size"), [("f16", 32), long("f32", 256)])
def test_phases_make_runs_bit_equal(sm_80, dtype, head_size):
    shape = {"queries": 150, "keys": 300, "kv_heads": 1, "head_size": head_size}
    program = training(dtype=dtype, alibi_slopes=True, deterministic=True, **shape)
    artifact = sm_80.compile(program)
    first, second = (sm_80.check(program, artifact=artifact, schedule_seed=s) for s in (0, 5))
    assert first.equals(second)
    (launches,) = (n for name, n in first.emulator["launches"].items() if "backward" in name)
    assert launches >= 3


def test_more_tiles_than_a_list_holds(sm_80):
    sm_80.check(training(queries=4200, keys=20, heads=1, head_size=16, dtype="f16"))


@pytest.mark.parametrize(("dtype", "softcap"), [("f16", None), ("bf16", 9.0), long("f32", None)])
def test_a_query_that_sees_no_key_may_have_any_cotangent(sm_80, dtype, softcap):
    shape = {"queries": 64, "keys": 20, "heads": 1, "head_size": 16}
    program = training(dtype=dtype, causal=True, softcap=softcap, **shape)
    artifact, inputs = sm_80.compile(program), program.random_inputs()
    clean = sm_80.check(program, inputs, artifact)
    q, dout = inputs[0], inputs[3]
    q[:, :44] = dout[:, :44] = np.nan
    assert sm_80.run(artifact, inputs, program.result_count).equals(clean)
