"""Attention on the CPU, forward and in training, beside PyTorch's fused kernels."""

import itertools
import statistics
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import torch

from bench.session import Session, print_table
from devtool.environment import BUILD
from harness import peers
from harness.floats import Array, FloatType, random_normal
from harness.program import Attention, Program
from harness.timed import Workload

TYPES: tuple[FloatType, ...] = ("f32", "bf16")
# A case smaller than this, for each thread, is warmed up and repeated to fill it.
FLOPS_PER_TURN = 1.2e10


@dataclass(frozen=True)
class Measurement:
    """Rates in FLOP/s, each from its side's best round."""

    op: Attention
    ours: float
    theirs: float
    layout: str


def _cases(threads: int) -> dict[str, Attention]:
    # PyTorch gives each thread an equal run of rows, which under a causal mask is an equal share
    # of the work only if the threads divide the heads.
    return {
        f"{dtype}/d{head_size}/{length}k/{'causal' if causal else 'full'}": Attention(
            queries=1024 * length,
            heads=threads * max(1, 4 // length),
            head_size=head_size,
            dtype=dtype,
            causal=causal,
        )
        for dtype, head_size, causal, length in itertools.product(
            TYPES, (64, 128), (False, True), (1, 2, 4, 8, 16)
        )
    }


def _fma_peak(threads: int) -> float:
    return float(subprocess.check_output([BUILD / "bench" / "fma-peak", str(threads)]))


def _measure(session: Session, name: str, op: Attention, grad: bool) -> Measurement:
    random, program = np.random.default_rng(0), Program([op], grad=grad, lse=not grad)
    inputs = op.random_inputs(random)
    dout = random_normal(random, op.dtype, op.shape("out")) if grad else None
    work = Workload(op, inputs, dout, sample=128)
    artifact = session.commands.compile(program, "cpu", session.folder / "dense.mattn")
    repeat = max(1, int(FLOPS_PER_TURN * session.threads / op.flops))
    warmup = int(repeat > 1)

    def check(side: str, results: list[Array]) -> None:
        for result, verdict in work.verdicts(results).items():
            session.check(f"{side}'s {result} on {name}", verdict)

    layouts = peers.layouts(op, work.tensors, "cpu")
    ours, theirs = [], []
    for _ in range(session.rounds):
        median, results = session.time(
            artifact, work.arguments, repeat, warmup, program.result_count
        )
        ours.append(median)
        check("meshattn", results)
        for layout, tensors in layouts.items():
            call = peers.fused(op, tensors, "FLASH_ATTENTION")
            seconds, results = peers.times(call, warmup, repeat)
            theirs.append((statistics.median(seconds), layout))
            check("PyTorch", results)
        # The first round tries every layout, and the others only the fastest.
        best, layout = min(theirs)
        layouts = {layout: layouts[layout]}
    return Measurement(op, work.flops / min(ours), work.flops / best, layout)


def _report(title: str, measurements: list[Measurement], peak: float) -> None:
    def rates(ours: float, theirs: float) -> list[str]:
        with_shares = [f"{rate / 1e9:.1f} ({rate / peak:.0%})" for rate in (ours, theirs)]
        return [*with_shares, f"{ours / theirs:.2f}"]

    rows: list[list[object]] = [
        [
            "causal" if m.op.causal else "full",
            *(m.op.head_size, m.op.queries, m.op.heads, m.layout),
            *rates(m.ours, m.theirs),
        ]
        for m in measurements
    ]
    ours = statistics.geometric_mean(m.ours for m in measurements)
    theirs = statistics.geometric_mean(m.theirs for m in measurements)
    rows.append(["**geometric mean**", "", "", "", "", *rates(ours, theirs)])
    print_table(
        f"{title}: GFLOP/s (share of the FMA peak)",
        [
            "mask",
            "head size",
            "tokens",
            "heads",
            "PyTorch's layout",
            "meshattn",
            "PyTorch",
            "ratio",
        ],
        rows,
    )
    print(f"\nThe lowest ratio is {min(m.ours / m.theirs for m in measurements):.2f}.")


def _run(session: Session, grad: bool) -> None:
    torch.set_num_threads(session.threads)
    measurements, peak = [], 0.0
    for name, op in _cases(session.threads).items():
        if session.selects(name):
            measurements.append(measurement := _measure(session, name, op, grad))
            peak = max(peak, _fma_peak(session.threads))
            print(f"{name}: {measurement.ours / measurement.theirs:.2f}x", file=sys.stderr)
    if measurements:
        print(f"\nPyTorch {torch.__version__}. The FMA peak is {peak / 1e9:.1f} GFLOP/s.")
    for dtype in TYPES:
        if of_type := [m for m in measurements if m.op.dtype == dtype]:
            _report(f"{'Training' if grad else 'Forward'}, {dtype}", of_type, peak)


def forward(session: Session) -> None:
    _run(session, grad=False)


def training(session: Session) -> None:
    _run(session, grad=True)
