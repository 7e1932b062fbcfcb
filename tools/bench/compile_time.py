"""The whole of meshattn-compile, from start to exit, on examples and on ever larger programs."""

import functools
import itertools
import os
import subprocess
import sys

import numpy as np

import meshattn as ma
from bench.session import Session, print_table, processor_seconds
from devtool.environment import EXAMPLE
from harness.large import MODELS, TEXTS
from harness.program import HUGE

PROGRAMS = {EXAMPLE.name: EXAMPLE, "16M tokens on 1,024 devices": HUGE}
# The least size of each large program, which is then doubled twice.
SIZES = dict.fromkeys(
    ("chain", "curved chain", "reshapes", "views", "long body", "index chain"), 7500
)
LEAST_COUNT = 256
SCRIPT = (
    "import numpy, meshattn; meshattn.attention(*numpy.ones((3, 1, 16, 2, 64), 'f'), target='cpu')"
)
FIRST_CALL = sys.executable, "-c", SCRIPT


def run(session: Session) -> None:
    rows = []
    for name, target in itertools.product(PROGRAMS, ("cpu", "sm_80")):
        if not session.selects(f"{name}/{target}"):
            continue
        artifact = session.folder / "example.mattn"
        call = functools.partial(session.uncached.compile, PROGRAMS[name], target, artifact)
        rows.append(
            [name, target, f"{session.best([call])[0]:.2f}", artifact.stat().st_size // 1024]
        )
    for name, cache in ("empty", ""), ("warm", str(session.folder)):
        if session.selects(case := f"a first call from Python, {name} cache"):
            variables = os.environ | {"MESHATTN_CACHE_DIR": cache}
            first = functools.partial(subprocess.check_call, FIRST_CALL, env=variables)
            rows.append([case, "cpu", f"{session.best([first], turns=2)[0]:.2f}", ""])
    print_table("Compiling", ["program", "target", "seconds", "artifact, KiB"], rows)


def _source(name: str, n: int) -> str:
    if name in TEXTS:
        return TEXTS[name](n)
    model = MODELS[name]
    return ma.jit(lambda xs: model.function(np, n, xs), target="cpu").lower(model.arguments(n)).ir


def growth(session: Session) -> None:
    rows = []
    for name, options in itertools.product([*MODELS, *TEXTS], ([], ["--grad"])):
        case = " ".join([name, *options])
        if not session.selects(case):
            continue
        least, seconds = SIZES.get(name, LEAST_COUNT), []
        for n in least, 2 * least, 4 * least:
            source, start = _source(name, n), processor_seconds()
            session.uncached.compile(source, "cpu", session.folder / "large.mattn", *options)
            seconds.append(f"{processor_seconds() - start:.2f}")
        rows.append([case, f"{least:,}", *seconds])
    print_table("Compiling large programs, CPU seconds", ["program", "n", "at n", "2n", "4n"], rows)
