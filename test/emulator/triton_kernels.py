"""Small Triton kernels. Run as a script, it prints one's PTX and launch settings as JSON."""

import json
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def matmul(a, b, c, depth):
    """[64 * grid, depth] by [depth, 64]."""
    rows, columns, steps = (
        tl.program_id(0) * 64 + tl.arange(0, 64),
        tl.arange(0, 64),
        tl.arange(0, 32),
    )
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, depth, 32):
        k = start + steps
        left = tl.load(a + rows[:, None] * depth + k[None, :], k[None, :] < depth, 0.0)
        right = tl.load(b + k[:, None] * 64 + columns[None, :], k[:, None] < depth, 0.0)
        total += tl.dot(left, right)
    tl.store(c + rows[:, None] * 64 + columns[None, :], total)


@triton.jit
def attention(q, k, v, out):
    """Causal, over [64 * grid, 64]."""
    span = tl.arange(0, 64)
    rows, tile = tl.program_id(0) * 64 + span, span[:, None] * 64 + span[None, :]
    query = tl.load(q + tl.program_id(0) * 4096 + tile)
    peak = tl.full((64,), float("-inf"), tl.float32)
    mass, total = tl.zeros((64,), tl.float32), tl.zeros((64, 64), tl.float32)
    for block in range(tl.program_id(0) + 1):
        scores = tl.dot(query, tl.trans(tl.load(k + block * 4096 + tile))) * 0.125
        scores = tl.where(rows[:, None] >= block * 64 + span[None, :], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        values = tl.load(v + block * 4096 + tile)
        total = total * decay[:, None] + tl.dot(weights.to(values.dtype), values)
        mass, peak = mass * decay + tl.sum(weights, 1), higher
    tl.store(out + tl.program_id(0) * 4096 + tile, total / mass[:, None])


@triton.jit
def reductions(x, running, best, total):
    """Of each row of 512: running sums and the place of the maximum; and the sum of all."""
    places = tl.program_id(0) * 512 + tl.arange(0, 512)
    row = tl.load(x + places)
    tl.store(running + places, tl.cumsum(row, 0))
    tl.store(best + tl.program_id(0), tl.argmax(row, 0))
    tl.atomic_add(total, tl.sum(row, 0))


if __name__ == "__main__":
    kernel, types = globals()[sys.argv[1]], sys.argv[2:]
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(types))}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), attrs=aligned)
    compiled = triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": 4, "num_stages": 3})
    print(json.dumps({"ptx": compiled.asm["ptx"], "shared": compiled.metadata.shared}))
