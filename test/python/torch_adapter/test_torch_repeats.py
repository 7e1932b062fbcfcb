"""A call of an earlier one's kind skips the checks. It must still see all that has changed."""

import pytest
import torch
import torch.nn.functional as F

import meshattn.torch as mt
from meshattn.torch import _passes, _shortcut


def unfused(q, k, v, terms=0):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / 4 + terms
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


def hiding(visible):
    return torch.where(visible, 0, -torch.inf)


def draw(keys=9):
    return [torch.randn(2, tokens, 2, 16) for tokens in (9, keys, keys)]


@pytest.fixture
def slow_steps(monkeypatch):
    """Grows with each check of a call, and each binding of a pass."""
    seen = []
    for owner, name in (_shortcut, "pack"), (_passes.Pass, "bind"):
        step = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x, step=step: seen.append(step) or step(*x))
    return seen


def segments(dtype):
    ids = torch.randint(3, (9,), dtype=dtype)
    return {"q_segments": ids, "kv_segments": ids}, hiding(ids[:, None] == ids)


def bias(dtype):
    terms = torch.randn(2, 9, 9, dtype=dtype)
    return {"bias": terms}, terms.float()


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize(
    ("feature", "dtype"),
    [(segments, torch.int32), (segments, torch.int64), (bias, torch.float32), (bias, torch.double)],
)
def test_new_values_take_no_slow_step(slow_steps, feature, dtype, tracked):
    for turn in range(3):
        slow_steps.clear()
        inputs, (keywords, terms) = [x.requires_grad_(tracked) for x in draw()], feature(dtype)
        out, expected = mt.attention(*inputs, **keywords), unfused(*inputs, terms)
        torch.testing.assert_close(out, expected)
        if tracked:
            dout = torch.randn(out.shape)
            torch.testing.assert_close(
                *(torch.autograd.grad(x, inputs, dout) for x in (out, expected))
            )
        assert not (turn and slow_steps)


@pytest.mark.parametrize("is_view", [False, True])
def test_a_growing_cache_takes_no_slow_step(slow_steps, is_view):
    q, (k, v) = torch.randn(2, 2, 3, 16), torch.randn(2, 2, 2, 40, 16)
    for keys in range(20, 24):
        slow_steps.clear()
        held = [x[:, :, :keys] if is_view else x[:, :, :keys].contiguous() for x in (k, v)]
        expected = F.scaled_dot_product_attention(q, *held)
        torch.testing.assert_close(mt.scaled_dot_product_attention(q, *held), expected)
        assert keys == 20 or not slow_steps
    with pytest.raises(ValueError, match="v must have k's batch, tokens and heads"):
        mt.scaled_dot_product_attention(q, k[:, :, :25], v[:, :, :26])


def test_the_causal_rule_follows_the_number_of_keys():
    for keys in 9, 12, 9, 13:
        inputs = [x.transpose(1, 2) for x in draw(keys)]
        expected = F.scaled_dot_product_attention(*inputs, is_causal=True)
        torch.testing.assert_close(
            mt.scaled_dot_product_attention(*inputs, is_causal=True), expected
        )


def test_what_is_alike_but_for_its_memory():
    q, k, v = draw()
    shifted = torch.randn(k.numel() + 1)[1:].view(k.shape)
    for keys in k, shifted, k._neg_view(), shifted, k:
        torch.testing.assert_close(mt.attention(q, keys, v), unfused(q, keys, v))


def test_values_and_types_are_still_checked():
    inputs, lengths = draw(), torch.tensor([9, 4], dtype=torch.int32)
    for _ in range(2):
        mt.attention(*inputs, kv_lengths=lengths, causal=True, window=(3, 0))
    with pytest.raises(ValueError, match=r"kv_lengths must lie within \[0, 9\], but holds 10"):
        mt.attention(*inputs, kv_lengths=lengths + 1, causal=True, window=(3, 0))
    with pytest.raises(TypeError, match="causal must be True or False"):
        mt.attention(*inputs, kv_lengths=lengths, causal=1.0, window=(3, 0))
    with pytest.raises(TypeError, match="a side of window must be an integer"):
        mt.attention(*inputs, kv_lengths=lengths, causal=True, window=(3.0, 0))
