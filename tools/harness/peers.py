"""PyTorch's kernels on the harness's arrays. This alone of the harness needs PyTorch."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.contractions import Einsum
from harness.experts import Moe
from harness.floats import Array
from harness.program import Attention

TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# Gives out, and then any gradients.
Call = Callable[[], list[torch.Tensor]]


def layouts(op: Attention, inputs: Sequence[Array], device: str) -> dict[str, list[torch.Tensor]]:
    """The inputs as [batch, heads, tokens, dim] tensors, in each order that memory may have."""
    views = [torch.from_numpy(x).to(device).to(TYPES[op.dtype]).transpose(1, 2) for x in inputs]
    return {"BSHD": views, "BHSD": [view.contiguous() for view in views]}


def to_array(out: torch.Tensor) -> Array:
    return out.transpose(1, 2).float().cpu().numpy()


def _visibility(op: Attention, segments: Array | None, device: torch.device) -> Callable[..., Any]:
    """Flex's mask function for self-attention, over documents that all batch rows share."""
    ids = None if segments is None else torch.from_numpy(segments[0]).to(device)

    def visible(batch: Any, head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        ordered = key <= query if op.causal else key >= 0
        return ordered if ids is None else ordered & (ids[query] == ids[key])

    return visible


def _call(attend: Callable[..., torch.Tensor], tensors: Sequence[torch.Tensor]) -> Call:
    """`tensors` are q, k and v, and dout if the backward pass is to run too."""
    if len(tensors) == 3:
        return lambda: [attend(*tensors)]
    leaves = [tensor.detach().requires_grad_() for tensor in tensors[:3]]

    def train() -> list[torch.Tensor]:
        out = attend(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, tensors[3])]

    return train


def fused(
    op: Attention, tensors: Sequence[torch.Tensor], backend: str, segments: Array | None = None
) -> Call:
    """`backend` names an SDPBackend. No other is allowed, so nothing falls back unnoticed."""
    q = tensors[0]
    allowed = getattr(torch.nn.attention.SDPBackend, backend)
    mask = None
    if segments is not None:
        # Additive, as PyTorch would otherwise convert it in every call.
        index = torch.arange(op.queries, device=q.device)
        visible = _visibility(op, segments, q.device)(None, None, index[:, None], index)
        mask = q.new_full(visible.shape, -torch.inf).masked_fill_(visible, 0)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        with torch.nn.attention.sdpa_kernel(allowed):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=op.causal and mask is None, scale=op.scale
            )

    return _call(attend, tensors)


def decode(op: Attention, inputs: Sequence[Array], backend: str, device: str) -> list[Call]:
    """Each form of one query against a full cache, in each layout. Which is fastest varies.

    A KV head's query heads go as its rows, or as heads, with `enable_gqa`.
    """
    allowed = getattr(torch.nn.attention.SDPBackend, backend)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
        with torch.nn.attention.sdpa_kernel(allowed):
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, enable_gqa=q.shape[1] != k.shape[1]
            )
        return [out.reshape(op.batch, op.heads, 1, -1)]

    calls: list[Call] = []
    for q, k, v in layouts(op, inputs[:3], device).values():
        forms = [q.reshape(op.batch, k.shape[1], -1, op.head_size), q]
        calls += [partial(attend, form, k, v) for form in forms]
    return calls


def flex(
    op: Attention, tensors: Sequence[torch.Tensor], backend: str, segments: Array | None = None
) -> Call:
    """`backend` is torch.compile's. The block mask is made here, outside the timed call."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask, device = None, tensors[0].device
    if op.causal or segments is not None:
        visible = _visibility(op, segments, device)
        # Uncompiled, it holds several bytes for every pair of tokens.
        create: Any = create_block_mask
        if op.queries > 16384:
            create = torch.compile(create_block_mask, backend=backend, dynamic=False)
        mask = create(visible, None, None, op.queries, op.queries, device=device)
    # Past a few shapes, PyTorch would stop compiling and run its slow form.
    torch.compiler.reset()
    compiled: Any = torch.compile(flex_attention, backend=backend, dynamic=False, fullgraph=True)
    return _call(lambda *qkv: compiled(*qkv, block_mask=mask), tensors)


def flash_attention_4(
    op: Attention, tensors: Sequence[torch.Tensor], segments: Array | None = None
) -> Call:
    """Self-attention by PyPI's flash-attn-4. Each packed document is a sequence to it."""
    interface = importlib.import_module("flash_attn.cute.interface")
    function, keywords = interface.flash_attn_func, {"causal": op.causal, "softmax_scale": op.scale}
    if segments is not None:
        lengths = np.concatenate([np.bincount(row) for row in segments])
        starts = torch.tensor([0, *lengths.cumsum()], dtype=torch.int32, device=tensors[0].device)
        function = partial(
            interface.flash_attn_varlen_func,
            **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), starts),
            **dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), int(lengths.max())),
        )

    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        views = [x.transpose(1, 2) for x in qkv]
        given = views if segments is None else [x.flatten(0, 1) for x in views]
        out: torch.Tensor = function(*given, **keywords)[0]
        return out.view(op.shape("out")).transpose(1, 2)

    return _call(attend, tensors)


def matmul(product: Einsum, inputs: Sequence[Array], device: str) -> Call:
    """For two matrices, each in its own order. An i8 one is widened ahead of time."""
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    left, right, out = product.letters
    a, b = (torch.from_numpy(x).to(device).to(TYPES[product.types[2]]) for x in inputs)
    if out[0] not in left:
        left, right, a, b = right, left, b, a
    a, b = a if left[0] == out[0] else a.T, b if right[1] == out[1] else b.T
    result = torch.empty(product.shape(2), dtype=a.dtype, device=device)
    return lambda: [torch.matmul(a, b, out=result)[:, None, None]]


def expert_loop(
    x: torch.Tensor, router: torch.Tensor, *matrices: torch.Tensor, top_k: int
) -> torch.Tensor:
    """A dropless loop over the experts that have tokens. `matrices` are gate, up and down."""
    flat, (gate, up, down) = x.flatten(0, 1), (each.unbind() for each in matrices)
    logits, ids = (flat.float() @ router.float()).topk(top_k)
    shares, out = logits.softmax(-1).to(x.dtype).flatten(), torch.zeros_like(flat)
    # One sort, and one wait for the device, serve all the experts.
    counts = ids.flatten().bincount(minlength=len(gate)).tolist()
    for expert, choices in enumerate(ids.flatten().argsort().split_with_sizes(counts)):
        if len(choices):
            tokens = choices // top_k
            rows = flat[tokens]
            hidden = torch.nn.functional.silu(rows @ gate[expert]).mul_(rows @ up[expert])
            out.index_add_(0, tokens, (hidden @ down[expert]).mul_(shares[choices, None]))
    return out.view_as(x)


def experts(op: Moe, inputs: Sequence[Array], device: str) -> Call:
    """An i8 weight is widened ahead of time."""
    x, router, *weights = (torch.from_numpy(each).to(device) for each in inputs)
    if op.quantized:
        weights = [w * scales[:, None] for w, scales in zip(weights[:3], weights[3:], strict=True)]
    x, *weights = (each.to(TYPES[op.dtype]) for each in (x, *weights))
    return lambda: [expert_loop(x, router, *weights, top_k=op.top_k).flatten(0, 1)[:, None, None]]
