"""What attention means, in NumPy, and how close to it a result must be.

One unfused statement of attention is evaluated twice: in f64, which is the reference, and with
every intermediate tensor rounded to the program's type, whose error sets the tolerance. It shares
nothing with the compiler. A new feature is a field of `Meaning` and a line of one of its methods.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from harness.floats import EPSILON, Array, FloatType, round_to

# The most scores held at once, unless a single row of queries has more.
CHUNK_SCORES = 1 << 21


@dataclass(frozen=True)
class Meaning:
    causal: bool = False
    scale: float | None = None

    def visible(self, query_positions: Array, key_positions: Array) -> Array:
        """A [queries, keys] mask."""
        mask = np.ones((len(query_positions), len(key_positions)), dtype=bool)
        if self.causal:
            mask &= key_positions <= query_positions[:, None]
        return mask

    def scores(self, products: Array, head_size: int) -> Array:
        """Turns the [batch, heads, queries, keys] products of q and k into scores."""
        scale: float = head_size**-0.5 if self.scale is None else self.scale
        return products * scale


class Result(NamedTuple):
    out: Array
    lse: Array


def attention(
    q: Array,
    k: Array,
    v: Array,
    meaning: Meaning,
    *,
    dtype: FloatType | None = None,
    rows: Array | None = None,
) -> Result:
    """Attention for the queries `rows` (default: all), in f64 or unfused in `dtype`."""
    batch, queries, heads, head_size = q.shape
    _, keys, kv_heads, value_size = v.shape
    rows = np.arange(queries) if rows is None else rows
    working = np.float64 if dtype is None else np.float32
    store: Callable[[Array], Array] = np.asarray if dtype is None else partial(round_to, dtype)

    # [batch, KV heads, heads of the group, tokens, dim]; K and V broadcast over the group.
    def by_head(tensor: Array) -> Array:
        grouped = tensor.reshape(*tensor.shape[:2], kv_heads, -1, tensor.shape[3])
        return np.ascontiguousarray(grouped.transpose(0, 2, 3, 1, 4), dtype=working)

    q, k, v = by_head(q[:, rows]), by_head(k), by_head(v)
    out = np.zeros((batch, heads, len(rows), value_size), working)
    lse = np.full((batch, heads, len(rows)), -np.inf, working)
    step = max(1, CHUNK_SCORES // (batch * heads * keys))
    for start in range(0, len(rows), step):
        chunk = slice(start, start + step)
        visible = meaning.visible(rows[chunk] + keys - queries, np.arange(keys))
        (seen,) = np.nonzero(visible.any(axis=0))
        if not len(seen):
            continue
        span = slice(seen[0], seen[-1] + 1)

        products = store(q[..., chunk, :] @ k[..., span, :].swapaxes(-1, -2))
        scores = meaning.scores(products.reshape(batch, heads, *products.shape[-2:]), head_size)
        scores = np.where(visible[:, span], store(scores), -np.inf)
        # Rows that see no key take the log of 0, and in f16 the products can overflow.
        with np.errstate(divide="ignore", invalid="ignore"):
            peak = scores.max(axis=-1, keepdims=True)
            weights = np.exp(scores - np.where(np.isneginf(peak), 0, peak))
            total = weights.sum(axis=-1, keepdims=True)
            lse[..., chunk] = (peak + np.log(total))[..., 0]
            weights = store(weights / np.where(total == 0, 1, total))
            mixed = weights.reshape(products.shape) @ v[..., span, :]
        out[..., chunk, :] = store(mixed).reshape(batch, heads, -1, value_size)
    return Result(out.swapaxes(1, 2), lse)


@dataclass(frozen=True)
class Verdict:
    error: float
    tolerance: float

    @property
    def holds(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return f"error {self.error:.2e}, tolerance {self.tolerance:.2e}"


def _errors(actual: Array, exact: Array) -> Array:
    """Equal infinities differ by 0, and a NaN differs from anything by infinity."""
    if actual.shape != exact.shape:
        raise ValueError(f"the result has shape {actual.shape}, not {exact.shape}")
    with np.errstate(invalid="ignore"):
        errors = np.where(actual == exact, 0, np.abs(actual - exact))
    return np.where(np.isnan(errors), np.inf, errors)


def _largest_finite(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def judge(actual: Array, exact: Array, unfused: Array, dtype: FloatType) -> Verdict:
    """The tolerance is twice the unfused computation's largest error, plus a floor.

    Where the unfused computation overflows, it earns no allowance.
    """
    floor = max(EPSILON[dtype], 2e-6) * max(1, _largest_finite(exact))
    tolerance = 2 * _largest_finite(_errors(unfused, exact)) + floor
    return Verdict(float(_errors(actual, exact).max(initial=0)), tolerance)


class Oracle:
    """Judges any number of results for one set of inputs, which must be values of `dtype`."""

    def __init__(
        self,
        q: Array,
        k: Array,
        v: Array,
        meaning: Meaning,
        dtype: FloatType,
        sample: int | None = None,
    ) -> None:
        """With `sample`, looks only at that many queries, spread from the first to the last."""
        queries = q.shape[1]
        self._rows = np.linspace(0, queries - 1, min(queries, sample or queries)).round()
        self._rows = self._rows.astype(int)
        self._dtype = dtype
        self._exact = attention(q, k, v, meaning, rows=self._rows)
        self._unfused = attention(q, k, v, meaning, rows=self._rows, dtype=dtype)

    def out(self, actual: Array) -> Verdict:
        return judge(actual[:, self._rows], self._exact.out, self._unfused.out, self._dtype)

    def lse(self, actual: Array) -> Verdict:
        return judge(actual[..., self._rows], self._exact.lse, self._unfused.lse, self._dtype)
