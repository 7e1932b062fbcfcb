"""`key_indices` through each front end."""

import numpy as np
import pytest

import meshattn as ma
from harness import operands
from harness.floats import random_normal
from harness.gradients import GradientOracle
from harness.manual import run_examples
from harness.reference import Meaning, Oracle

RANDOM = np.random.default_rng(0)
Q, DOUT = random_normal(RANDOM, "f32", (2, 2, 24, 4, 16))
K, V = random_normal(RANDOM, "f32", (2, 2, 24, 2, 16))
LISTS = {
    "shared": operands.lists(RANDOM, (2, 24, 7), 24),
    "for each head": operands.lists(RANDOM, (2, 24, 2, 7), 24),
}
SPLIT = {"mesh": ma.Mesh(cp=2, tp=2), "q_spec": (None, "cp", "tp", None)}
each_kind = pytest.mark.parametrize("lists", LISTS.values(), ids=LISTS)


def check(lists, out, gradients):
    meaning = Meaning(causal=True, key_indices=lists)
    assert Oracle(Q, K, V, meaning, "f32").out(np.asarray(out)).holds
    judge = GradientOracle(Q, K, V, meaning, "f32", DOUT).gradient
    for name, x in zip("qkv", gradients, strict=True):
        assert judge(name, np.asarray(x)).holds, name


@each_kind
@pytest.mark.parametrize("where", [{}, SPLIT | {"order": "balanced"}], ids=["alone", "split"])
def test_numpy(lists, where):
    keywords = {"causal": True, "key_indices": lists.astype(np.int64), **where}
    check(lists, ma.attention(Q, K, V, **keywords), ma.attention_grad(DOUT, Q, K, V, **keywords))


def test_jit():
    def loss(qkv, lists):
        out = ma.attention(*qkv, causal=True, key_indices=lists, q_spec=SPLIT["q_spec"])
        return (out * DOUT).sum(), out

    step = ma.jit(ma.grad(loss, has_aux=True), mesh=SPLIT["mesh"])
    gradients, out = step((Q, K, V), LISTS["shared"])
    check(LISTS["shared"], out, gradients)


@each_kind
def test_pytorch(lists):
    import torch

    import meshattn.torch as mt

    qkv = [torch.from_numpy(x).requires_grad_() for x in (Q, K, V)]
    out = mt.attention(*qkv, causal=True, key_indices=torch.from_numpy(lists).long())
    check(lists, out.detach(), torch.autograd.grad(out, qkv, torch.from_numpy(DOUT)))
    with pytest.raises(ValueError, match=r"within \[-1, 23\], but holds 4294967296"):
        mt.attention(*qkv, key_indices=torch.full(lists.shape, 2**32))
    with pytest.raises(TypeError, match=r"pass mask_mod=block_mask\.mask_mod"):
        mt.attention(*qkv, block_mask=object())


def test_jax():
    import jax

    import meshattn.jax as maj

    @jax.jit
    def both(lists):
        out, back = jax.vjp(lambda *x: maj.attention(*x, causal=True, key_indices=lists), Q, K, V)
        return out, back(DOUT)

    check(LISTS["shared"], *both(LISTS["shared"]))


def test_a_bad_entry_reaches_the_same_gradients_as_lists_or_as_a_mask():
    import jax

    import meshattn.jax as maj

    @jax.jit
    def both(q, lists, dout):
        out, back = jax.vjp(lambda *x: maj.attention(*x, key_indices=lists), q, K, V)
        return out, *back(dout)

    lists = LISTS["shared"].copy()
    lists[0, 3, 2], lists[1, 9] = 24, -2
    # Twice the queries are enough for a mask. The further ones list nothing.
    pairs = (Q, 0), (lists, -1), (DOUT, 0)
    longer = both(*(np.concatenate([x, np.full_like(x, fill)], 1) for x, fill in pairs))
    for listed, masked in zip(both(Q, lists, DOUT), longer, strict=True):
        assert np.isnan(listed).any()
        np.testing.assert_allclose(masked[:, :24], listed, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [("shared", {"page_size": 4}), ("for each head", {"order": "zigzag"})],
)
def test_a_sharded_cache(kind, keywords):
    cache = ma.KVCache(2, 30, 2, 16, mesh=SPLIT["mesh"], spec=SPLIT["q_spec"], **keywords)
    cache.prefill(K, V, lengths=[24, 17])
    cache.append(K[:, :0], V[:, :0])
    lists = LISTS[kind][:, :3]
    meaning = Meaning(causal=True, key_indices=lists, kv_lengths=np.int32([24, 17]))
    out = cache.attend(Q[:, :3], causal=True, key_indices=lists)
    assert Oracle(Q[:, :3], K, V, meaning, "f32").out(np.asarray(out)).holds


def test_a_plan_follows_the_lists():
    q = ma.ShapeDtype((1, 1 << 17, 16, 128), np.float16)
    listed = ma.plan(q, q, q, key_indices=ma.ShapeDtype((1, 1 << 17, 2048), np.int32))
    assert listed.seconds < ma.plan(q, q, q).seconds / 20 and not listed.counted


def test_padding_may_list_anything():
    ids = np.where(np.arange(24) < 20, 0, -1)
    lists = np.where(ids[:, None] < 0, 99, LISTS["shared"])
    out = ma.attention(Q, K, V, key_indices=lists, q_segments=ids, kv_segments=ids)
    assert np.isfinite(out).all() and not out[:, 20:].any()


@pytest.mark.parametrize(
    ("lists", "kind", "message"),
    [
        (np.zeros((2, 24, 7)), TypeError, "key_indices must be of an integer type"),
        (np.zeros((2, 24, 4, 7), int), ValueError, r"starts with \(2, 24, 2\), but has shape"),
        (np.zeros((24, 7), int), ValueError, r"\[batch, queries, listed\]"),
        (np.full((2, 24, 7), -2), ValueError, r"within \[-1, 23\], but holds -2"),
    ],
)
def test_mistakes(lists, kind, message):
    with pytest.raises(kind, match=message):
        ma.attention(Q, K, V, key_indices=lists)


def test_the_manuals_example():
    assert run_examples("sparse.md")["out"].shape == (1, 1024, 16, 64)
