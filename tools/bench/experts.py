"""A mixture of 8 experts, top-2, on the CPU, beside a PyTorch loop over the experts."""

import statistics

import torch

from bench.session import Session, print_table
from harness import peers
from harness.experts import Layers, Moe, TimedLayer
from harness.floats import FloatType

# Mixtral 8x7B's width and hidden size, each over 4.
WIDTH, HIDDEN = 1024, 3584
TOKENS = (2048, 256, 16, 1)
TYPES: dict[str, FloatType] = {"f32": "f32", "bf16": "bf16", "int8": "bf16"}


def _measure(session: Session, name: str, op: Moe) -> tuple[float, float]:
    """Each side's best round, in seconds. PyTorch has the faster of two layouts of weights."""
    program = Layers([op], loss=False)
    work = TimedLayer(program)
    artifact = session.commands.compile(program, "cpu", session.folder / "experts.mattn")
    calls = [peers.experts(op, work.arguments, "cpu", linear) for linear in (False, True)]
    warmup, repeat = (1, 2) if op.tokens > 256 else (2, 7)
    ours, theirs = [], []
    for _ in range(session.rounds):
        seconds, results = session.time(artifact, work.arguments, repeat, warmup, count=1)
        ours.append(seconds)
        theirs += [statistics.median(peers.times(call, warmup, repeat)[0]) for call in calls]
    session.check(name, work.verdicts(results)["out"])
    return min(ours), min(theirs)


def run(session: Session) -> None:
    torch.set_num_threads(session.threads)
    rows = []
    for weights, dtype in TYPES.items():
        for tokens in TOKENS:
            name = f"{weights}/{tokens}"
            if not session.selects(f"experts/{name}"):
                continue
            quantized = weights == "int8"
            op = Moe(tokens=tokens, width=WIDTH, hidden=HIDDEN, dtype=dtype, quantized=quantized)
            ours, theirs = _measure(session, name, op)
            times = [f"{seconds * 1e3:.1f}" for seconds in (ours, theirs)]
            rows.append([name, *times, f"{theirs / ours:.2f}"])
    if rows:
        columns = ["weights and tokens", "meshattn, ms", "PyTorch, ms", "times PyTorch's speed"]
        print_table("A mixture of experts", columns, rows)
