"""Runs the benchmarks, checks their results, and prints Markdown tables."""

import argparse
import importlib
import importlib.metadata
import json
import os
import platform
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from bench import cases
from bench.session import Session, printed
from devtool.build import build_commands
from devtool.environment import BUILD, CORES, ROOT
from harness.commands import Commands

# Each suite's module and function. A module may import the package, so it loads after the build.
SUITES = {
    "forward": "wide.forward",
    "decode": "wide.decode",
    "wide": "wide.wide",
    "capacity": "capacity.run",
    "functions": "functions.run",
    "lists": "lists.run",
    "ranks": "ranks.run",
    "processes": "balance.processes",
    "balance": "balance.run",
    "sizes": "sizes.run",
    "block": "block.run",
    "jax": "jax_attention.run",
    "generate": "generate.run",
    "compile": "compile_time.run",
    "depth": "block.depth",
    "growth": "compile_time.growth",
    "main-loop": "main_loop.run",
}
FIGURES, PAGE = BUILD / "bench" / "figures.json", ROOT / "docs" / "performance.md"


def _machine(threads: int) -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    peers = {
        "PyTorch": "torch",
        "OpenVINO": "openvino",
        "ONNX Runtime": "onnxruntime",
        "JAX": "jax",
    }
    versions = ", ".join(f"{x} {importlib.metadata.version(name)}" for x, name in peers.items())
    return f"{threads} cores ({model[1] if model else platform.machine()}), with {versions}"


def _options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", choices=SUITES, action="append", help="a suite; by default the first three")
    add("--seed", type=int, default=0, help="of the wide suite's cases")
    add("--count", type=int, default=300, help="of those")
    add("--filter", default="", help="a regular expression that picks cases by name")
    add("--case", action="append", default=[], help="a name, with any sizes, to run alone")
    add("--threads", type=int, default=CORES, help="the cores that every side may use")
    add("--rounds", type=int, default=3, help="the turns that each side takes")
    add("--json", type=Path, help="a file for the raw figures")
    add("--page", action="store_true", help=f"write {PAGE.name}, and keep its figures in {FIGURES}")
    add("--rewrite", action="store_true", help="write the page from those, and measure nothing")
    options = parser.parse_args(arguments)
    if min(options.threads, options.rounds, options.count) < 1 or options.threads > CORES:
        parser.error(f"--rounds and --count must be at least 1, and --threads from 1 to {CORES}")
    if options.page and (options.filter or options.case):
        parser.error("--page takes whole suites, with no --filter or --case")
    try:
        options.filter, options.case = re.compile(options.filter), [*map(cases.parse, options.case)]
    except (re.error, ValueError) as error:
        parser.error(f"bad --filter or --case: {error}")
    return options


def _run(suite: str, options: argparse.Namespace) -> dict[str, Any]:
    module, function = SUITES[suite].split(".")
    start, machine = time.monotonic(), _machine(options.threads)
    with tempfile.TemporaryDirectory(prefix="meshattn-") as folder:
        given = options.threads, options.rounds, options.filter, options.seed, options.count
        session = Session(Commands(BUILD / "bin"), Path(folder), *given, options.case)
        printed.clear()
        getattr(importlib.import_module(f"bench.{module}"), function)(session)
    print(f"\n{suite} took {time.monotonic() - start:.0f} s on {machine}.")
    return session.figures | {"machine": machine, "tables": [*printed], "wrong": session.wrong}


def main(arguments: list[str]) -> int:
    options = _options(arguments)
    page = importlib.import_module("bench.page") if options.page or options.rewrite else None
    default = page.suites(PAGE) if page else ["wide"] if options.case else list(SUITES)[:3]
    suites, figures = [] if options.rewrite else options.only or default, {}
    if suites:
        build_commands("fma-peak", "read-peak", "MeshAttnPython")
        # The package and JAX take a thread for each core that they may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
        os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(options.threads))
        importlib.import_module("torch").set_num_threads(options.threads)
        sys.path.append(str(ROOT / "examples"))
    kept = json.loads(FIGURES.read_text()) if page and FIGURES.exists() else {}
    for suite in suites:
        figures[suite] = _run(suite, options)
        if options.json:
            options.json.write_text(json.dumps(figures, indent=1))
        if page:
            FIGURES.write_text(json.dumps(kept | figures, indent=1))
    errors = [f"FAILED: {x}" for each in figures.values() for x in each["wrong"]]
    if page:
        try:
            page.write(PAGE, kept | figures)
        except ValueError as error:
            errors.append(f"{PAGE.name} is not written: {error}")
    print(*errors, sep="\n", file=sys.stderr)
    return 1 if errors else 0
