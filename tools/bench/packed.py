"""Packed causal documents on the CPU, beside PyTorch's fused kernel with a mask, and Flex."""

import itertools
import statistics
from dataclasses import replace

import numpy as np
import torch

from bench.session import Session, print_table
from harness import operands, peers
from harness.floats import FloatType
from harness.program import Attention, Program

TOKENS, DOCUMENTS = 8192, 12
TYPES: tuple[FloatType, ...] = ("f32", "bf16")
# How far the documents' lengths range about their mean. The less even, the more pairs are visible.
SPREADS = {"equal": 0.0, "uneven": 0.75}


def _measure(session: Session, name: str, dtype: FloatType, spread: float) -> list[str]:
    plain = Attention(queries=TOKENS, heads=2 * session.threads, dtype=dtype, causal=True)
    op, segments = replace(plain, segments=True), operands.documents(1, TOKENS, DOCUMENTS, spread)
    inputs = [*plain.random_inputs(np.random.default_rng(0)), segments, segments]
    oracle = op.oracle(inputs, sample=48)
    artifact = session.commands.compile(Program([op]), "cpu", session.folder / "packed.mattn")
    tensors = peers.layouts(op, inputs[:3], "cpu")["BHSD"]
    # Each with its counts of warm-up and timed runs.
    theirs = {
        "PyTorch": (peers.fused(op, tensors, "FLASH_ATTENTION", segments), 0, 1),
        "Flex": (peers.flex(op, tensors, "inductor", segments), 1, 5),
    }

    best = dict.fromkeys(("meshattn", *theirs), float("inf"))
    for side in [*best] * session.rounds:
        if side in theirs:
            seconds, (out,) = peers.times(*theirs[side])
            median = statistics.median(seconds)
        else:
            median, (out, _) = session.time(artifact, inputs, repeat=15)
        best[side] = min(best[side], median)
        session.check(f"{side} on {name}", oracle.out(out))
    ours = best["meshattn"]
    return [
        name,
        *(f"{seconds * 1e3:.1f}" for seconds in best.values()),
        *(f"{best[side] / ours:.1f}" for side in theirs),
        f"{op.packed_flops(segments) / ours / 1e9:.0f}",
    ]


def run(session: Session) -> None:
    torch.set_num_threads(session.threads)
    rows = [
        _measure(session, name, dtype, SPREADS[lengths])
        for dtype, lengths in itertools.product(TYPES, SPREADS)
        if session.selects(name := f"{dtype}/{lengths}")
    ]
    if rows:
        times = ["meshattn, ms", "PyTorch, ms", "Flex, ms"]
        columns = ["case", *times, "times PyTorch's speed", "times Flex's", "GFLOP/s"]
        print_table(f"{DOCUMENTS} causal documents in {TOKENS} tokens", columns, rows)
