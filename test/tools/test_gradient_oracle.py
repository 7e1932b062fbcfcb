"""PyTorch's autograd judges the reference's gradients, and planted faults must fail."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from harness import dropout, reference
from harness.functions import CURVED_SCORE_FUNCTION, MASK_FUNCTION
from harness.gradients import gradients
from harness.program import Attention


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0, 0), (0, 0), (0x9D1C5EC6, 0x8BD50731)),
        ((2**32 - 1,) * 2, (2**32 - 1,) * 2, (0xFD36D048, 0x2D17272C)),
        ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xBA3E4725, 0xF27D669E)),
    ],
)
def test_threefry_gives_the_known_answers_of_random123(counter, key, expected):
    words = dropout.threefry(np.uint32(key)[:, None], np.uint32(counter)[:, None])
    assert tuple(word.item() for word in words) == expected


def test_dropout_keeps_its_share_and_depends_on_every_index():
    indices = np.ix_(*map(np.arange, (2, 2, 128, 128)))
    factors = dropout.factors(0.25, 7, *indices)
    assert set(factors.flat) == {0, 4 / 3}
    assert factors.mean() == pytest.approx(1, abs=0.01)
    others = [dropout.factors(0.25, seed, *indices) for seed in (6, 7 + 2**32)]
    for other in [*others, *(np.roll(factors, 1, axis) for axis in range(4))]:
        assert (other == factors).mean() == pytest.approx(0.25**2 + 0.75**2, abs=0.01)


def autograd(op, inputs, dout, dlse):
    """Out, and the gradients by name. The masks are the reference's, which are tested apart."""
    meaning, given = op.meaning(inputs), dict(zip(op.inputs, inputs, strict=True))
    x = {name: torch.tensor(given[name]).double().requires_grad_() for name in op.float_inputs}
    shape = (*op.shape("lse"), op.keys)
    pairs = meaning.pairs(shape, np.arange(op.queries), np.arange(op.keys))
    b, h, _, _, pq, pk = map(torch.tensor, pairs)
    k, v = (x[name].repeat_interleave(op.heads // op.kv_heads, dim=2) for name in "kv")
    scores = torch.einsum("bqhd,bkhd->bhqk", x["q"], k) / op.head_size**0.5
    if op.softcap:
        scores = op.softcap * (scores / op.softcap).tanh()
    scores = scores + x.get("bias", 0)
    if op.alibi_slopes:
        scores = scores - x["alibi_slopes"][h] * (pq - pk).abs()
    if op.score_mod:
        scores = 0.5 * (scores - (((pq + h) ^ (pk - b)) & 3) * scores.tanh())
    scores = scores.where(torch.tensor(meaning.visible(pairs, op.keys)), -torch.inf)
    # Without a sink, a very low constant one spares empty rows their 0 / 0.
    sinks = x["sinks"][h] if op.sinks else torch.tensor(-1e9)
    scores = torch.cat([scores, sinks.expand(*shape[:3], 1)], dim=-1)
    weights = scores.softmax(-1)[..., :-1] * torch.tensor(meaning.kept(pairs))
    out = torch.einsum("bhqk,bkhd->bqhd", weights, v)
    torch.autograd.backward([out, scores.logsumexp(-1)], [torch.tensor(dout), torch.tensor(dlse)])
    return out.detach().numpy(), {name: leaf.grad.numpy() for name, leaf in x.items()}


@pytest.mark.parametrize("seed", range(24))
def test_every_feature_agrees_with_autograd(seed, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK_SCORES", 300)
    rng = random.Random(seed)
    features = {
        **dict.fromkeys(("causal", "positions", "segments", "kv_lengths"), True),
        **dict.fromkeys(("alibi_slopes", "sinks"), True),
        "window": rng.choice([(3, 0), (-1, 2), (4, -1)]),
        "softcap": 1.5,
        "bias": rng.choice(["bhqk", "qk", "hk", "bq"]),
        "mask": rng.choice(["bhqk", "bk"]),
        "score_mod": CURVED_SCORE_FUNCTION,
        "mask_mod": MASK_FUNCTION,
        "dropout": 0.3,
    }
    sizes = {"batch": 2, "heads": 4, "kv_heads": 2, "head_size": 5, "value_size": 3}
    sizes |= {"queries": rng.randint(1, 14), "keys": rng.randint(1, 14)}
    op = Attention(**sizes, **dict(rng.sample(list(features.items()), 6)))
    inputs = op.random_inputs(np.random.default_rng(seed))
    dout, dlse = op.random_cotangents(np.random.default_rng(seed), inputs)
    dout[:, ::3] = dlse[..., ::3] = 0

    # Autograd would spread the NaN of the padding.
    out, expected = autograd(op, op.padded_with(inputs, 0), *map(np.nan_to_num, (dout, dlse)))
    meaning = op.meaning(inputs)
    np.testing.assert_allclose(reference.attention(*inputs[:3], meaning).out, out, atol=1e-12)
    actual = gradients(*inputs[:3], meaning, dout, dlse).values
    assert list(actual) == op.float_inputs
    oracle = op.gradient_oracle(inputs, dout, dlse)
    for name, gradient in expected.items():
        precision = 1e-7 if op.score_mod else 1e-11
        np.testing.assert_allclose(actual[name], gradient, 0, precision, equal_nan=False)
        assert oracle.gradient(name, gradient).holds


@pytest.mark.parametrize(
    ("dtype", "torch_type"), [("f32", torch.float32), ("f16", torch.half), ("bf16", torch.bfloat16)]
)
def test_tolerance_passes_rounding_and_fails_faults(dtype, torch_type):
    op = Attention(queries=100, dtype=dtype, causal=True)
    generator = np.random.default_rng(0)
    inputs = op.random_inputs(generator)
    dout, _ = op.random_cotangents(generator, inputs)
    oracle = op.gradient_oracle(inputs, dout)

    tensors = [torch.tensor(x).to(torch_type).transpose(1, 2).requires_grad_() for x in inputs]
    out = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True)
    out.backward(torch.tensor(dout).to(torch_type).transpose(1, 2))
    narrower = replace(op.meaning(inputs), window=(88, 0))
    faulty = gradients(*inputs, narrower, dout).values
    for name, tensor in zip("qkv", tensors, strict=True):
        assert oracle.gradient(name, tensor.grad.transpose(1, 2).float().numpy()).holds
        assert not oracle.gradient(name, faulty[name]).holds


@pytest.mark.parametrize("stray", [1e-30, np.nan])
def test_what_no_pair_reaches_must_be_exactly_zero(stray):
    op = Attention(queries=8, keys=6, causal=True, kv_lengths=True, bias="qk")
    q, k, v, _, bias = op.random_inputs(np.random.default_rng(0))
    inputs = [*map(np.nan_to_num, (q, k, v)), np.int32([4]), np.zeros_like(bias)]
    dout = np.ones(op.shape("out"), np.float32)
    oracle = op.gradient_oracle(inputs, dout)
    exact = gradients(*inputs[:3], op.meaning(inputs), dout).values
    for name, index in {"q": (0, 3), "k": (0, 4), "v": (0, 5), "bias": (0, 0, 5, 2)}.items():
        assert oracle.gradient(name, exact[name]).holds
        exact[name][index] = stray
        assert not oracle.gradient(name, exact[name]).holds
