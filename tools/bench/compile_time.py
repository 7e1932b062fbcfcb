"""The whole of meshattn-compile, from start to exit, on the main example and on a huge mesh."""

import itertools
import statistics
import time

from bench.session import Session, print_table
from devtool.environment import EXAMPLE
from harness.program import HUGE

PROGRAMS = {EXAMPLE.name: EXAMPLE, "16M tokens on 1,024 devices": HUGE}


def run(session: Session) -> None:
    rows = []
    for name, target in itertools.product(PROGRAMS, ("cpu", "sm_80")):
        if not session.selects(f"{name}/{target}"):
            continue
        artifact, seconds = session.folder / "example.mattn", []
        for _ in range(session.rounds):
            start = time.perf_counter()
            session.uncached.compile(PROGRAMS[name], target, artifact)
            seconds.append(time.perf_counter() - start)
        rows.append(
            [name, target, f"{statistics.median(seconds):.2f}", artifact.stat().st_size // 1024]
        )
    if rows:
        print_table("Compiling", ["program", "target", "seconds", "artifact, KiB"], rows)
