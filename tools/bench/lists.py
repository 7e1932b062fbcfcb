"""Queries that list 2,048 of 128K keys, beside dense attention over 2,048."""

import time
from typing import Any

import torch
from torch import Tensor

import meshattn.torch as mt
from bench.session import Session, print_table
from harness.reference import Meaning, Oracle

KEYS, LISTED = 1 << 17, 2048
# The query heads, the KV heads, and the sizes of a key and of a value.
HEADS = {
    "128 latent heads": (128, 1, 576, 512),
    "16 latent heads": (16, 1, 576, 512),
    "32 heads over 2, size 128": (32, 2, 128, 128),
    "8 heads over 1, size 64": (8, 1, 64, 64),
}
TYPES: dict[Any, torch.dtype] = {"f32": torch.float32, "bf16": torch.bfloat16}
# Queries, and whether the backward pass is timed too.
CALLS = {"1 query": (1, False), "256": (256, False), "64, with gradients": (64, True)}


def _call(qkv: list[Tensor], lists: Tensor | None) -> tuple[float, Tensor]:
    start = time.perf_counter()
    out: Tensor = mt.attention(*qkv, key_indices=lists)
    if out.requires_grad:
        torch.autograd.grad(out, qkv, out)
    return time.perf_counter() - start, out.detach()


def _ratio(session: Session, case: str, k: Tensor, dtype: Any, queries: int, grad: bool) -> str:
    heads, _, size, value_size = HEADS[case]
    q = torch.randn(1, queries, heads, size, dtype=k.dtype)
    v = k[..., :value_size] if value_size < size else k.flip(1)
    listed = dense = float("inf")
    for _ in range(1 + session.rounds):
        # New lists, or one query's keys would stay in the cache.
        lists = (
            (torch.randperm(KEYS)[:LISTED] + torch.randint(KEYS, (1, queries, 1))) % KEYS
        ).int()
        seconds, out = _call([x.detach().requires_grad_(grad) for x in (q, k, v)], lists)
        short = [x.detach().requires_grad_(grad) for x in (q, k[:, :LISTED], v[:, :LISTED])]
        listed, dense = min(listed, seconds), min(dense, _call(short, None)[0])
    last = (x.float().numpy() for x in (q[:, -1:], k[:, lists[0, -1]], v[:, lists[0, -1]]))
    oracle = Oracle(next(last), next(last), next(last), Meaning(), dtype)
    session.check(f"lists/{case}", oracle.out(out[:, -1:].float().numpy()))
    return f"{listed * 1e3:.2f} ({listed / dense:.1f})"


def run(session: Session) -> None:
    rows = []
    for case, (_, kv_heads, size, _) in HEADS.items():
        for name, dtype in TYPES.items():
            if session.selects(f"lists/{case}/{name}"):
                k = torch.randn(1, KEYS, kv_heads, size, dtype=dtype)
                cells = (_ratio(session, case, k, name, *call) for call in CALLS.values())
                rows.append([f"{case}, {name}", *cells])
    print_table(
        "2,048 listed keys of 128K: ms, and over dense attention's", ["heads", *CALLS], rows
    )
