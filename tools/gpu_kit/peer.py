"""Times one of PyTorch's kernels on the kit's shapes, and prints a JSON line for each.

Each peer has a process of its own, so that one that crashes or hangs takes nothing else with it.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch

from gpu_kit import timing
from gpu_kit.cases import Catalogue
from harness import peers
from harness.contractions import TimedProduct
from harness.experts import TimedLayer
from harness.floats import Array
from harness.timed import TimedRead


def _backend(peer: str, device: str) -> str:
    """The CPU has no cuDNN, so there the plain kernel stands in for it."""
    cudnn = "CUDNN_ATTENTION" if device == "cuda" else "MATH"
    return cudnn if peer == "cudnn" else "FLASH_ATTENTION"


def _fastest(calls: list[peers.Call], warmup: int, repeat: int) -> tuple[list[float], list[Array]]:
    """A kernel may refuse some of the forms, but not all."""
    runs, refusals = [], []
    for call in calls:
        try:
            runs.append(peers.times(call, warmup, repeat))
        except RuntimeError as error:
            refusals.append(error)
    if not runs:
        raise refusals[0]
    return min(runs, key=lambda run: sum(run[0]))


def _time(
    peer: str, device: str, work: timing.Work, warmup: int, repeat: int
) -> tuple[list[float], list[Array]]:
    """Gives the faster layout's times. Flex would compile for each, so it gets only its own."""
    if isinstance(work, TimedProduct):
        return peers.times(peers.matmul(work.product, work.arguments, device), warmup, repeat)
    if isinstance(work, TimedLayer):
        return peers.times(peers.experts(work.op, work.arguments, device), warmup, repeat)
    if isinstance(work, TimedRead):
        forms = peers.decode(work.op, work.arguments, _backend(peer, device), device)
        return _fastest(forms, warmup, repeat)
    op, layouts = work.op, peers.layouts(work.op, work.tensors, device)
    segments = work.inputs[3] if op.segments else None
    if peer == "flex" and device == "cpu" and work.dout is not None:
        # Flex has no backward pass on the CPU, so there the plain kernel stands in for it.
        calls = [peers.fused(op, layouts["BHSD"], "MATH", segments)]
    elif peer == "flex":
        compiler = "inductor" if device == "cuda" else "eager"
        calls = [peers.flex(op, layouts["BHSD"], compiler, segments)]
    else:
        calls = [peers.fused(op, tensors, _backend(peer, device)) for tensors in layouts.values()]
    return _fastest(calls, warmup, repeat)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kit", type=Path)
    parser.add_argument("peer")
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("names", nargs="+")
    options = parser.parse_args()
    small = options.device == "cpu"
    programs = Catalogue.of_kit(options.kit, small).timed_by(options.peer)
    for name in options.names:
        timer = partial(_time, options.peer, options.device)
        try:
            entry = timing.measure(programs[name], timer, small)
        except Exception as error:
            entry = {"ok": False, "failure": repr(error)}
        print(json.dumps({"name": name, "torch": torch.__version__, **entry}), flush=True)


if __name__ == "__main__":
    main()
