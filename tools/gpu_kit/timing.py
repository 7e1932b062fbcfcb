"""How one side is timed and checked. Both sides, in their own processes, get the same inputs."""

import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_kit.cases import Timed
from harness import operands
from harness.contractions import TimedProduct
from harness.experts import Layers, TimedLayer
from harness.floats import Array, FloatType, random_normal
from harness.program import Program
from harness.timed import CacheRead, TimedRead, Workload

DOCUMENTS = 12
Work = Workload | TimedProduct | TimedLayer | TimedRead
# Takes the numbers of warm-up and timed runs too; gives the times and the results.
Timer = Callable[[Work, int, int], tuple[list[float], list[Array]]]


@functools.cache
def _values(dtype: FloatType, count: int, seed: int) -> Array:
    """The timed shapes all have as many elements, so they share these."""
    return random_normal(np.random.default_rng(seed), dtype, (count,))


def repetitions(small: bool) -> tuple[int, int]:
    """Warm-up runs, then timed ones."""
    return (1, 1) if small else (10, 30)


def _attention(program: Program) -> Workload:
    (op,) = program.ops
    shapes = enumerate(map(op.shape, ("q", "k", "v", "out")))
    *inputs, dout = (_values(op.dtype, math.prod(s), seed).reshape(s) for seed, s in shapes)
    if op.segments:
        inputs += [operands.documents(op.batch, op.queries, DOCUMENTS)] * 2
    return Workload(op, inputs, dout if program.grad else None, sample=256)


def _work(program: Timed) -> Work:
    if isinstance(program, CacheRead):
        shapes = enumerate(map(program.op.shape, "qkv"))
        return TimedRead(
            program, *(_values(program.op.dtype, math.prod(s), i).reshape(s) for i, s in shapes)
        )
    if isinstance(program, Layers):
        return TimedLayer(program)
    return _attention(program) if isinstance(program, Program) else TimedProduct(program)


def measure(program: Timed, timer: Timer, small: bool) -> dict[str, Any]:
    work = _work(program)
    seconds, results = timer(work, *repetitions(small))
    verdicts = work.verdicts(results)
    median = statistics.median(seconds)
    if isinstance(work, TimedRead):
        rate = {"gbps": work.bytes_read / median / 1e9}
    else:
        rate = {"tflops": work.flops / median / 1e12}
    return {
        "ok": all(verdict.holds for verdict in verdicts.values()),
        **{name: str(verdict) for name, verdict in verdicts.items()},
        "seconds": seconds,
        **rate,
    }
