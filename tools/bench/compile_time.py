"""The whole of meshattn-compile, from start to exit, on the main example."""

import dataclasses
import statistics
import time

from bench.session import Session, print_table
from devtool.environment import EXAMPLE


def run(session: Session) -> None:
    rows = []
    uncached = dataclasses.replace(session.commands, variables={"MESHATTN_CACHE_DIR": ""})
    for target in filter(session.selects, ("cpu", "sm_80")):
        artifact, seconds = session.folder / "example.mattn", []
        for _ in range(session.rounds):
            start = time.perf_counter()
            uncached.compile(EXAMPLE, target, artifact)
            seconds.append(time.perf_counter() - start)
        rows.append([target, f"{statistics.median(seconds):.2f}", artifact.stat().st_size // 1024])
    if rows:
        print_table(f"Compiling {EXAMPLE.name}", ["target", "seconds", "artifact, KiB"], rows)
