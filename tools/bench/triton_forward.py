"""Attention's forward pass in Triton, on TMA and wgmma. It is only compiled, never run."""

# Triton reads annotations as its own types, so its kernel has none of Python's.
# mypy: ignore-errors

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def forward(q, k, v, out, keys, exponent_scale):
    """One head with no mask. The tensors are descriptors, whose boxes give the tile."""
    rows: tl.constexpr = q.block_shape[0]
    first = tl.program_id(0) * rows
    query = q.load([first, 0])
    peak = tl.full((rows,), float("-inf"), tl.float32)
    mass = tl.zeros((rows,), tl.float32)
    total = tl.zeros(out.block_shape, tl.float32)
    for key in range(0, keys, k.block_shape[0]):
        products = tl.dot(query, k.load([key, 0]).T)
        higher = tl.maximum(peak, tl.max(products, 1) * exponent_scale)
        weights = tl.exp2(products * exponent_scale - higher[:, None])
        correction = tl.exp2(peak - higher)
        total = tl.dot(weights.to(tl.bfloat16), v.load([key, 0]), total * correction[:, None])
        mass, peak = mass * correction + tl.sum(weights, 1), higher
    out.store([first, 0], (total / mass[:, None]).to(tl.bfloat16))


def ptx(queries: int, keys: int, head_size: int, stages: int) -> str:
    """With a warpgroup for each 64 queries."""
    rows = {"q": queries, "k": keys, "v": keys, "out": queries}
    signature = {name: f"tensordesc<bf16[{rows[name]}, {head_size}]>" for name in rows}
    source = ASTSource(forward, signature | {"keys": "i32", "exponent_scale": "fp32"})
    options = {"num_warps": queries // 16, "num_stages": stages, "enable_fp_fusion": True}
    # Triton's own ptxas is newer than the one that assembles both kernels.
    options["ptx_version"] = 90
    return triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["ptx"]
