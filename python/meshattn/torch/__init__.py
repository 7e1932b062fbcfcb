"""Attention on PyTorch's tensors, in one process or across a DeviceMesh."""

import math
from collections.abc import Sequence
from typing import Any, Literal, overload

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ImportError("meshattn.torch needs PyTorch: pip install 'meshattn[torch]'") from error
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from meshattn._attention._shards import DENSE
from meshattn.torch import _shortcut
from meshattn.torch._library import attention_op
from meshattn.torch._op import check_tensor, failing_together, find_mesh, order_in_memory, pack
from meshattn.torch._pages import paged_attention
from meshattn.torch._tokens import positions, shard, unshard

__all__ = [
    "attention",
    "attention_op",
    "paged_attention",
    "positions",
    "scaled_dot_product_attention",
    "shard",
    "unshard",
    "varlen_attention",
]


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = ..., **keywords: Any
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **keywords: Any
) -> tuple[Tensor, Tensor]: ...
def attention(q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, **keywords: Any) -> Any:
    """`meshattn.attention` on tensors of `[batch, tokens, heads, dim]`, with gradients.

    It takes the same keywords. These differ:

    Args:
        mesh: A DeviceMesh, all of whose ranks make the call, each with its own shards. DTensors
            bring their mesh and their specs.
        q_spec: By default a mesh of one axis splits the tokens.
        order: Which tokens each rank has; by default "contiguous". See `shard`. "balanced" stands
            for the layout that `meshattn.balance` gives for this call's mask, from whole ids.
        seed: An integer, or an int64 tensor of no dimensions; the same on every rank. By default
            it is drawn from PyTorch's generator, and on a mesh from the first rank's.
        target: By default that of the tensors' device.
    """
    keywords["return_lse"] = return_lse
    if (results := _shortcut.attend(q, k, v, keywords)) is None:
        with failing_together(find_mesh(keywords, q, k, v)):
            packed = pack(q, k, v, keywords)
        results = packed.run()
    return results if return_lse else results[0]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    **keywords: Any,
) -> Tensor:
    """As PyTorch's: tensors are `[..., heads, tokens, dim]`, and query i is at position i.

    Further keywords are those of `attention`, with specs in this layout.
    """
    if type(dropout_p) in (int, float) and dropout_p != 1 and not keywords:
        plain: dict[str, Any] = {"causal": is_causal, "scale": scale, "dropout": dropout_p}
        plain["mask" if getattr(attn_mask, "dtype", None) == torch.bool else "bias"] = attn_mask
        if results := _shortcut.attend(query, key, value, plain, _shortcut.SDPA, bool(enable_gqa)):
            return results[0]
    with failing_together(mesh := find_mesh(keywords, query, key, value)):
        own: dict[str, Any] = {"dropout": dropout_p, "causal": is_causal, "scale": scale}
        for name in *own, "bias", "mask", "return_lse":
            if name in keywords:
                raise TypeError(f"scaled_dot_product_attention() does not take {name}")
        for name, tensor in ("query", query), ("key", key), ("value", value):
            check_tensor(name, tensor, "[batch, heads, tokens, dim]", None if mesh is None else 4)
            if tensor.ndim < 2:
                raise ValueError(f"{name} must be [..., tokens, dim], not {tuple(tensor.shape)}")
        if attn_mask is not None:
            check_tensor("attn_mask", attn_mask)
            if attn_mask.dtype != torch.bool and not attn_mask.is_floating_point():
                raise TypeError(f"attn_mask must be of bool or a float type, not {attn_mask.dtype}")
        leading = None
        order: Sequence[int] = DENSE
        key, value = _same_heads(query, key, value, enable_gqa, mesh is None)
        if mesh is None:
            leading, (query, key, value), attn_mask = _four_dimensions(query, key, value, attn_mask)
            order = order_in_memory(*query.stride()[:3])
        if attn_mask is not None:
            own["mask" if attn_mask.dtype == torch.bool else "bias"] = attn_mask
        if isinstance(dropout_p, (int, float)) and dropout_p == 1:
            # To drop every weight is to have no keys.
            own |= {
                "dropout": 0,
                "kv_lengths": torch.zeros((), dtype=torch.int32, device=key.device),
            }
        for name in "q_spec", "kv_spec":
            if isinstance(spec := keywords.get(name), (tuple, list)) and len(spec) == 4:
                keywords[name] = spec[0], spec[2], spec[1], spec[3]
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        # Where nothing reads the positions, none need be made.
        top_left = bool(is_causal) or len(keywords) > 0
        packed = pack(q, k, v, keywords | own, top_left, order)
    out = packed.run()[0].transpose(1, 2)
    return out if leading is None else out.reshape(*leading, *out.shape[2:])


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.ndim > 2 else 1


def _same_heads(
    query: Tensor, key: Tensor, value: Tensor, grouped: bool, spreads_query: bool
) -> tuple[Tensor, Tensor]:
    """The kernels take one number of heads for both key and value."""
    heads, of_key, of_value = _heads(query), _heads(key), _heads(value)
    if heads == 1 and spreads_query:
        heads = max(of_key, of_value)
    for name, count in ("key", of_key), ("value", of_value):
        if not grouped and count not in (1, heads):
            raise ValueError(f"query has {heads} heads and {name} {count}: pass enable_gqa=True")
        if of_key != of_value and (not count or heads % count):
            raise ValueError(f"query has {heads} heads, which is no multiple of {name}'s {count}")
    if of_key == of_value:
        return key, value
    common = math.lcm(int(guard_scalar(of_key)), int(guard_scalar(of_value)))

    def repeated(x: Tensor) -> Tensor:
        if _heads(x) in (1, common):
            return x.expand(*x.shape[:-3], common, -1, -1)
        return x.repeat_interleave(common // _heads(x), -3)

    return repeated(key), repeated(value)


def _four_dimensions(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Sequence[int] | None, list[Tensor], Tensor | None]:
    """Broadcasts what comes before the tokens, and gives the output's shape there if it differs."""
    tensors, kv_heads = [query, key, value], _heads(key)
    heads = [kv_heads if _heads(query) == 1 else _heads(query), kv_heads, kv_heads]
    if query.ndim == key.ndim == value.ndim == 4:
        size = query.shape[0]
        if key.shape[0] == size and value.shape[0] == size and query.shape[1] == heads[0]:
            return None, tensors, mask
    try:
        batch = torch.broadcast_shapes(*(x.shape[:-3] for x in tensors))  # type: ignore[no-untyped-call]
        tensors = [x.expand(*batch, n, -1, -1) for x, n in zip(tensors, heads, strict=True)]
        if mask is not None and mask.ndim > 3 and len(batch) > 1:
            mask = mask.expand(*batch, -1, -1, -1).flatten(0, -4)
    except RuntimeError as error:
        raise ValueError(f"the tensors' leading dimensions do not broadcast: {error}") from None
    leading = (*batch, heads[0]) if max(query.ndim, key.ndim, value.ndim) > 2 else ()
    return leading, [x.flatten(0, -4) if batch else x.unsqueeze(0) for x in tensors], mask


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    return_lse: bool = False,
    **keywords: Any,
) -> Any:
    """Attention within each of the sequences that are packed in `[tokens, heads, dim]`.

    Sequence i has the tokens from `cu_seqlens[i]` to `cu_seqlens[i + 1]`, and any after the last
    are padding. Its keys are at 0, 1, ..., and its last query is at its last key. The log-sum-exp
    is `[heads, tokens]`. Further keywords are those of `attention` for one device.
    """
    for name in "mesh", "q_positions", "kv_positions", "q_segments", "kv_segments", "kv_lengths":
        if keywords.get(name) is not None:
            raise TypeError(
                f"varlen_attention() does not take {name}; call attention() with segments"
            )
    for name, tensor in ("q", q), ("k", k), ("v", v):
        check_tensor(name, tensor, "[tokens, heads, dim]", 3)
    cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    q_ids, q_starts = _sequences("cu_seqlens_q", cu_seqlens_q, q)
    k_ids, k_starts = _sequences("cu_seqlens_k", cu_seqlens_k, k)
    if len(q_starts) != len(k_starts):
        raise ValueError(
            f"cu_seqlens_q has {len(q_starts)} entries and cu_seqlens_k {len(k_starts)}"
        )
    origins = q_starts[q_ids + 1] - (k_starts[q_ids + 1] - k_starts[q_ids])
    keywords |= {
        "q_segments": q_ids,
        "kv_segments": k_ids,
        "q_positions": torch.arange(len(q), device=q.device) - origins,
        "kv_positions": torch.arange(len(k), device=k.device) - k_starts[k_ids],
        "return_lse": return_lse,
    }
    out, lse = pack(q[None], k[None], v[None], keywords).run()
    return (out.squeeze(0), lse.squeeze(0)) if return_lse else out.squeeze(0)


def _sequences(name: str, starts: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's sequence, or -1, and `starts` on the tokens' device."""
    check_tensor(name, starts, "[sequences + 1]", 1)
    if starts.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be of type int32 or int64, not {starts.dtype}")
    rule = f"{name} must start at 0, never fall, and end within the tokens"
    if not len(starts):
        raise ValueError(rule)
    valid = (starts[0] == 0) & (starts[-1] <= len(tokens)) & (starts.diff() >= 0).all()
    if starts.device.type != "cpu" or torch.compiler.is_compiling():
        # To read it would stall a GPU, or break the graph.
        torch._assert_async(valid, rule)
    elif not valid:
        raise ValueError(f"{rule}, of which there are {len(tokens)}")
    starts = starts.to(tokens.device, torch.int64).contiguous()
    ids = torch.bucketize(torch.arange(len(tokens), device=tokens.device), starts, right=True) - 1
    return torch.where(ids < len(starts) - 1, ids, -1), starts
