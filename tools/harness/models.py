"""The examples' models in PyTorch, on one device, in the type of the weights given."""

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


def llama_block(
    weights: Tree, x: Tensor, positions: Tensor, documents: Tensor | None = None
) -> Tensor:
    half = weights["query"].shape[-1] // 2
    angles = positions[..., None, None] * 10000 ** -(torch.arange(half, dtype=x.dtype) / half)
    cos, sin = angles.cos(), angles.sin()

    def rotated(heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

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
