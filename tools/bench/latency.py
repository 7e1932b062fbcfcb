"""What a Python caller waits for, besides the kernels: checks, compilation and start-up."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from bench.session import Session, print_table
from devtool.build import build
from devtool.environment import PACKAGE_PARENT
from harness.program import Attention

# Prints the system's clock, which the parent shares, when it has its result.
FIRST_CALL = """
import time, numpy, meshattn
x = numpy.ones((1, {length}, 2, 64), numpy.float32)
meshattn.attention(x, x, x, causal=True)
print(time.monotonic())
"""


def _calls(session: Session, case: str, lengths: Iterable[int], devices: int) -> list[float]:
    """The seconds of a call for each length."""
    import meshattn as ma

    keywords: dict[str, Any] = {"causal": True, "target": "cpu"}
    if devices > 1:
        keywords |= {"mesh": ma.Mesh(cp=devices), "q_spec": (None, "cp", None, None)}
    random, seconds = np.random.default_rng(0), []
    op = Attention(queries=16, causal=True)
    q, k, v = op.random_inputs(random)
    out = ma.attention(q, k, v, **keywords)
    for length in lengths:
        if length != op.queries:
            op = Attention(queries=length, causal=True)
            q, k, v = op.random_inputs(random)
        start = time.perf_counter()
        out = ma.attention(q, k, v, **keywords)
        seconds.append(time.perf_counter() - start)
    session.check(case, op.oracle([q, k, v]).out(out))
    return seconds


def _first_call(length: int) -> float:
    start = time.monotonic()
    output = subprocess.check_output(
        [sys.executable, "-c", FIRST_CALL.format(length=length)],
        env=os.environ | {"PYTHONPATH": str(PACKAGE_PARENT)},
    )
    return float(output) - start


def run(session: Session) -> None:
    build("MeshAttnPython")
    os.environ["MESHATTN_CACHE_DIR"] = str(session.folder / "kernels")
    sys.path.insert(0, str(PACKAGE_PARENT))
    rows = []

    def report(case: str, seconds: list[float], goal: str) -> None:
        figures = statistics.median(seconds), float(np.quantile(seconds, 0.95))
        rows.append([case, *(f"{figure * 1e3:.3g}" for figure in figures), goal])

    if session.selects(case := "first call/empty cache"):
        report(case, [_first_call(16)], "")
    if session.selects(case := "first call/warm cache"):
        _first_call(16)
        report(case, [_first_call(17 + i) for i in range(3 * session.rounds)], "300")
    for devices, name in (1, "one device"), (4, "four devices"):
        if session.selects(case := f"repeated call/{name}"):
            seconds = _calls(session, case, [16] * 1000 * session.rounds, devices)
            report(case, seconds, "0.1" if devices == 1 else "")
        if session.selects(case := f"new length/{name}"):
            report(case, _calls(session, case, range(17, 17 + 30 * session.rounds), devices), "20")
    if rows:
        columns = ["case", "median, ms", "95th percentile, ms", "goal, ms"]
        print_table("Latency of meshattn.attention", columns, rows)
