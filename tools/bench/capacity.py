"""A decode step on a nearly empty `KVCache`, whose time should not depend on `max_length`."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

import meshattn as ma
from bench.session import Session, print_table
from harness.reference import Meaning, Oracle

HELD, STEPS, KV_HEADS, GROUP, SIZE = 105, 64, 2, 4, 64
CAPACITIES = 1 << 10, 1 << 20
PAGED = {"page_size": 16, "pool_pages": 1024}
BY_TOKENS = {"mesh": ma.Mesh(cp=2), "spec": (None, "cp", None, None)}
BY_REQUESTS = {"mesh": ma.Mesh(dp=2), "spec": ("dp", None, None, None)}
# The batch, the cache's keywords and the window.
CASES: dict[str, tuple[int, dict[str, Any], tuple[int, int] | None]] = {
    "contiguous": (1, {}, None),
    "window": (1, {}, (64, 0)),
    "int8": (1, {"quantize": "int8"}, None),
    "paged": (1, PAGED, None),
    "paged/32 requests": (32, PAGED, None),
    "2 devices by tokens": (1, BY_TOKENS, None),
    "2 devices by tokens/paged": (1, BY_TOKENS | PAGED, None),
    "2 devices by requests/paged": (32, BY_REQUESTS | PAGED, None),
}


def _generation(session: Session, name: str, capacity: int) -> Callable[[], float]:
    """Gives what fills the cache anew, and returns the mean seconds of the steps that follow."""
    batch, keywords, window = CASES[name]
    dtype, random = ml_dtypes.bfloat16, np.random.default_rng(0)
    cache = ma.KVCache(batch, capacity, KV_HEADS, SIZE, dtype=dtype, target="cpu", **keywords)
    keys = random.standard_normal((batch, HELD + STEPS, KV_HEADS, SIZE)).astype(dtype)
    q = random.standard_normal((batch, 1, KV_HEADS * GROUP, SIZE)).astype(dtype)
    # Requests start new pages at different steps.
    lengths = HELD - np.arange(batch) % 16

    @ma.jit(mesh=keywords.get("mesh"), target="cpu")
    def step(cache: ma.KVCache, q: Any, k: Any) -> Any:
        cache.append(k, k)
        return cache.attend(q, causal=True, window=window)

    def generate() -> float:
        cache.reset()
        cache.append(keys[:, :HELD], keys[:, :HELD], lengths)
        start = time.perf_counter()
        for token in range(HELD, HELD + STEPS):
            out = step(cache, q, keys[:, token : token + 1])
        seconds = (time.perf_counter() - start) / STEPS
        held = keys[:1].astype(np.float32)
        if "quantize" in keywords:
            scales = abs(held).max(-1, keepdims=True) / 127
            held = np.round(held / scales) * scales
        meaning = Meaning(causal=True, window=window)
        oracle = Oracle(q[:1].astype(np.float32), held, held, meaning, "bf16")
        session.check(f"capacity/{name}", oracle.out(np.asarray(out)[:1].astype(np.float32)))
        return seconds

    generate()
    return generate


def run(session: Session) -> None:
    rows = []
    for name in CASES:
        if not session.selects(f"capacity/{name}"):
            continue
        sides = [_generation(session, name, capacity) for capacity in CAPACITIES]
        rounds = [[generate() for generate in sides] for _ in range(5 * session.rounds)]
        small, large = map(statistics.median, zip(*rounds, strict=True))
        rows.append([name, f"{small * 1e6:.0f}", f"{large * 1e6:.0f}", f"{large / small:.2f}"])
    title = f"Microseconds for a decode step, from {HELD} tokens on"
    print_table(title, ["cache", "max_length 1K", "max_length 1M", "ratio"], rows)
