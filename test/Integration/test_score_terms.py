"""The forward kernel's masks and score terms on one device, across tiles and at their extremes."""

from dataclasses import replace

import numpy as np
import pytest

from harness.functions import MASK_FUNCTION, SCORE_FUNCTION
from harness.program import Attention, Program

SMALL = Attention(queries=70, keys=230, heads=2, kv_heads=1, head_size=16)


def with_inputs(op, **given):
    inputs = dict(zip(op.inputs, Program([op]).random_inputs(), strict=True))
    return Program([op]), list((inputs | given).values())


@pytest.mark.parametrize(("dtype", "bias_type"), [("f32", "bf16"), ("f16", "f16"), ("bf16", "f32")])
def test_every_term_at_once(machine, dtype, bias_type):
    flags = ("positions", "segments", "kv_lengths", "alibi_slopes", "sinks")
    op = replace(
        SMALL,
        batch=2,
        dtype=dtype,
        window=(150, 40),
        softcap=2.5,
        bias="bhqk",
        bias_type=bias_type,
        mask="bqk",
        score_mod=SCORE_FUNCTION,
        mask_mod=MASK_FUNCTION,
        **dict.fromkeys(flags, True),
    )
    machine.check(Program([op]))


def test_window_edges_at_every_offset_in_a_run(machine):
    windows = [(left, 40 - left) for left in range(17)] + [(0, 0), (130, -1), (-1, 3), (200, 200)]
    machine.check(Program([replace(SMALL, heads=1, dtype="f16", window=w) for w in windows]))


@pytest.mark.parametrize(
    "window", [(-1, 0), (0, -1), (2**30, 2**31 - 2), (2**31 - 1, 0), (2**31, 2**31 - 1)]
)
def test_positions_that_are_farthest_apart(machine, window):
    op = replace(SMALL, queries=5, keys=5, positions=True, alibi_slopes=True, window=window)
    ends = np.int32([[-(2**30), 1 - 2**30, 0, 2**30 - 1, 2**30]])
    slopes = np.float32([2**-30, 0])
    machine.check(*with_inputs(op, q_positions=ends, kv_positions=ends, alibi_slopes=slopes))


def test_a_bias_that_masks(machine):
    """Only -inf hides a key. A row of the least finite number still sees them all."""
    op = replace(SMALL, dtype="f16", bias="qk")
    bias = np.zeros(op.shape("bias"), np.float32)
    for row, low in enumerate([-np.inf, np.finfo(np.float32).min, -1e30]):
        bias[..., row, :] = bias[..., row + 3, :200] = bias[..., row + 6, 5:] = low
    q = np.zeros(op.shape("q"), np.float32)
    program, inputs = with_inputs(op, bias=bias, q=q)
    out, lse = machine.check(program, inputs).results
    assert not out[0, 0].any()
    np.testing.assert_array_equal(lse[0, 0, :3], bias[0, 0, :3, 0])


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_sinks_far_from_the_scores(machine, dtype):
    sinks = np.float32([-np.inf, -200, 0, 80, 200])
    op = replace(SMALL, queries=40, keys=30, heads=len(sinks), dtype=dtype, causal=True, sinks=True)
    out, lse = machine.check(*with_inputs(op, sinks=sinks)).results
    assert not out[0, :10].any()
    np.testing.assert_array_equal(lse[0, :, 0], sinks)


def test_softcap_from_linear_to_saturated(machine):
    pairs = [(0.25, 1e6), (0.25, 50.0), (8.0, 50.0), (-8.0, 5.0), (1e4, 0.5), (0.0, 1.0)]
    machine.check(Program([replace(SMALL, scale=scale, softcap=cap) for scale, cap in pairs]))


def test_tiles_outside_a_window_are_skipped(sm_80):
    def products(window):
        op = Attention(queries=1024, heads=1, head_size=16, dtype="f16", window=window)
        return sm_80.check(Program([op])).executed("mma.sync")

    # Each 128 queries reach 256 keys, or 192 at either end.
    assert products((64, 64)) / products(None) == (6 * 256 + 2 * 192) / (8 * 1024)
