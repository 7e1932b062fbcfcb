"""A Llama-style model. It names the dimensions of its tensors, and knows nothing of a mesh."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import meshattn as ma

Tree = dict[str, Any]
ACTIVATION = ("batch", "length", "embed")


@dataclass(frozen=True)
class Config:
    vocabulary: int = 256
    width: int = 64
    heads: int = 8
    kv_heads: int = 4
    hidden: int = 192
    layers: int = 2

    def weights(self, make: Callable[[tuple[int, ...], tuple[str | None, ...]], Any]) -> Tree:
        """A tree with what `make` gives for each weight's shape and names."""
        width, size = self.width, self.width // self.heads

        def block() -> Tree:
            return {
                "attention_norm": make((width,), ("embed",)),
                "query": make((width, self.heads, size), ("embed", "heads", None)),
                "key": make((width, self.kv_heads, size), ("embed", "heads", None)),
                "value": make((width, self.kv_heads, size), ("embed", "heads", None)),
                "output": make((self.heads, size, width), ("heads", None, "embed")),
                "mlp_norm": make((width,), ("embed",)),
                "gate": make((width, self.hidden), ("embed", "mlp")),
                "up": make((width, self.hidden), ("embed", "mlp")),
                "down": make((self.hidden, width), ("mlp", "embed")),
            }

        return {
            "embedding": make((self.vocabulary, width), ("vocab", "embed")),
            "blocks": [block() for _ in range(self.layers)],
            "norm": make((width,), ("embed",)),
            "unembedding": make((width, self.vocabulary), ("embed", "vocab")),
        }

    def names(self) -> Tree:
        return self.weights(lambda _, names: names)

    def initial_weights(self, seed: int = 0) -> Tree:
        random = np.random.default_rng(seed)

        def draw(shape: tuple[int, ...], _: object) -> Any:
            if len(shape) == 1:
                return np.ones(shape, np.float32)
            return random.standard_normal(shape, np.float32) / math.sqrt(2 * self.width)

        return self.weights(draw)


def block(
    weights: Tree,
    x: ma.Tensor,
    positions: ma.Tensor | None = None,
    documents: ma.Tensor | None = None,
) -> ma.Tensor:
    normed = ma.rms_norm(x, weights["attention_norm"])
    q, k, v = (
        ma.einsum("bse,ehd->bshd", normed, weights[name]) for name in ("query", "key", "value")
    )
    attended = ma.attention(
        ma.rotary(q, positions),
        ma.rotary(k, positions),
        v,
        causal=True,
        q_segments=documents,
        kv_segments=documents,
    )
    x = ma.shard(x + ma.einsum("bshd,hde->bse", attended, weights["output"]), *ACTIVATION)
    normed = ma.rms_norm(x, weights["mlp_norm"])
    hidden = ma.silu(normed @ weights["gate"]) * (normed @ weights["up"])
    return ma.shard(x + hidden @ weights["down"], *ACTIVATION)


def loss(weights: Tree, batch: Tree) -> ma.Tensor:
    """The mean cross-entropy of each next token, within its document."""
    x = ma.shard(ma.embedding(weights["embedding"], batch["tokens"]), *ACTIVATION)
    for own in weights["blocks"]:
        x = block(own, x, batch["positions"], batch["documents"])
    logits = ma.rms_norm(x, weights["norm"]) @ weights["unembedding"]
    return ma.cross_entropy(logits, batch["labels"])
