"""Packed documents of unequal lengths: processes beside threads, the solver, and a prediction."""

import statistics
import time
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

import meshattn as ma
from bench.session import Session, print_table
from harness.commands import MPIRUN
from harness.floats import Array
from harness.packs import TOKENS_PER_DEVICE, Sight, by_formula, pack
from harness.program import ORDERS, Attention, Program, sharded

PACKS = 4
# The order and the strategy.
WAYS = {"balanced": ("balanced", "auto"), "zigzag": ("zigzag", "auto")}
# Whether it is causal, its window, and how many packs.
MASKS = {
    "a window of 1,024": (True, 1023, 20),
    "all of its document": (False, None, 20),
    "one causal document": (True, None, 0),
    "that, with the window": (True, 1023, 0),
}


def _mask(documents: Array) -> dict[str, Any]:
    return {"causal": True, "q_segments": documents, "kv_segments": documents}


def _processes(session: Session, grad: bool) -> list[str]:
    """A process for each thread, under MPI, over one process with them all."""
    ranks = session.threads
    tokens = ranks * TOKENS_PER_DEVICE
    whole = Attention(
        queries=tokens, heads=8, kv_heads=2, head_size=128, dtype="bf16", causal=True, segments=True
    )
    programs = {"threads": Program([whole], grad=grad, lse=False)}
    for name, (order, strategy) in WAYS.items():
        op = replace(whole, strategy=strategy, shardings=sharded(tokens="cp", order=order))
        programs[name] = Program([op], {"cp": ranks}, grad=grad, lse=False)
    artifacts = {
        name: session.commands.compile(program, "cpu", session.folder / f"balance-{name}.mattn")
        for name, program in programs.items()
    }
    commands = replace(session.commands, launcher=(*MPIRUN, "-n", str(ranks)))
    job = replace(session, commands=commands, threads=1)
    q, k, v = whole.random_inputs(np.random.default_rng(0))[:3]
    q, k, v = np.nan_to_num(q), np.nan_to_num(k), np.nan_to_num(v)
    totals = dict.fromkeys(programs, 0.0)
    for seed in range(PACKS):
        documents = pack(seed, tokens)[None]
        inputs = [q, k, v, documents, documents]
        oracle = whole.oracle(inputs, sample=16)
        layout = ma.balance(ranks, **_mask(documents)).table
        for name, program in programs.items():
            given = [*inputs, *[q] * grad, *[layout] * (name == "balanced")]
            runner = session if name == "threads" else job
            seconds, results = runner.time(
                artifacts[name], given, session.rounds, program.result_count
            )
            totals[name] += seconds
            session.check(f"balance/{name}", oracle.out(results[0]))
    ratios = (f"{totals[name] / totals['threads']:.2f}" for name in WAYS)
    return [f"{totals['threads'] / PACKS * 1e3:.0f}", *ratios]


def _solving(devices: int) -> list[str]:
    times, ours, heaps = [], [], []
    for seed in range(20):
        documents = pack(seed, devices * TOKENS_PER_DEVICE)
        start = time.perf_counter()
        tokens = ma.balance(devices, **_mask(documents)).tokens[0]
        times.append(time.perf_counter() - start)
        sight = Sight.of(documents)
        ours.append(sight.spread(tokens))
        heaps.append(sight.spread(sight.by_heap(devices)))
    others = (devices - 1) * TOKENS_PER_DEVICE
    cells = [f"{statistics.median(times) * 1e3:.1f}"]
    for spreads in ours, heaps:
        cells.append(f"{np.mean([x.imbalance for x in spreads]):.3f}")
        cells.append(f"{np.mean([x.fetched.max() for x in spreads]) / others:.2f}")
    return cells


def _under(devices: int, causal: bool, window: int | None, packs: int) -> list[str]:
    """With no packs, of one document."""
    tokens = devices * TOKENS_PER_DEVICE
    spreads = []
    for documents in [pack(seed, tokens) for seed in range(packs)] or [np.zeros(tokens, np.int32)]:
        mask: dict[str, Any] = _mask(documents) | {"causal": causal, "window": (window, None)}
        shards = [ma.balance(devices, **mask).tokens[0]]
        shards += [by_formula(order, tokens, devices) for order in ORDERS]
        found = map(Sight.of(documents, causal, window).spread, shards)
        spreads.append([(x.imbalance, x.fetched.max()) for x in found])
    others = tokens - TOKENS_PER_DEVICE
    return [f"{imbalance:.2f}, {keys / others:.3f}" for imbalance, keys in np.mean(spreads, 0)]


def _predicted(devices: int) -> list[str]:
    """Milliseconds for a layer's forward and backward passes."""
    tokens = devices * TOKENS_PER_DEVICE
    q, k = (ma.ShapeDtype((1, tokens, heads, 128), ml_dtypes.bfloat16) for heads in (32, 8))
    machine: dict[str, Any] = {
        "mesh": ma.Mesh(node=devices // 8, gpu=8),
        "q_spec": (None, ("node", "gpu"), None, None),
        "links": {"node": "infiniband", "gpu": "nvlink"},
        "target": "sm_90",
    }
    seconds = []
    for seed in range(8):
        documents = pack(seed, tokens)
        heap = ma.Layout(Sight.of(documents).by_heap(devices)[None])
        orders: tuple[str | ma.Layout, ...] = "balanced", heap, "zigzag", "striped"
        balanced, heaped, zigzag, striped = (
            ma.plan(q, k, k, grad=True, order=order, **_mask(documents), **machine)
            for order in orders
        )
        moving_keys = (x for x in zigzag.candidates if x.strategy in ("all_gather", "ring"))
        others = (x for x in (*zigzag.candidates, *striped.candidates) if x.strategy != "fetch")
        fastest = (min(x.seconds for x in some) for some in (moving_keys, others))
        seconds.append([balanced.seconds, heaped.seconds, *fastest])
    return [f"{x * 1e3:.1f}" for x in np.mean(seconds, axis=0)]


def processes(session: Session) -> None:
    passes = {"forward": False, "forward and backward": True}
    print_table(
        f"Packs on {session.threads} processes, over the time of one with as many threads",
        ["pass", "one process, ms", *WAYS],
        [[x, *_processes(session, grad)] for x, grad in passes.items() if session.selects(x)],
    )


def run(session: Session) -> None:
    if session.selects("balance/solver"):
        print_table(
            "Layouts for 20 packs: imbalance, and the share of the others' keys that one fetches",
            ["devices", "ms to solve", "imbalance", "fetches", "a heap's imbalance", "its fetches"],
            [[devices, *_solving(devices)] for devices in (8, 64)],
        )
    if session.selects("balance/masks"):
        print_table(
            "Other masks: imbalance, and the share of the others' keys that one fetches",
            ["mask", "devices", "balanced", *ORDERS],
            [[name, n, *_under(n, *mask)] for name, mask in MASKS.items() for n in (8, 64)],
        )
    if session.selects("balance/prediction"):
        print_table(
            "Predicted, not measured: ms for a layer's attention and its gradient on H100s",
            ["GPUs", "balanced", "heap", "zigzag, ring or all-gather", "best with no fetch"],
            [[devices, *_predicted(devices)] for devices in (8, 16, 32, 64)],
        )
