"""Score and mask functions on the CPU beside compiled FlexAttention, and a sparse mask tensor."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import meshattn.torch as mt
from bench.session import Session, print_table
from harness import flex_functions

TOKENS, SIZE, BLOCK = 4096, 64, 128
_ROWS = torch.arange(0, TOKENS, 97)


def _check(session: Session, case: str, out: torch.Tensor, expected: torch.Tensor) -> None:
    if not (error := float((out[:, _ROWS] - expected).abs().max())) < 1e-4:
        session.wrong.append(f"{case}: off by {error:.1e}")


def _function(session: Session, kind: str, qkv: torch.Tensor) -> list[float]:
    functions = flex_functions.make(kind, 1, heads := qkv.shape[3], TOKENS)
    blocks = functions.mask_mod and create_block_mask(
        functions.mask_mod, 1, heads, TOKENS, TOKENS, device="cpu"
    )
    torch.compiler.reset()
    flex: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    theirs = qkv.transpose(2, 3).contiguous()
    sides: dict[str, Callable[[], Any]] = {
        "meshattn": functools.partial(mt.attention, *qkv, **functions.keywords),
        "Flex": lambda: flex(*theirs, functions.score_mod, blocks).transpose(1, 2),
    }
    expected = flex_functions.dense(qkv[0], qkv[1], qkv[2], rows=_ROWS, **functions.keywords)
    for side, call in sides.items():
        _check(session, f"{side} on {kind}", call(), expected)
    return session.best([*sides.values()], turns=3)


def _mask_tensor(session: Session, qkv: torch.Tensor) -> list[float]:
    count = TOKENS // BLOCK
    blocks = (torch.randperm(count**2) < count**2 // 10).view(count, count)
    mask = blocks.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    sides = {
        "masked": functools.partial(mt.attention, *qkv, mask=mask),
        "dense": functools.partial(mt.attention, *qkv),
    }
    expected = flex_functions.dense(
        qkv[0], qkv[1], qkv[2], None, lambda b, h, q, k: mask[q, k], _ROWS
    )
    _check(session, "mask_tensor", sides["masked"](), expected)
    return session.best([*sides.values()], turns=3)


def run(session: Session) -> None:
    torch.manual_seed(0)
    qkv = torch.randn(3, 1, TOKENS, 4 * session.threads, SIZE)
    times = {x: _function(session, x, qkv) for x in flex_functions.KINDS if session.selects(x)}
    if times:
        rows = [
            [x, f"{a * 1e3:.1f}", f"{b * 1e3:.1f}", f"{b / a:.1f}"] for x, (a, b) in times.items()
        ]
        mean = statistics.geometric_mean(theirs / ours for ours, theirs in times.values())
        print_table(
            f"Functions on {TOKENS} tokens, with Flex's block mask made beforehand",
            ["case", "meshattn, ms", "Flex, ms", "times Flex's speed"],
            [*rows, ["geometric mean", "", "", f"{mean:.1f}"]],
        )
    if session.selects("mask_tensor"):
        masked, dense = _mask_tensor(session, qkv)
        print_table(
            f"A mask tensor on {TOKENS} tokens, with a tenth of its blocks of {BLOCK} visible",
            ["case", "masked, ms", "dense, ms", "of the dense time"],
            [["mask_tensor", f"{masked * 1e3:.1f}", f"{dense * 1e3:.1f}", f"{masked / dense:.2f}"]],
        )
