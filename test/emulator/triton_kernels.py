"""Small Triton kernels. Run as a script, it writes one's PTX and launch settings as JSON."""

import json
import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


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


@triton.jit
def split_matmul(a, b, c):
    """Block i adds A[i]^T B[i], of up to 112 rows, to C. All three are tensor maps."""
    total = tl.zeros((64, 32), tl.float32)
    for row in range(0, 112, 16):
        corner = [tl.program_id(0), row, 0]
        total = tl.dot(a.load(corner).reshape(16, 64).T, b.load(corner).reshape(16, 32), total)
    c.atomic_add([0, 0], total)


@triton.jit
def mapped_attention(q, k, v, out, keys):
    """128 queries a block. K and V are tensor maps."""
    tile = (tl.program_id(0) * 128 + tl.arange(0, 128))[:, None] * 64 + tl.arange(0, 64)[None, :]
    query = tl.load(q + tile)
    peak = tl.full((128,), float("-inf"), tl.float32)
    mass, total = tl.zeros((128,), tl.float32), tl.zeros((128, 64), tl.float32)
    for start in range(0, keys, 64):
        scores = tl.dot(query, k.load([start, 0]).T) * 0.125
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = tl.dot(weights.to(tl.float16), v.load([start, 0]), total * decay[:, None])
        mass, peak = mass * decay + tl.sum(weights, 1), higher
    tl.store(out + tile, total / mass[:, None])


@gluon.jit
def produce(x, ring, full, empty):
    for step in range(gl.cdiv(x.shape[0], 64)):
        stage = step % 2
        mbarrier.wait(empty.index(stage), step // 2 % 2 ^ 1)
        mbarrier.expect(full.index(stage), x.block_type.nbytes)
        tma.async_load(x, [step * 64, 0], full.index(stage), ring.index(stage))


@gluon.jit
def consume(x, out, ring, full, empty):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    total = gl.zeros((64, 64), gl.float32, layout)
    for step in range(gl.cdiv(x.shape[0], 64)):
        stage = step % 2
        mbarrier.wait(full.index(stage), step // 2 % 2)
        total = hopper.warpgroup_mma(ring.index(stage).permute((1, 0)), ring.index(stage), total)
        mbarrier.arrive(empty.index(stage))
    rows = gl.arange(0, 64, gl.SliceLayout(1, layout))
    columns = gl.arange(0, 64, gl.SliceLayout(0, layout))
    gl.store(out + rows[:, None] * 64 + columns[None, :], total)


@gluon.jit
def specialised_gram(x, out):
    """X^T X for a tensor map of 64 columns, by a producer warp and a consumer warpgroup."""
    ring = gl.allocate_shared_memory(x.dtype, [2, 64, 64], x.layout)
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(2):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=1)
    gl.warp_specialize(
        [(consume, (x, out, ring, full, empty)), (produce, (x, ring, full, empty))], [1], [24]
    )


if __name__ == "__main__":
    name, arch, *types, output = sys.argv[1:]
    kernel = globals()[name]
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, kind in enumerate(types)
        if "tensordesc" not in kind
    }
    make_source = GluonASTSource if kernel.is_gluon() else ASTSource
    source = make_source(kernel, dict(zip(kernel.arg_names, types, strict=True)), attrs=aligned)
    compiled = triton.compile(
        source, GPUTarget("cuda", int(arch), 32), {"num_warps": 4, "num_stages": 3}
    )
    settings = compiled.metadata
    launch = {
        "threads": 32 * settings.num_warps,
        "shared": settings.shared,
        "maps": settings.tensordesc_meta,
    }
    Path(output).write_text(json.dumps({"name": name, "ptx": compiled.asm["ptx"], **launch}))
