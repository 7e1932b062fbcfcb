"""Arrays that score and mask functions close over, changed in place between calls under `jit`."""

import functools
import importlib

import numpy as np
import pytest

import meshattn as ma

S = 24
RANDOM = np.random.default_rng(0)
Q, K, V = RANDOM.standard_normal((3, 1, S, 2, 16), np.float32)
INDICES = np.indices((1, 2, S, S))
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def dense(mask, q=Q):
    return ma.attention(q, K, V, mask=np.broadcast_to(mask(*INDICES), (1, 2, S, S)), target="cpu")


@pytest.mark.parametrize(
    ("written", "traces"),
    [
        (lambda ids, i, j: ids[0, i] == ids[0, j], 1),
        (lambda ids, i, j: ids[1][::-1][i] == ids.T[j, 0], 1),
        (lambda ids, i, j: (ids + 1)[0, i] > ids[0, j], 3),
        (lambda ids, i, j: np.cumsum(ids)[i] % 3 == ids[0, j], 3),
        (lambda ids, i, j: ids.astype(np.int32)[0, i] == ids[0, j], 3),
        (lambda ids, i, j: j < ids[0, :8].sum() + ids[1, i], 3),
        (lambda ids, i, j: j < np.asarray(ids)[0, :8].sum() + ids[1, i], 3),
        (lambda ids, i, j: np.broadcast_to(ids, (3, 2, S))[2, 0, i] == ids[0, j], 1),
        (lambda ids, i, j: j <= ids[0, 0] + ids[0, 1] + ids[1, i], 3),
    ],
)
def test_a_change_is_seen(written, traces):
    ids, traced = np.zeros((2, S), np.int64), []

    def mask(b, h, i, j):
        return written(ids, i, j)

    @ma.jit(target="cpu")
    def attend(q):
        traced.append(q)
        return ma.attention(q, K, V, mask_mod=mask)

    for _ in range(3):
        ids[:] = RANDOM.integers(0, 3, ids.shape)
        close(np.asarray(attend(Q)), dense(mask))
        close(np.asarray(attend(Q)), dense(mask))
    assert len(traced) == traces


@pytest.mark.parametrize(
    "derive",
    [
        np.asarray,
        lambda x: np.array([x, x]).sum(0),
        lambda x: np.broadcast_to(x, (2, S)).sum(0),
        lambda x: K[0, :, 0, 0][x],
        lambda x: np.array_equal(x, 0 * K[0, :, 0, 0]),
        lambda x: len(x.nonzero()[0]),
        lambda x: x.dot(np.ones(S)),
        lambda x: 1 in x,
        lambda x: x.view(np.ndarray),
        lambda x: x.flat[0],
    ],
)
def test_what_is_computed_from_an_indexed_array_is_not_stale(derive):
    ids = np.zeros(S, np.int64)

    def mask(b, h, i, j):
        return ids[j] < np.sum(derive(ids) + 0)

    lowered = ma.jit(lambda q: ma.attention(q, K, V, mask_mod=mask), target="cpu").lower(Q)
    assert not lowered._trace.is_stale()
    ids[::2] = 1
    assert lowered._trace.is_stale()


@pytest.mark.long
def test_through_a_gradient_a_scan_and_a_checkpoint():
    times, keep = 1.7e9 + np.arange(S), np.ones(S, bool)

    def loss(q, **keywords):
        layer = ma.checkpoint(lambda x: ma.attention(x, K, V, **keywords))
        return (ma.scan(lambda x, _: (layer(x), None), q, length=2)[0] ** 2).sum()

    def score(s, b, h, i, j):
        return s - abs(times[i] - times[j]) * 0.1

    def mask(b, h, i, j):
        return keep[j]

    split = {"mesh": ma.Mesh(cp=2), "in_specs": ((None, "cp", None, None),), "target": "cpu"}
    found = ma.jit(lambda q: ma.grad(loss)(q, score_mod=score, mask_mod=mask), **split)
    expected = ma.jit(lambda q, x, y: ma.grad(loss)(q, bias=x, mask=y), target="cpu")
    for _ in range(2):
        bias = score(0, *INDICES).astype(np.float32)
        close(np.asarray(found(Q)), np.asarray(expected(Q, bias, mask(*INDICES))))
        times += RANDOM.standard_normal(S)
        keep[::3] = False


@pytest.mark.long
def test_an_array_that_is_refilled_while_tracing_is_read_as_it_was():
    limits = np.zeros(S, np.int32)

    @ma.jit(target="cpu")
    def attend(q):
        for limit in 3, 9:
            limits[:] = limit
            q = ma.attention(q, K, V, mask_mod=lambda b, h, i, j: j < limits[i])
        return q

    first = dense(lambda b, h, i, j: j < 3)
    close(np.asarray(attend(Q)), dense(lambda b, h, i, j: j < 9, first))


def test_what_is_exported_has_the_values_of_that_moment(tmp_path):
    keep, times = np.ones(S, bool), 1.7e9 + np.arange(S)

    def mask(b, h, i, j):
        return keep[j] & (times[i] >= times[j])

    lowered = ma.jit(lambda q: ma.attention(q, K, V, mask_mod=mask), target="cpu").lower(Q)
    run = lowered.compile()
    keep[1::2] = False
    close(np.asarray(run(Q)), expected := dense(mask))
    lowered.save(tmp_path / "saved.mattn")
    keep[:] = True
    close(np.reshape(ma.load(tmp_path / "saved.mattn")(Q), Q.shape), expected)


@pytest.mark.long
@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_other_libraries_functions_see_a_change(library):
    ops, ids = importlib.import_module(library), np.zeros(S, np.int32)
    held = ops.from_numpy(ids) if library == "torch" else ids

    def mask(b, h, i, j):
        return ops.asarray(held)[i] == held[j]

    attend = ma.jit(lambda q: ma.attention(q, K, V, mask_mod=mask), target="cpu")
    for _ in range(2):
        ids[:] = RANDOM.integers(0, 3, S)
        close(np.asarray(attend(Q)), dense(lambda b, h, i, j: ids[i] == ids[j]))


@pytest.mark.long
@pytest.mark.parametrize(("derive", "traces"), [(lambda x: x[:S], 1), (lambda x: x + 0, 2)])
def test_what_pytorch_computes_from_a_tensor_is_not_stale(derive, traces):
    ids, traced = importlib.import_module("torch").zeros(S).long(), []

    @ma.jit(target="cpu")
    def attend(q):
        traced.append(q)
        return ma.attention(q, K, V, mask_mod=lambda b, h, i, j: ids[j] == derive(ids)[i])

    for _ in range(2):
        ids.random_(3)
        close(np.asarray(attend(Q)), dense(lambda b, h, i, j: ids.numpy()[i] == ids.numpy()[j]))
    assert len(traced) == traces
