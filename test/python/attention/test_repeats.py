"""What makes a call quick: checks that are not repeated, and views that are not copied."""

import numpy as np
import pytest

import meshattn as ma
from meshattn._native import kind_of
from meshattn._runtime._executable import Executable


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_kinds_differ_in_all_but_arrays_values():
    x, cycle = np.zeros((2, 3), np.float32), []
    cycle.append(cycle)
    arrays = x, x.T, x[None], x.astype(np.int32), np.broadcast_to(x[0], x.shape)
    plain = None, 1, 1.0, True, 0.0, -0.0, "1", (1,), [1], ((1,), 2), ((1, 2),), {"a": 1}, {"b": 1}
    kinds = {kind_of(each, np.ndarray, ()) for each in (*arrays, *plain)}
    assert None not in kinds and len(kinds) == len(arrays) + len(plain)
    assert kind_of(x + 1, np.ndarray, ()) in kinds
    for unknown in object(), 2**64, x.astype(">f4"), cycle, {1: 1}, "\ud800":
        assert kind_of([unknown], np.ndarray, ()) is None


def test_a_repeated_call_is_still_checked():
    q = normal(1, 5, 2, 16)
    good = {"causal": True, "kv_lengths": np.array([5]), "dropout": 0.5, "seed": 1}
    assert not np.array_equal(*(ma.attention(q, q, q, **good | {"seed": n}) for n in (1, 2)))
    for bad in {"causal": 1.0}, {"kv_lengths": np.array([6])}, {"seed": -1}, {"seed": True}:
        with pytest.raises((TypeError, ValueError), match=f"{next(iter(bad))} must"):
            ma.attention(q, q, q, **good | bad)


def test_a_window_that_is_an_array_is_read_in_each_call():
    q, window = normal(1, 5, 2, 16), np.array([0, 0])
    for window[0] in 1, 3:
        expected = ma.attention(q, q, q, window=window.tolist())
        np.testing.assert_array_equal(ma.attention(q, q, q, window=window), expected)


@pytest.mark.parametrize(
    ("view", "is_copied"),
    [
        (lambda: normal(2, 2, 300, 16).swapaxes(1, 2), False),
        (lambda: normal(2, 400, 2, 16)[:, 7:307], False),
        (lambda: normal(2, 300, 2, 48)[..., 16:32], False),
        (lambda: np.broadcast_to(normal(1, 300, 1, 16), (2, 300, 2, 16)), False),
        (lambda: normal(2, 300, 2, 20)[..., 1:17], True),
        (lambda: normal(2, 300, 2, 17)[..., :16], True),
        (lambda: normal(2, 300, 2, 32)[..., ::2], True),
        (lambda: normal(2, 300, 2, 16)[:, ::-1], True),
    ],
)
def test_views(monkeypatch, view, is_copied):
    def both_passes(x):
        keywords = {"causal": True, "target": "cpu"}
        out, lse = ma.attention(x, x, x, return_lse=True, **keywords)
        return out, *ma.attention_grad(x, x, x, x, out=out, lse=lse, **keywords)

    expected, copies, run_on = both_passes(view().copy()), [], Executable._run_on

    def counted(self, bind, sized):
        run_on(self, bind, sized)
        copies.append(self._loaded[1].run(bind(None), sized))

    monkeypatch.setattr(Executable, "_run_on", counted)
    for found, wanted in zip(both_passes(view()), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)
    assert copies == ([3, 4] if is_copied else [0, 0])


def test_jit_tells_calls_apart():
    total = ma.jit(lambda tree, n: tree["a"] - 2 * tree["b"] + n, target="cpu")
    x, y = normal(3), normal(2, 3)[1]
    trees = [{"a": x, "b": y}, {"b": x, "a": y}, {"a": x.astype(">f4"), "b": y}]
    trees += [{"a": x[:1], "b": y}, ma.device_put(trees[0], target="cpu")]
    for n in 1, 2, 0.5, 1.5:
        for tree in trees:
            wanted = np.asarray(tree["a"]) - 2 * np.asarray(tree["b"]) + n
            np.testing.assert_allclose(total(tree, n), wanted, atol=1e-6)


def test_large_results_share_no_memory():
    plus = ma.jit(lambda x, n: x + n, target="cpu")
    x, held = np.zeros(3 << 18, np.float32), {}
    for n in range(6):
        held[n] = plus(x, n)
        held.pop(n - 3, None)
        assert all((np.asarray(result) == number).all() for number, result in held.items())
