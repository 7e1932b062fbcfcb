"""How one side is timed and checked. Both sides, in their own processes, get the same inputs."""

import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from harness import operands
from harness.floats import Array, FloatType, random_normal
from harness.program import Attention

DOCUMENTS = 12
# Takes the inputs and the numbers of warm-up and timed runs; gives the times and the output.
Timer = Callable[[list[Array], int, int], tuple[list[float], Array]]


@functools.cache
def _values(dtype: FloatType, count: int, seed: int) -> Array:
    """The timed shapes all have as many elements, so they share these."""
    return random_normal(np.random.default_rng(seed), dtype, (count,))


def measure(op: Attention, timer: Timer, small: bool) -> dict[str, Any]:
    shapes = [op.shape(tensor) for tensor in "qkv"]
    inputs = [_values(op.dtype, math.prod(s), seed).reshape(s) for seed, s in enumerate(shapes)]
    flops = op.flops
    if op.segments:
        segments = operands.documents(op.batch, op.queries, DOCUMENTS)
        inputs += [segments, segments]
        flops = op.packed_flops(segments)
    seconds, out = timer(inputs, 1, 1) if small else timer(inputs, 10, 30)
    # A sample of the last head of the last batch row: the far end of every buffer.
    corner = np.s_[-1:, :, -1:]
    sampled = [tensor[corner[: tensor.ndim]] for tensor in inputs]
    verdict = op.oracle(sampled, sample=256).out(out[corner])
    median = statistics.median(seconds)
    return {
        "ok": verdict.holds,
        "out": str(verdict),
        "seconds": seconds,
        "tflops": flops / median / 1e12,
    }
