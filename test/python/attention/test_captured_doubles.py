"""float64 in `score_mod` and `mask_mod`, against what NumPy computes for every pair."""

import functools
import math

import numpy as np
import pytest

import meshattn as ma
from meshattn._ir import _scalar
from meshattn._ir._tracing import Traced

S = 40
RANDOM = np.random.default_rng(0)
Q, K, V, DOUT = RANDOM.standard_normal((4, 1, S, 2, 16), np.float32)
INDICES = np.indices((1, 2, S, S))
SECONDS = 1.7e9 + np.cumsum(RANDOM.integers(1, 20, S)) * 0.1
NANOSECONDS = (SECONDS * 1e9).astype(np.int64)
ON_GPUS = [pytest.param(x, marks=pytest.mark.long) for x in ("sm_80", "sm_90")]
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def on(target):
    return {"target": target, "emulate": target != "cpu"}


def recent(b, h, i, j):
    return (SECONDS[i] >= SECONDS[j]) & (SECONDS[i] - SECONDS[j] <= 5.0)


def decay(score, b, h, i, j):
    return score - (SECONDS[i] - SECONDS[j]) * 0.1


@pytest.mark.parametrize("target", ["cpu", *ON_GPUS])
@pytest.mark.parametrize(
    "mask",
    [
        lambda b, h, i, j: SECONDS[j] <= 1.7e9 + 0.1 + i * 0.9,
        lambda b, h, i, j: NANOSECONDS[i] * 1e-9 - NANOSECONDS[j] / 1e9 <= 3.3,
        lambda b, h, i, j: np.floor(SECONDS[i] / 7) == np.ceil(SECONDS[j] / 7) - 1,
        lambda b, h, i, j: SECONDS[i].astype(np.int64) >= np.maximum(SECONDS[j], 1.7e9 + 3.7),
        lambda b, h, i, j: SECONDS[j] > np.where(i % 2 == 0, 1.7e9 + 10.1, 1.7e9 + 20.1),
        lambda b, h, i, j: (SECONDS[i] - 1.7e9 + 1e9).astype(np.float32) + 7e8 > SECONDS[j],
    ],
)
def test_a_mask_is_numpys(mask, target):
    expected = ma.attention(Q, K, V, mask=mask(*INDICES), target="cpu")
    close(ma.attention(Q, K, V, mask_mod=mask, **on(target)), expected)


@pytest.mark.long
@pytest.mark.parametrize(
    "where",
    [
        on("cpu") | {"mesh": ma.Mesh(cp=2), "q_spec": (None, "cp", None, None)},
        on("sm_80"),
        on("sm_90"),
    ],
)
def test_a_gradient_is_float64(where):
    dense = {"bias": decay(0, *INDICES), "mask": recent(*INDICES), "target": "cpu"}
    dq, dbias = ma.attention_grad(DOUT, Q, K, V, wrt=("q", "bias"), **dense)
    found = ma.attention_grad(
        DOUT, Q, K, V, score_mod=decay, mask_mod=recent, wrt=("q", SECONDS), **where
    )
    close(found[0], dq)
    assert found[1].dtype == np.float64
    close(found[1], 0.1 * (dbias.sum((0, 1, 2)) - dbias.sum((0, 1, 3))))


@pytest.mark.long
@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90"])
def test_tiles_are_classed_in_float64(target):
    times, size = 1.7e9 + np.arange(300.0), (1, 300, 1, 64)
    q, k, v, dout = RANDOM.standard_normal((4, *size)).astype(np.float16)
    table = np.sin(np.arange(300.0 * 300)).reshape(300, 300) + 1.7e9

    def mask(b, h, i, j):
        return (times[i] >= times[j]) & (times[i] - times[j] <= 5.0)

    def score(s, b, h, i, j):
        return s + (table[i, j] - 1.7e9)

    indices = np.indices((1, 1, 300, 300))
    dense = {"mask": mask(*indices), "bias": score(0, *indices), "target": "cpu"}
    expected = ma.attention_grad(dout, q, k, v, **dense)
    found = ma.attention_grad(dout, q, k, v, mask_mod=mask, score_mod=score, **on(target))
    for pair in zip(found, expected, strict=True):
        close(*pair, rtol=2**-7, atol=2**-7)


def erf(x):
    if isinstance(x, Traced):
        return Traced(_scalar.SHARED["erf"](x._scalar))
    return np.vectorize(math.erf)(x)


def arguments():
    """Pairs of every size and sign, and each pair of special values."""
    special = [0.0, -0.0, 1, -1, 2, -3, 0.5, 10, np.inf, -np.inf, np.nan, 5e-324, 1e308, 2.0**40]
    scales = np.concatenate([RANDOM.integers(-n, n, (2, 600)) for n in (3, 10, 60, 1020)], 1)
    spread = RANDOM.standard_normal(scales.shape) * 2.0**scales
    return np.concatenate([np.reshape(np.meshgrid(special, special), (2, -1)), spread], 1)


EXACT = "add subtract multiply divide sqrt floor ceil trunc minimum fmax remainder floor_divide"
NEAR = "exp exp2 expm1 log log2 log10 log1p power tanh sin cos"


@pytest.mark.long
@pytest.mark.parametrize("target", ["cpu", "sm_80"])
@pytest.mark.parametrize(
    ("function", "units"),
    [
        *((getattr(np, name), 0) for name in EXACT.split()),
        *((getattr(np, name), 3) for name in NEAR.split()),
        (erf, 8),
    ],
)
def test_each_op_has_float64s_precision(function, units, target):
    given = arguments()[: getattr(function, "nin", 1)]
    with np.errstate(all="ignore"):
        expected = function(*given)
        slack = np.nan_to_num(units * np.spacing(abs(expected)))

    def agrees(b, h, i, j):
        found = function(*(x[i] for x in given))
        both_nan = np.isnan(found) & np.isnan(expected[i])
        return (found == expected[i]) | (abs(found - expected[i]) <= slack[i]) | both_nan

    q, one = np.zeros((1, len(expected), 1, 1), np.float32), np.ones((1, 1, 1, 1), np.float32)
    positions = np.arange(len(expected))
    seen = ma.attention(q, one, one, mask_mod=agrees, q_positions=positions, **on(target))
    assert given[:, seen.ravel() == 0].T.tolist() == []


def test_jit_and_a_cache_take_them():
    expected = ma.attention(Q, K, V, mask=recent(*INDICES), target="cpu")

    @ma.jit(target="cpu")
    def attend(q, times):
        def mask(b, h, i, j):
            return (times[i] >= times[j]) & (SECONDS[i] - SECONDS[j] <= 5.0)

        return ma.attention(q, K, V, mask_mod=mask)

    close(np.asarray(attend(Q, SECONDS)), expected)
    cache = ma.KVCache(1, S, 2, 16, target="cpu")
    cache.append(K, V)
    close(cache.attend(Q, mask_mod=recent), expected)
    with pytest.raises(TypeError, match=r"times must be .* not float64, which only score_mod"):
        ma.jit(lambda times: times + 1, target="cpu")(SECONDS)
