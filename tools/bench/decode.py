"""One new token over a long cache on the CPU, beside PyTorch and the memory's bandwidth."""

import functools
import math
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch

import meshattn as ma
from bench.session import Session, print_table
from devtool.environment import BUILD, CORES
from harness import peers
from harness.decoding import quantize
from harness.floats import Array
from harness.program import Attention
from harness.reference import Meaning, Oracle
from harness.timed import CacheRead

TOKENS, KV_HEADS, GROUP, SIZE, PAGE = 1 << 17, 8, 4, 128, 16
OP = Attention(
    queries=1,
    keys=TOKENS,
    heads=KV_HEADS * GROUP,
    kv_heads=KV_HEADS,
    head_size=SIZE,
    dtype="bf16",
    causal=True,
)
ORDERS = {"BSHD": (0, 1, 2, 3), "BHSD": (0, 2, 1, 3)}
CASES = {
    f"{'i8' if quantized else 'bf16'}/{order}{'/paged' * bool(slots)}": CacheRead(
        OP, quantized=quantized, page_slots=slots, axis_order=ORDERS[order]
    )
    for quantized in (False, True)
    for slots in (None, PAGE)
    for order in ORDERS
}
REPEAT = 5


@dataclass
class Side:
    call: Callable[[], Any]
    # Those of K, V and their scales.
    cache_bytes: int
    best: float = math.inf

    def take_turn(self) -> None:
        seconds = []
        for _ in range(REPEAT):
            start = time.perf_counter()
            self.call()
            seconds.append(time.perf_counter() - start)
        self.best = min(self.best, statistics.median(seconds))


def _placed(values: Array) -> Array:
    """A copy that starts a cache line, as a device's buffer does."""
    memory = np.empty(values.nbytes + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][: values.nbytes].view(values.dtype)
    copy.reshape(values.shape)[...] = values
    return copy.reshape(values.shape)


def _stored(case: CacheRead, rows: Array, pages: Array) -> Array:
    """From [tokens, heads] or [tokens, heads, dim]. The spare page repeats another."""
    rows = rows.reshape(-1, case.page_slots or TOKENS, *rows.shape[1:])
    if case.page_slots:
        rows = rows[np.append(np.argsort(pages), 0)]
    stored = _placed(rows.transpose([axis for axis in case.axis_order if axis < rows.ndim]))
    return stored[None] if case.page_slots else stored


def _oracle(q: Array, cache: dict[str, Array]) -> Oracle:
    """For the last KV head's group."""
    k, v = (
        cache[name][:, -1:].astype(np.float32)
        * (cache[f"{name}_scales"][:, -1:, None] if f"{name}_scales" in cache else 1)
        for name in "kv"
    )
    return Oracle(q[:, :, -GROUP:].astype(np.float32), k[None], v[None], Meaning(), OP.dtype)


def _pytorch(q: Array, k: Array, v: Array, order: str) -> peers.Call:
    """A KV head's query heads are its rows. It reads the very arrays that meshattn does."""
    tensors = [torch.from_numpy(x.view(np.int16)).view(torch.bfloat16) for x in (q, k, v)]
    cache = [x.transpose(1, 2) if order == "BSHD" else x for x in tensors[1:]]
    rows = Attention(queries=GROUP, dtype=OP.dtype)
    return peers.fused(rows, [tensors[0].view(1, KV_HEADS, GROUP, SIZE), *cache], "FLASH_ATTENTION")


def _sides(
    session: Session, cases: dict[str, CacheRead]
) -> tuple[dict[str, Side], dict[str, Side]]:
    """Ours and PyTorch's, each run once and checked."""
    random = np.random.default_rng(0)
    # Scores with a deviation of 4 leave outputs large enough for the check to mean something.
    q = _placed((4 * random.standard_normal(OP.shape("q"))).astype(ml_dtypes.bfloat16))
    pages = random.permutation(TOKENS // PAGE).astype(np.int32)
    caches: dict[bool, dict[str, Array]] = {False: {}, True: {}}
    for name in "kv":
        rows = random.standard_normal((TOKENS, KV_HEADS, SIZE), np.float32)
        caches[False][name] = rows.astype(ml_dtypes.bfloat16)
        caches[True][name], caches[True][f"{name}_scales"] = quantize(rows)
    oracles = {quantized: _oracle(q, cache) for quantized, cache in caches.items()}

    def store(case: CacheRead) -> dict[str, Array]:
        cache = caches[case.quantized]
        return {name: _stored(case, cache[name], pages) for name in sorted(cache, key=len)}

    plain = {f"bf16/{order}": store(CASES[f"bf16/{order}"]) for order in ORDERS}
    ours, theirs = {}, {}
    for name, case in cases.items():
        k, v, *scales = (plain.get(name) or store(case)).values()
        arguments = [q, k, v, np.array([TOKENS], np.int32), *scales]
        arguments += [pages[None]] if case.page_slots else []
        program = ma.compile(str(case), target="cpu")
        ours[name] = Side(functools.partial(program, *arguments), case.bytes_read)
        out = ours[name].call()[:, :, -GROUP:].astype(np.float32)
        session.check(f"decode/{name}", oracles[case.quantized].out(out))
    for order in ORDERS:
        k, v = plain[f"bf16/{order}"].values()
        side = theirs[f"PyTorch, bf16/{order}"] = Side(_pytorch(q, k, v, order), 2 * k.nbytes)
        out = side.call()[0][:, None, -1].float().numpy()
        session.check(f"decode/PyTorch/{order}", oracles[False].out(out))
    return ours, theirs


def run(session: Session) -> None:
    cases = {name: case for name, case in CASES.items() if session.selects(f"decode/{name}")}
    if not cases:
        return
    # The package always has a thread for each core.
    torch.set_num_threads(CORES)
    ours, theirs = _sides(session, cases)
    sides, bandwidth = ours | theirs, 0.0
    for _ in range(session.rounds):
        for side in sides.values():
            side.take_turn()
        probe = [str(BUILD / "bench" / "read-peak"), str(CORES)]
        bandwidth = max(bandwidth, float(subprocess.check_output(probe)))
    pytorch = min(side.best for side in theirs.values())
    print_table(
        f"One token over {TOKENS}, where {CORES} threads read at {bandwidth / 1e9:.1f} GB/s",
        ["cache", "ms", "GB/s", "share of the bandwidth", "times PyTorch's speed"],
        [
            [
                name,
                f"{side.best * 1e3:.1f}",
                f"{side.cache_bytes / side.best / 1e9:.1f}",
                f"{side.cache_bytes / side.best / bandwidth:.0%}",
                f"{pytorch / side.best:.2f}",
            ]
            for name, side in sides.items()
        ],
    )
