"""PyTorch's attention on the harness's arrays. This alone of the harness needs PyTorch."""

import time
from collections.abc import Callable, Sequence

import torch

from harness.floats import Array
from harness.program import Attention

TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
Call = Callable[[], torch.Tensor]


def layouts(op: Attention, inputs: Sequence[Array], device: str) -> dict[str, list[torch.Tensor]]:
    """The inputs as [batch, heads, tokens, dim] tensors, in each order that memory may have."""
    views = [torch.from_numpy(x).to(device).to(TYPES[op.dtype]).transpose(1, 2) for x in inputs]
    return {"BSHD": views, "BHSD": [view.contiguous() for view in views]}


def to_array(out: torch.Tensor) -> Array:
    return out.transpose(1, 2).float().cpu().numpy()


def fused(op: Attention, tensors: Sequence[torch.Tensor], backend: str) -> Call:
    """`backend` names an SDPBackend. No other is allowed, so nothing falls back unnoticed."""
    q, k, v = tensors
    allowed = getattr(torch.nn.attention.SDPBackend, backend)

    def call() -> torch.Tensor:
        with torch.nn.attention.sdpa_kernel(allowed):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=op.causal, scale=op.scale
            )

    return call


def times(call: Call, warmup: int, repeat: int) -> tuple[list[float], Array]:
    """Times each call by the host's clock until its device is idle, as meshattn-run does."""
    seconds = []
    for _ in range(warmup + repeat):
        start = time.perf_counter()
        out = call()
        if out.is_cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return seconds[warmup:], to_array(out)
