"""Reductions and maps over the same rows, which one kernel runs, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import meshattn as ma

MACHINES = [{}, {"target": "sm_80", "emulate": True}]


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def normalized(x):
    centered = x - x.mean(-1, keepdims=True)
    scale = 1 / np.sqrt((centered**2).mean(-1, keepdims=True) + 1e-5)
    return centered * scale, scale


def interrupted(x):
    """Ops between the members, which read them across the rows or out of step."""
    total = (x * x).sum(-1, keepdims=True)
    scaled = x / total
    columns = scaled.sum(0)
    peak = (scaled * x).max(-1, keepdims=True)
    return scaled - peak, columns, peak * scaled[..., ::-1] + columns, total, x.argmax(-1)


@pytest.mark.parametrize("machine", MACHINES, ids=["cpu", "sm_80"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 5, 37), np.float32),
        pytest.param((9, 200), ml_dtypes.bfloat16, marks=pytest.mark.long),
    ],
)
def test_norms_and_their_gradients(machine, shape, dtype):
    random = np.random.default_rng(0)
    given = [random.standard_normal(size).astype(dtype) for size in (shape, shape[-1], shape)]

    @ma.jit(**machine)
    def both(x, w, dy):
        y, (dx, dw) = ma.vjp(ma.layer_norm, (x, w), dy)
        p, (ds,) = ma.vjp(ma.softmax, (x,), dy)
        return y, dx, dw, p, ds

    x, w, dy = (each.astype(np.float64) for each in given)
    (unit, scale), p, g = normalized(x), softmax(x), dy * w
    dx = scale * (g - g.mean(-1, keepdims=True) - unit * (g * unit).mean(-1, keepdims=True))
    dw = (dy * unit).reshape(-1, shape[-1]).sum(0)
    expected = unit * w, dx, dw, p, p * (dy - (dy * p).sum(-1, keepdims=True))
    for actual, exact in zip(both(*given), expected, strict=True):
        bound = 4 * float(ml_dtypes.finfo(dtype).eps) * abs(exact).max()
        np.testing.assert_allclose(np.asarray(actual).astype(np.float64), exact, rtol=0, atol=bound)


@pytest.mark.parametrize("machine", MACHINES, ids=["cpu", "sm_80"])
def test_ops_between_the_members(machine):
    x = np.random.default_rng(0).standard_normal((20, 20), np.float32)
    for actual, exact in zip(ma.jit(interrupted, **machine)(x), interrupted(x), strict=True):
        np.testing.assert_allclose(actual, exact, rtol=1e-5, atol=1e-6)
