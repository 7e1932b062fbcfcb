"""The inputs that every side of a timing gets, and its rate."""

import functools
import math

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


@functools.cache
def _values(dtype: FloatType, count: int, seed: int) -> Array:
    """The timed shapes all have as many elements, so they share these."""
    return random_normal(np.random.default_rng(seed), dtype, (count,))


def _attention(program: Program) -> Workload:
    (op,) = program.ops
    shapes = enumerate(map(op.shape, ("q", "k", "v", "out")))
    *inputs, dout = (_values(op.dtype, math.prod(s), seed).reshape(s) for seed, s in shapes)
    if op.segments:
        inputs += [operands.documents(op.batch, op.queries, DOCUMENTS)] * 2
    return Workload(op, inputs, dout if program.grad else None, sample=256)


def work_for(program: Timed) -> Work:
    if isinstance(program, CacheRead):
        shapes = enumerate(map(program.op.shape, "qkv"))
        return TimedRead(
            program, *(_values(program.op.dtype, math.prod(s), i).reshape(s) for i, s in shapes)
        )
    if isinstance(program, Layers):
        return TimedLayer(program)
    return _attention(program) if isinstance(program, Program) else TimedProduct(program)


def rate(work: Work, seconds: float) -> dict[str, float]:
    if isinstance(work, TimedRead):
        return {"gbps": work.bytes_read / seconds / 1e9}
    return {"tflops": work.flops / seconds / 1e12}
