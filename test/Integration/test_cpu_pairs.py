"""Decoding few rows multiplies pairs of 16 bits: bf16 as it is, and an int8 V as i16."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from harness.decoding import Decode, Decodes
from harness.program import Attention

STEP = Attention(queries=1, keys=256, batch=2, heads=4, kv_heads=2, dtype="bf16", kv_lengths=True)


def times(x, factor):
    x *= np.float32(factor)


def an_outlier_that_no_key_has(x):
    x.q[..., 3], x.k[..., 3] = 2.0**30, 0


def an_outlier_that_all_keys_share(x):
    x.q[..., 3], x.k[..., 3], x.k_scales[:] = 2.0**10, 1, 2.0**-5


def one_dominant_key(x):
    """The other weights are below half of an i16's step, and all pull the same way."""
    x.q[:], x.k[:], x.k_scales[:], x.v[:], x.v_scales[:] = 0, 0, 1, 100, 1
    x.q[..., 0], x.k[:, :, 0, :, 0] = x.q.shape[3] ** 0.5 // 1, 12


def a_dominant_key_of_no_value(x):
    one_dominant_key(x)
    x.v[:, :, 0] = 0


def greatest_sums(x):
    x.q[:], x.k[:], x.v[:], x.k_scales[:], x.v_scales[:] = 1, -128, -128, 2.0**-10, 1


CASES = {
    "plain": lambda x: None,
    "outlier": lambda x: times(x.q[..., 3], 64),
    "outlier of no key": an_outlier_that_no_key_has,
    "outlier of all keys": an_outlier_that_all_keys_share,
    "huge scores": lambda x: times(x.q, 2.0**40),
    "no scores": lambda x: times(x.q, 0),
    "huge q": lambda x: (times(x.q, 2.0**110), times(x.k_scales, 2.0**-110)),
    "tiny q": lambda x: (times(x.q, 2.0**-110), times(x.k_scales, 2.0**110)),
    "huge v": lambda x: times(x.v_scales, 2.0**110),
    "tiny v": lambda x: times(x.v_scales, 2.0**-110),
    "one large v": lambda x: times(x.v_scales[:, :, 0], 2.0**14),
    "dominant key": one_dominant_key,
    "dominant key of no value": a_dominant_key_of_no_value,
    "greatest sums": greatest_sums,
}


def run(cpu, launch):
    """Gives what runs the launch on inputs that `change` has changed."""
    artifact = cpu.compile(program := Decodes([launch]))

    def changed(change):
        inputs = program.random_inputs()
        change(SimpleNamespace(**dict(zip(launch.inputs, inputs, strict=True))))
        return inputs, cpu.run(artifact, inputs, 2).results

    return changed


@pytest.mark.parametrize(
    ("size", "dropout"),
    [(64, 0), *(pytest.param(*x, marks=pytest.mark.long) for x in [(32, 0), (96, 0.3), (576, 0)])],
)
def test_int8(cpu, size, dropout):
    launch = Decode(replace(STEP, head_size=size, dropout=dropout), splits=1, quantized=True)
    changed = run(cpu, launch)
    for name, change in CASES.items():
        inputs, results = changed(change)
        for verdict in launch.verdicts(inputs, *results).values():
            assert verdict.holds, f"{name}: {verdict}"

    # The first element reaches this many heads of the first request.
    def with_first(name, value):
        # Among many keys an infinite query has a score of +inf. One of -inf only hides its key.
        def change(x):
            x.kv_lengths.fill(200)
            if name:
                getattr(x, name).put(0, value)

        return changed(change)[1][0].reshape(-1, size)

    clean = with_first(None, None)
    for name, value, heads in [
        ("q", np.nan, 1),
        ("q", np.inf, 1),
        ("k_scales", np.nan, 2),
        *[("v_scales", x, 2) for x in (np.nan, np.inf) if not dropout],
    ]:
        out = with_first(name, value)
        assert not np.isfinite(out[:heads]).any(), name
        np.testing.assert_array_equal(out[heads:], clean[heads:])


def test_bf16(cpu):
    launch = Decode(replace(STEP, queries=3, head_size=96, value_size=32, dropout=0.3))
    changed = run(cpu, launch)
    for name in "plain", "outlier", "outlier of no key", "huge scores":
        inputs, results = changed(CASES[name])
        for verdict in launch.verdicts(inputs, *results).values():
            assert verdict.holds, f"{name}: {verdict}"
