"""`score_mod` and `mask_mod` in jax.numpy, against dense JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import meshattn.jax as maj
from meshattn._runtime import _steps
from meshattn.jax import _replay

B, S, H = 2, 48, 2
RANDOM = np.random.default_rng(0)
Q, K, V, DOUT = RANDOM.standard_normal((4, B, S, H, 16), np.float32)
TABLE = RANDOM.standard_normal((H, 16), np.float32)
IDS = np.sort(RANDOM.integers(0, 3, (B, S), np.int32))


def for_each(function, *sizes):
    for axis in reversed(range(len(sizes))):
        function = jax.vmap(function, [0 if n == axis else None for n in range(len(sizes))])
    return function(*map(jnp.arange, sizes))


def dense(q, k, v, score_mod, mask_mod):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4
    final = for_each(
        lambda *i: jnp.where(mask_mod(*i), score_mod(scores[i], *i), -jnp.inf), B, H, S, S
    )
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(final), v)


def layer(attend, q, k, v, table, ids):
    return attend(
        q,
        k,
        v,
        score_mod=lambda s, b, h, pq, pk: s + jnp.tanh(table)[h, jnp.clip(pq - pk, -8, 7)],
        mask_mod=lambda b, h, pq, pk: ids[b][pq] == ids[b, pk],
    )


def both_passes(function, *arrays):
    out, pull_back = jax.vjp(lambda *x: function(*x, arrays[-1]), *arrays[:-1])
    return out, *pull_back(DOUT)


def placed(where):
    mesh, tokens = jax.sharding.Mesh(jax.devices()[:2], ("cp",)), P(None, "cp")
    if where == "alone":
        return functools.partial(layer, maj.attention)
    split = functools.partial(layer, functools.partial(maj.attention, mesh=mesh, q_spec=tokens))
    if where == "mesh":
        return split
    specs = {"in_specs": (tokens, tokens, tokens, P(), P()), "out_specs": tokens}
    return jax.shard_map(split, mesh=mesh, check_vma=where == "shard_map", **specs)


@pytest.mark.parametrize(
    "where",
    ["shard_map", *(pytest.param(x, marks=pytest.mark.long) for x in ("alone", "mesh", "untyped"))],
)
def test_captured_tracers(where):
    ours = jax.jit(functools.partial(both_passes, placed(where)))
    theirs = jax.jit(functools.partial(both_passes, functools.partial(layer, dense)))
    for arrays in (Q, K, V, TABLE, IDS), (Q, K, V, TABLE[::-1] * 2, IDS[::-1]):
        for actual, expected in zip(ours(*arrays), theirs(*arrays), strict=True):
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)


def test_a_new_value_or_length_compiles_nothing(monkeypatch):
    built, export, state = [], _steps.export, {}
    monkeypatch.setattr(_steps, "export", lambda *x: built.append(x) or export(*x))
    functions = {
        "score_mod": lambda s, b, h, pq, pk: jnp.sin(s) * state["gain"] + state["table"][pq - pk],
        "mask_mod": lambda b, h, pq, pk: pk != 1,
    }
    for length in 5, 16:
        state |= {"table": jnp.asarray(TABLE[0, :length]), "gain": jnp.asarray(length / 8)}
        expected = jax.jit(lambda: dense(Q, K, V, **functions))()
        np.testing.assert_allclose(maj.attention(Q, K, V, **functions), expected, 1e-4, 1e-5)
    assert len(built) == 1


GRID = jnp.arange(60).reshape(5, 3, 4) ** 2 % 17
FUNCTIONS = [
    lambda x, y: x // 3 + x % -5 + jax.lax.rem(x, 4) + jnp.sign(x) * (y << 2) + (x * 2**29) % 11,
    lambda x, y: ((x.astype(jnp.uint32) * jnp.uint32(2654435761)) >> 24).astype(int) + x**2,
    lambda x, y: GRID[x][y, -1] + GRID[:, 1][x][1:][y] + GRID[x].T[y].sum() + GRID[x, :, y].max(),
    lambda x, y: jnp.any(GRID[x, 0] == y) + jnp.stack([x, y])[y] + GRID[x].ravel()[y],
    lambda x, y: GRID[x, jnp.array([2, 0]), y].sum() + jnp.take(GRID[0, 0], x, fill_value=-3),
    lambda x, y: jax.nn.gelu(x / 4) + jax.nn.gelu(y / 4, False) + jax.nn.softplus(x / 2),
    lambda x, y: jax.nn.relu(x / 3) + jax.nn.sigmoid(y / 2) + jnp.round(x / 2) + 2.0**y,
    lambda x, y: jnp.dot(GRID[x, 0] / 7, GRID[y, 1] / 3) + jnp.arange(4.0)[y] + jnp.log1p(abs(x)),
    lambda x, y: jnp.select([x > y, x > 0], [x, y], 3) + GRID[x, 1].argmax() + GRID[x, 0, ::-1][y],
]


@pytest.mark.long
def test_primitives():
    """With one key the log-sum-exp is the score. Head h computes function h."""
    q, positions = np.zeros((16, 16, len(FUNCTIONS), 16), np.float32), np.arange(-8, 8)
    _, actual = maj.attention(
        *(q, q[:, :1, :1], q[:, :1, :1]),
        score_mod=lambda s, b, h, pq, pk: jnp.stack([f(pq, pk) * 1.0 for f in FUNCTIONS])[h],
        q_positions=positions,
        kv_positions=positions[:, None],
        return_lse=True,
    )
    every = jax.jit(lambda: for_each(lambda y, x: [f(x - 8, y - 8) for f in FUNCTIONS], 16, 16))
    for head, expected in enumerate(every()):
        np.testing.assert_allclose(actual[:, head], expected, 1e-5, 1e-5, err_msg=f"row {head}")


@pytest.mark.long
def test_a_flax_parameter():
    import flax.linen as nn

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, attend):
            table = self.param("table", lambda _: jnp.asarray(TABLE))
            inner = nn.MultiHeadDotProductAttention(
                H, attention_fn=functools.partial(attend, table)
            )
            return (inner(x) ** 2).sum()

    def ours(table, q, k, v, **flax):
        return layer(functools.partial(maj.attention, **flax), q, k, v, table, jnp.asarray(IDS))

    def theirs(table, q, k, v):
        return layer(dense, q, k, v, table, jnp.asarray(IDS))

    x = Q.reshape(B, S, -1)
    weights = Block().init(jax.random.key(0), x, theirs)
    gradient = jax.jit(jax.grad(Block().apply), static_argnums=2)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4)
    jax.tree.map(close, gradient(weights, x, ours), gradient(weights, x, theirs))


def test_an_integer_that_jax_would_cut_is_refused():
    ids = np.arange(S) << 32
    with pytest.raises(ValueError, match="jax_enable_x64"):
        maj.attention(Q, K, V, mask_mod=lambda b, h, pq, pk: ids[pq] == ids[pk])


@pytest.mark.long
def test_a_numpy_array_among_jaxs_functions():
    def reading(table):
        return lambda s, b, h, pq, pk: jnp.abs(s) + table[h, pk % 16]

    expected = dense(Q, K, V, reading(jnp.asarray(TABLE)), lambda *_: True)
    np.testing.assert_allclose(
        maj.attention(Q, K, V, score_mod=reading(TABLE)), expected, 1e-4, 1e-5
    )


def masked(mask):
    return maj.attention(Q, K, V, mask=np.asarray(mask))


@pytest.mark.long
@pytest.mark.parametrize("library", [np, jnp])
def test_float64_is_not_rounded(library):
    with jax.enable_x64():
        times = library.asarray(1.7e9 + 0.3 * np.arange(S))
        apart = times[:, None] - times

        def found(times):
            return maj.attention(
                Q,
                K,
                V,
                score_mod=lambda s, b, h, i, j: s - library.abs(times[i] - times[j]) * 0.1,
                mask_mod=lambda b, h, i, j: times[i] - times[j] <= 5.0,
            )

        def expected(times):
            return maj.attention(Q, K, V, bias=abs(times[:, None] - times) * -0.1, mask=apart <= 5)

        np.testing.assert_allclose(jax.jit(lambda: found(times))(), expected(times), atol=1e-5)
        if library is jnp:
            ours, theirs = (jax.vjp(f, times)[1](DOUT)[0] for f in (found, expected))
            np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "written",
    [
        lambda ids, i, j: ids[i] == ids[j],
        lambda ids, i, j: jnp.equal(ids[i], ids[j]),
        lambda ids, i, j: jnp.asarray(ids)[i] == jnp.take(ids, j),
        lambda ids, i, j: jnp.asarray(ids[::-1])[::-1][i] == ids[j],
    ],
)
@pytest.mark.parametrize("dtype", [np.int64, pytest.param(np.int32, marks=pytest.mark.long)])
def test_a_numpy_array_is_read_in_each_run(written, dtype):
    ids = np.zeros(S, dtype)

    def attend(q):
        return maj.attention(q, K, V, mask_mod=lambda b, h, i, j: written(ids, i, j))

    jitted, runs = jax.jit(attend), []
    for _ in range(4):
        ids[:] = RANDOM.integers(0, 3, S)
        runs.append((jitted(Q), ids[:, None] == ids))
    for found, mask in runs:
        np.testing.assert_allclose(found, masked(mask), atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("axes", ["auto", "explicit", "manual", "partly manual"])
def test_a_numpy_array_is_read_under_transforms(axes):
    ids, kind = np.zeros(S, np.int32), jax.sharding.AxisType
    types = (kind.Explicit if axes == "explicit" else kind.Auto,) * 2
    mesh = jax.make_mesh((2, 2), ("dp", "cp"), types, devices=jax.devices()[:4])

    def attend(q, k, v):
        def mask(b, h, i, j):
            return ids[i] == ids[j]

        return maj.attention(q, k, v, mask_mod=mask, mesh=mesh, q_spec=P("dp", "cp"))

    if "manual" in axes:
        names = {"dp", "cp"} if axes == "manual" else {"dp"}
        spec = P("dp", "cp" if axes == "manual" else None)
        attend = jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=names)

    def slope(f):
        return jax.grad(lambda q: (jax.checkpoint(f)(q, K, V) * DOUT).sum())

    jitted = jax.jit(jax.vmap(slope(attend)))
    for _ in range(2):
        ids[:] = RANDOM.integers(0, 3, S)
        with jax.set_mesh(mesh):
            found = np.asarray(jitted(Q[None]))[0]
        expected = slope(functools.partial(maj.attention, mask=ids[:, None] == ids))(Q)
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_what_was_computed_from_a_numpy_array_is_never_stale():
    limits = np.array([5])
    jitted = jax.jit(lambda q: maj.attention(q, K, V, mask_mod=lambda b, h, i, j: j < limits[0]))
    np.testing.assert_allclose(jitted(Q), masked(np.arange(S) < 5), atol=1e-5)
    limits[0] = 7
    with pytest.raises(Exception, match=r"an array of int64\[1\] has changed since jit traced"):
        jitted(Q).block_until_ready()


def test_an_export_has_a_numpy_arrays_values():
    keep = np.arange(S) % 2 == 0
    jitted = jax.jit(lambda q: maj.attention(q, K, V, mask_mod=lambda b, h, i, j: keep[j]))
    allowed = [jax.export.DisabledSafetyCheck.custom_call(_replay.HANDLER)]
    exported = jax.export.export(jitted, disabled_checks=allowed)(Q)
    np.testing.assert_allclose(exported.call(Q), masked(keep), atol=1e-5)
