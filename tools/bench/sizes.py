"""What compiling once costs: one artifact for all sizes, beside one compiled for each."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from bench.session import Session, print_table, processor_seconds
from harness.program import CAUSAL_GQA, Program, sharded

SELF = {"batch": "batch:1", "queries": "tokens:4096"}
# examples/causal_gqa.mlir.
EXAMPLE = Program(
    [replace(CAUSAL_GQA, shardings=sharded(tokens="cp", heads="tp"), run_time=SELF)],
    {"cp": 2, "tp": 2},
    lse=False,
)
ONE_DEVICE = Program([replace(CAUSAL_GQA, run_time={**SELF, "keys": "keys:4096"})], lse=False)
# The program, its queries and keys, and the runs that a turn takes.
CASES = {
    "the example, 4K tokens": (EXAMPLE, 4096, 4096, 10),
    "the example, 4K tokens, with gradients": (replace(EXAMPLE, grad=True), 4096, 4096, 4),
    "one device, 4K tokens": (ONE_DEVICE, 4096, 4096, 10),
    "one device, 20 tokens": (ONE_DEVICE, 20, 20, 10_000),
    "one device, 1 query over 4K keys": (ONE_DEVICE, 1, 4096, 4000),
    "one device, 1 query over 100 keys": (ONE_DEVICE, 1, 100, 4000),
}


def _compare(session: Session, name: str) -> list[str]:
    program, queries, keys, repeat = CASES[name]
    op = replace(program.ops[0], queries=queries, keys=keys, run_time={})
    static = replace(program, ops=[op])
    inputs = static.random_inputs()
    oracle = op.oracle(inputs[:3], sample=48)
    artifacts = [
        session.commands.compile(each, "cpu", session.folder / f"sizes{i}.mattn")
        for i, each in enumerate([static, program])
    ]
    times: dict[Path, list[tuple[float, float]]] = {artifact: [] for artifact in artifacts}
    for artifact in artifacts * session.rounds:
        before = processor_seconds()
        seconds, results = session.time(artifact, inputs, repeat, count=static.result_count)
        times[artifact].append((seconds, processor_seconds() - before))
        session.check(name, oracle.out(results[0]))
    (wall, busy), (own_wall, own_busy) = np.min([*times.values()], axis=1)
    ratios = (f"{own_wall / wall:.3f}", f"{own_busy / busy:.3f}")
    return [name, f"{wall * 1e3:.4g}", f"{own_wall * 1e3:.4g}", *ratios]


def run(session: Session) -> None:
    columns = ["case", "static, ms", "any size, ms", "ratio", "ratio of processor time"]
    rows = (_compare(session, name) for name in filter(session.selects, CASES))
    print_table("Causal bf16 attention, compiled for one size and for any", columns, rows)
