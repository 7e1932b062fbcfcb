"""A Llama block's matrix products on the CPU, in training and in decode, beside torch.matmul."""

import statistics
from collections.abc import Mapping

import torch

from bench.session import Session, print_table
from harness import peers
from harness.contractions import BF16, F32, QUANTIZED, Einsum, Products

TOKENS, WIDTH, KV_WIDTH, HIDDEN = 4096, 1024, 256, 2816
# At least as large as the last cache, even in i8.
DECODE_WEIGHT = {"k": 4096, "n": 8192}
REPEAT = 3


def _training() -> dict[str, Einsum]:
    weights = {"q": (WIDTH, WIDTH), "kv": (WIDTH, KV_WIDTH), "up": (WIDTH, HIDDEN)}
    weights["down"] = (HIDDEN, WIDTH)
    specs = {"y": "ti,io->to", "dx": "to,io->ti", "dw": "ti,to->io", "both": "it,oi->to"}
    return {
        f"{types[0]}/{weight}/{name}": Einsum(spec, {"t": TOKENS, "i": inner, "o": outer}, types)
        for types in (F32, BF16)
        for weight, (inner, outer) in weights.items()
        for name, spec in specs.items()
    }


def _decode() -> dict[str, Einsum]:
    return {
        f"{types[1]}/{order}/{rows}": Einsum(f"mk,{order}->mn", {"m": rows, **DECODE_WEIGHT}, types)
        for types in (F32, BF16, QUANTIZED)
        for order in ("kn", "nk")
        for rows in (1, 8)
    }


def _measure(session: Session, name: str, product: Einsum) -> tuple[float, float]:
    """Each side's best round, in seconds."""
    program = Products([product])
    inputs = program.random_inputs()
    artifact = session.commands.compile(program, "cpu", session.folder / "matmul.mattn")
    peer = peers.matmul(product, inputs, "cpu")
    ours, theirs = [], []
    for _ in range(session.rounds):
        seconds, results = session.time(artifact, inputs, REPEAT, count=1)
        ours.append(seconds)
        theirs.append(statistics.median(peers.times(peer, 1, REPEAT)[0]))
    for verdict in program.verdicts(inputs, results).values():
        session.check(name, verdict)
    return min(ours), min(theirs)


def _selected(session: Session, cases: Mapping[str, Einsum]) -> dict[str, Einsum]:
    return {name: case for name, case in cases.items() if session.selects(f"matmul/{name}")}


def run(session: Session) -> None:
    torch.set_num_threads(session.threads)
    rows = []
    for name, product in _selected(session, _training()).items():
        ours, theirs = _measure(session, name, product)
        rates = [f"{product.flops / seconds / 1e9:.0f}" for seconds in (ours, theirs)]
        rows.append([name, *rates, f"{theirs / ours:.2f}"])
    if rows:
        columns = ["product", "meshattn, GFLOP/s", "PyTorch, GFLOP/s", "ratio"]
        print_table(f"Matrix products on {TOKENS} tokens", columns, rows)

    rows = []
    for name, product in _selected(session, _decode()).items():
        ours, theirs = _measure(session, name, product)
        size = {"f32": 4, "bf16": 2, "i8": 1}[product.types[1]]
        rate = size * DECODE_WEIGHT["k"] * DECODE_WEIGHT["n"] / ours
        rows.append([name, f"{ours * 1e3:.1f}", f"{rate / 1e9:.1f}", f"{theirs / ours:.2f}"])
    if rows:
        columns = ["weight, order and rows", "ms", "GB/s of weight", "times PyTorch's speed"]
        print_table("Few rows", columns, rows)
