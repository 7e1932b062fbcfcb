"""The reference judges everything else, so PyTorch judges it, and planted faults must fail."""

import math
import random

import ml_dtypes
import numpy as np
import pytest
import torch

from harness import reference
from harness.floats import round_to
from harness.functions import MASK_FUNCTION, SCORE_FUNCTION
from harness.program import Attention


def torch_attention(op, inputs, dtype):
    q, k, v = (torch.from_numpy(tensor).to(dtype).transpose(1, 2) for tensor in inputs)
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
    if op.causal:
        mask = mask.tril(k.shape[2] - q.shape[2])
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, scale=op.scale, enable_gqa=True
    )
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], dim=1).mT
    scores *= op.head_size**-0.5 if op.scale is None else op.scale
    lse = scores.masked_fill(~mask, -torch.inf).logsumexp(-1)
    return out.transpose(1, 2).double().numpy(), lse.double().numpy()


@pytest.mark.parametrize(
    "op",
    [
        Attention(queries=33, keys=50, batch=2, heads=6, kv_heads=2, value_size=5, causal=True),
        Attention(queries=50, keys=13, head_size=3, causal=True, scale=0.75),
        Attention(queries=7, keys=90, heads=3, kv_heads=1),
    ],
)
def test_reference_agrees_with_pytorch(op, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK_SCORES", 500)
    inputs = op.random_inputs(np.random.default_rng(0))
    out, lse = torch_attention(op, inputs, torch.float64)
    result = reference.attention(*inputs, op.meaning(inputs))
    np.testing.assert_allclose(result.out, out, atol=1e-13)
    np.testing.assert_allclose(result.lse, lse, atol=1e-13)
    assert op.oracle(inputs, sample=4).out(out).error < 1e-13
    visible = np.tri(op.queries, op.keys, op.keys - op.queries if op.causal else op.keys)
    assert op.flops == 2 * op.batch * op.heads * visible.sum() * (op.head_size + out.shape[3])


def one_row(op, given, b, h, i):
    """The meaning once more, a key at a time, touching nothing that is not visible."""
    length = given["kv_lengths"][b] if op.kv_lengths else op.keys
    pq = given["q_positions"][b, i] if op.positions else i + length - op.queries
    left, right = (math.inf if side == -1 else side for side in op.window or (-1, -1))
    kv_head = h // (op.heads // op.kv_heads)
    total, mixed = math.exp(given["sinks"][h]) if op.sinks else 0, np.zeros(op.value_size)
    for j in range(length):
        pk = given["kv_positions"][b, j] if op.positions else j

        def entry(name, j=j):
            return np.broadcast_to(given[name], (op.batch, op.heads, op.queries, op.keys))[
                b, h, i, j
            ]

        if (
            (op.segments and not 0 <= given["q_segments"][b, i] == given["kv_segments"][b, j])
            or (op.causal and pk > pq)
            or not pq - left <= pk <= pq + right
            or (op.mask and not entry("mask"))
            or (op.mask_mod and not op.mask_mod.evaluate(b, h, pq, pk))
        ):
            continue
        score = given["q"][b, i, h].astype(float) @ given["k"][b, j, kv_head] / op.head_size**0.5
        score = op.softcap * math.tanh(score / op.softcap) if op.softcap else score
        score += float(entry("bias")) if op.bias else 0
        score -= float(given["alibi_slopes"][h]) * abs(pq - pk) if op.alibi_slopes else 0
        score = op.score_mod.evaluate(score, b, h, pq, pk) if op.score_mod else score
        total += math.exp(score)
        mixed += math.exp(score) * given["v"][b, j, kv_head].astype(float)
    return (mixed / total, math.log(total)) if total else (mixed, -math.inf)


@pytest.mark.parametrize("seed", range(24))
def test_every_feature_agrees_with_a_plain_loop(seed, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK_SCORES", 300)
    rng = random.Random(seed)
    features = {
        **dict.fromkeys(("causal", "positions", "segments", "kv_lengths"), True),
        **dict.fromkeys(("alibi_slopes", "sinks"), True),
        "window": rng.choice([(3, 0), (-1, 2), (4, -1), (2, 2)]),
        "softcap": 1.5,
        "bias": rng.choice(["bhqk", "hk", "bq"]),
        "mask": rng.choice(["bhqk", "qk", "bk"]),
        "score_mod": SCORE_FUNCTION,
        "mask_mod": MASK_FUNCTION,
    }
    sizes = {"batch": 2, "heads": 4, "kv_heads": 2, "head_size": 5, "value_size": 3}
    sizes |= {"queries": rng.randint(1, 14), "keys": rng.randint(1, 14)}
    op = Attention(**sizes, **dict(rng.sample(list(features.items()), 5)))
    inputs = op.random_inputs(np.random.default_rng(seed))
    result = reference.attention(*inputs[:3], op.meaning(inputs))
    for b, h, i in np.ndindex(op.shape("lse")):
        out, lse = one_row(op, dict(zip(op.inputs, inputs, strict=True)), b, h, i)
        np.testing.assert_allclose(result.out[b, i, h], out, atol=1e-12, equal_nan=False)
        np.testing.assert_allclose(result.lse[b, h, i], lse, atol=1e-12, equal_nan=False)


def test_bf16_rounding():
    bits = np.random.default_rng(0).integers(0, 1 << 32, 100_000, dtype=np.uint32)
    ties = (bits & np.uint32(0xFFFF0000)) | np.uint32(0x8000)
    values = np.concatenate([bits, ties]).view(np.float32)
    with np.errstate(invalid="ignore"):
        expected = values.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(round_to("bf16", values), expected)


@pytest.mark.parametrize(
    ("dtype", "torch_type"), [("f32", torch.float32), ("f16", torch.half), ("bf16", torch.bfloat16)]
)
def test_tolerance_passes_rounding_and_fails_faults(dtype, torch_type):
    op = Attention(queries=100, dtype=dtype, causal=True)
    q, k, v = inputs = op.random_inputs(np.random.default_rng(0))
    oracle = op.oracle(inputs)
    out, _ = torch_attention(op, inputs, torch_type)
    assert oracle.out(out).holds

    one_key_short = reference.attention(q, k[:, :-1], v[:, :-1], op.meaning(inputs))
    assert not oracle.out(one_key_short.out).holds
    assert not oracle.lse(one_key_short.lse).holds
    out[0, 50, 1, 7] = np.nan
    assert not oracle.out(out).holds


def test_overflow_earns_no_allowance():
    exact = np.array([1.0, -np.inf])
    verdict = reference.judge(exact + 0.01, exact, np.array([np.nan, np.inf]), "f16")
    assert verdict.tolerance == 2.0**-10
    assert not verdict.holds
