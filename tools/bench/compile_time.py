"""The whole of meshattn-compile, from start to exit, on examples and on ever larger programs."""

import itertools
import resource
import statistics
import time

import numpy as np

import meshattn as ma
from bench.session import Session, print_table
from devtool.environment import EXAMPLE
from harness.large import MODELS, TEXTS
from harness.program import HUGE

PROGRAMS = {EXAMPLE.name: EXAMPLE, "16M tokens on 1,024 devices": HUGE}
# The least size of each large program, which is then doubled twice.
SIZES = {
    "chain": 7500,
    "curved chain": 7500,
    "reshapes": 7500,
    "views": 7500,
    "long body": 7500,
    "index chain": 7500,
}
LEAST_COUNT = 256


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


def _source(name: str, n: int) -> str:
    if name in TEXTS:
        return TEXTS[name](n)
    model = MODELS[name]
    return ma.jit(lambda xs: model.function(np, n, xs), target="cpu").lower(model.arguments(n)).ir


def _processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def growth(session: Session) -> None:
    rows = []
    for name, options in itertools.product([*MODELS, *TEXTS], ([], ["--grad"])):
        case = " ".join([name, *options])
        if not session.selects(case):
            continue
        least, seconds = SIZES.get(name, LEAST_COUNT), []
        for n in least, 2 * least, 4 * least:
            source, start = _source(name, n), _processor_seconds()
            session.uncached.compile(source, "cpu", session.folder / "large.mattn", *options)
            seconds.append(f"{_processor_seconds() - start:.2f}")
        rows.append([case, f"{least:,}", *seconds])
    if rows:
        print_table(
            "Compiling large programs, CPU seconds", ["program", "n", "at n", "2n", "4n"], rows
        )
