"""The reference judges everything else, so PyTorch judges it, and planted faults must fail."""

import ml_dtypes
import numpy as np
import pytest
import torch

from harness import reference
from harness.floats import round_to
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
    result = reference.attention(*inputs, op.meaning)
    np.testing.assert_allclose(result.out, out, atol=1e-13)
    np.testing.assert_allclose(result.lse, lse, atol=1e-13)
    assert op.oracle(inputs, sample=4).out(out).error < 1e-13
    visible = op.meaning.visible(np.arange(op.queries) + op.keys - op.queries, np.arange(op.keys))
    assert op.flops == 2 * op.batch * op.heads * visible.sum() * (op.head_size + out.shape[3])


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

    one_key_short = reference.attention(q, k[:, :-1], v[:, :-1], op.meaning)
    assert not oracle.out(one_key_short.out).holds
    assert not oracle.lse(one_key_short.lse).holds
    out[0, 50, 1, 7] = np.nan
    assert not oracle.out(out).holds


def test_overflow_earns_no_allowance():
    exact = np.array([1.0, -np.inf])
    verdict = reference.judge(exact + 0.01, exact, np.array([np.nan, np.inf]), "f16")
    assert verdict.tolerance == 2.0**-10
    assert not verdict.holds
