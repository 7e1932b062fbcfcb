"""The examples' models in PyTorch, on one device, in the type of the weights given."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, einsum
from torch.nn import functional

Tree = dict[str, Any]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: map_leaves(function, part) for name, part in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(function, part) for part in tree]
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def parameters(tree: Any, dtype: torch.dtype = torch.float64) -> Any:
    return map_leaves(lambda array: torch.tensor(array, dtype=dtype, requires_grad=True), tree)


def _attend(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    out = functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **keywords)
    return out.transpose(1, 2)


def _project(x: Tensor, weight: Tensor) -> Tensor:
    return (x @ weight.flatten(1)).unflatten(-1, weight.shape[1:])  # type: ignore[no-any-return,no-untyped-call]


def ulysses_block(x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wo: Tensor) -> Tensor:
    q, k, v = ((x @ weight.T).reshape(*x.shape[:2], 4, -1) for weight in (wq, wk, wv))
    return _attend(q, k, v).flatten(2) @ wo.T


def language_model(weights: Tree, tokens: Tensor) -> Tensor:
    x = weights["embedding"][tokens]
    for own in weights["layers"]:
        normed = functional.layer_norm(x, x.shape[-1:], own["scale"], own["bias"])
        q, k, v = (_project(normed, own[name]) for name in ("query", "key", "value"))
        attended = einsum("bshd,hde->bse", _attend(q, k, v, is_causal=True), own["output"])
        x = x + attended + functional.gelu(normed @ own["up"]) @ own["down"]
    return torch.matmul(x, weights["unembedding"])


def _rms_norm(x: Tensor, scale: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], scale, eps=1e-6)


def _rotary(head_size: int, positions: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    half = head_size // 2
    angles = positions[..., None, None] * 10000 ** -(torch.arange(half, dtype=dtype) / half)
    cos, sin = angles.cos(), angles.sin()

    def rotated(heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    return rotated


def llama_block(
    weights: Tree, x: Tensor, positions: Tensor, documents: Tensor | None = None
) -> Tensor:
    rotated = _rotary(weights["query"].shape[-1], positions, x.dtype)
    visible: dict[str, Any] = {"is_causal": True}
    if documents is not None:
        visible = {"attn_mask": (documents[:, None, :, None] == documents[:, None, None]).tril()}
    normed = _rms_norm(x, weights["attention_norm"])
    q, k, v = (_project(normed, weights[name]) for name in ("query", "key", "value"))
    attended = _attend(rotated(q), rotated(k), v, **visible)
    x = x + attended.flatten(2) @ weights["output"].flatten(0, 1)
    normed = _rms_norm(x, weights["mlp_norm"])
    hidden = functional.silu(normed @ weights["gate"]) * (normed @ weights["up"])
    return torch.add(x, hidden @ weights["down"])


def llama_loss(weights: Tree, batch: Tree) -> Tensor:
    batch = map_leaves(lambda array: torch.tensor(array, dtype=torch.int64), batch)
    x = weights["embedding"][batch["tokens"]]
    for own in weights["blocks"]:
        x = llama_block(own, x, batch["positions"], batch["documents"])
    logits = _rms_norm(x, weights["norm"]) @ weights["unembedding"]
    return functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def _mixture(weights: Tree, x: Tensor, factor: float | None, groups: int) -> tuple[Tensor, Tensor]:
    """A loop over the experts, of which each token takes two, and the load-balancing loss."""
    scores = x @ weights["router"]
    best, ids = scores.topk(2)
    experts = scores.shape[-1]
    chosen = functional.one_hot(ids, experts)
    shares, kept = (chosen * best.softmax(-1)[..., None]).sum(2), chosen.sum(2)
    loss = experts * (kept.to(x.dtype).mean((0, 1)) / 2 * scores.softmax(-1).mean((0, 1))).sum()
    if factor is not None:
        run = math.ceil(x.shape[1] / groups)
        capacity = int(max(math.ceil(run * 2 / experts) * factor, factor))
        kept = torch.cat(
            [each * (each.cumsum(1) <= capacity) for each in torch.split(kept, run, 1)], 1
        )
    out = torch.zeros_like(x)
    for expert in range(experts):
        gate, up, down = (weights[name][expert] for name in ("gate", "up", "down"))
        rows = x[own := kept[..., expert] > 0]
        out[own] += (functional.silu(rows @ gate) * (rows @ up)) @ down * shares[own][:, [expert]]
    return out, loss


def _through_int8(x: Tensor) -> Tensor:
    scales = x.abs().amax(-1, keepdim=True) / 127
    return (x / scales).round() * scales


def mixtral(
    weights: Tree,
    tokens: Tensor,
    int8_from: int | None = None,
    capacity_factor: float | None = None,
    capacity_groups: int = 1,
    router_logits: list[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The logits, and the layers' load-balancing losses. It has no cache.

    The queries from `int8_from` on see keys and values that were rounded to int8. Each layer
    adds its own to `router_logits`.
    """
    x, losses = weights["embedding"][tokens], []
    length = tokens.shape[1]
    rotated = _rotary(weights["blocks"][0]["query"].shape[1], torch.arange(length), x.dtype)
    for own in weights["blocks"]:
        normed = _rms_norm(x, own["attention_norm"])
        q, k, v = (einsum("bse,hde->bshd", normed, own[name]) for name in ("query", "key", "value"))
        q, k = rotated(q), rotated(k)
        attended = _attend(q, k, v, is_causal=True)
        if int8_from is not None:
            visible = torch.ones(length - int8_from, length, dtype=torch.bool).tril(int8_from)
            attended[:, int8_from:] = _attend(
                q[:, int8_from:], _through_int8(k), _through_int8(v), attn_mask=visible
            )
        x = x + einsum("bshd,ehd->bse", attended, own["output"])
        normed = _rms_norm(x, own["expert_norm"])
        if router_logits is not None:
            router_logits.append(normed @ own["router"])
        mixed, loss = _mixture(own, normed, capacity_factor, capacity_groups)
        x = x + mixed
        losses.append(loss)
    return _rms_norm(x, weights["norm"]) @ weights["unembedding"].T, torch.stack(losses)
