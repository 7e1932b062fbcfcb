"""A Mixtral-style model to serve and train. It names dimensions, and knows nothing of a mesh."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import meshattn as ma

Tree = dict[str, Any]
Names = tuple[str | None, ...]
ACTIVATION = ("batch", "length", "embed")
# The dimensions that each matrix is summed over. Those of the projections come last, which suits
# the few rows of a decode step.
SUMMED = {
    "query": (2,),
    "key": (2,),
    "value": (2,),
    "output": (1, 2),
    "gate": (1,),
    "up": (1,),
    "down": (1,),
    "unembedding": (1,),
}


@dataclass(frozen=True)
class Config:
    vocabulary: int = 256
    width: int = 128
    heads: int = 8
    kv_heads: int = 2
    hidden: int = 192
    experts: int = 8
    layers: int = 2
    dtype: str = "float32"

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    def weights(self, make: Callable[[tuple[int, ...], Names], Any]) -> Tree:
        """A tree with what `make` gives for each weight's shape and names."""
        width, size, experts = self.width, self.head_size, self.experts

        def block() -> Tree:
            return {
                "attention_norm": make((width,), ("embed",)),
                "query": make((self.heads, size, width), ("heads", None, "embed")),
                "key": make((self.kv_heads, size, width), ("heads", None, "embed")),
                "value": make((self.kv_heads, size, width), ("heads", None, "embed")),
                "output": make((width, self.heads, size), ("embed", "heads", None)),
                "expert_norm": make((width,), ("embed",)),
                "router": make((width, experts), ("embed", None)),
                "gate": make((experts, width, self.hidden), ("expert", "embed", "mlp")),
                "up": make((experts, width, self.hidden), ("expert", "embed", "mlp")),
                "down": make((experts, self.hidden, width), ("expert", "mlp", "embed")),
            }

        return {
            "embedding": make((self.vocabulary, width), ("vocab", "embed")),
            "blocks": [block() for _ in range(self.layers)],
            "norm": make((width,), ("embed",)),
            "unembedding": make((self.vocabulary, width), ("vocab", "embed")),
        }

    def names(self) -> Tree:
        return self.weights(lambda _, names: names)

    def shapes(self) -> Tree:
        return self.weights(lambda shape, _: ma.ShapeDtype(shape, self.dtype))

    def random_weights(self, seed: int = 0) -> Tree:
        random = np.random.default_rng(seed)

        def draw(like: ma.ShapeDtype) -> Any:
            values = random.standard_normal(like.shape, np.float32) / math.sqrt(self.width)
            return (values + (len(like.shape) == 1)).astype(like.dtype)

        weights: Tree = ma.tree_map(draw, self.shapes())
        weights["embedding"] *= math.isqrt(self.width)
        return weights


MIXTRAL_8X7B = Config(32000, 4096, 32, 8, 14336, 8, 32, "bfloat16")


def quantized(weights: Tree) -> Tree:
    """With the projections and the experts in int8."""

    def convert(tree: Tree) -> Tree:
        return {n: ma.quantize(w, SUMMED[n]) if n in SUMMED else w for n, w in tree.items()}

    return convert(weights) | {"blocks": list(map(convert, weights["blocks"]))}


def layers(
    weights: Tree,
    tokens: ma.Tensor,
    positions: ma.Tensor | None,
    attend: Callable[[int, ma.Tensor, ma.Tensor, ma.Tensor], Any],
    **routing: Any,
) -> tuple[ma.Tensor, Any]:
    """The last layer's output, and the sum of the load-balancing losses."""
    x = ma.shard(ma.embedding(weights["embedding"], tokens), *ACTIVATION)
    imbalance = 0.0
    for number, own in enumerate(weights["blocks"]):
        normed = ma.rms_norm(x, own["attention_norm"])
        q, k, v = (ma.einsum("bse,hde->bshd", normed, own[n]) for n in ("query", "key", "value"))
        attended = attend(number, ma.rotary(q, positions), ma.rotary(k, positions), v)
        x = ma.shard(x + ma.einsum("bshd,ehd->bse", attended, own["output"]), *ACTIVATION)
        experts = own["router"], own["gate"], own["up"], own["down"]
        mixed, uneven = ma.moe(
            ma.rms_norm(x, own["expert_norm"]), *experts, top_k=2, return_loss=True, **routing
        )
        x, imbalance = ma.shard(x + mixed, *ACTIVATION), imbalance + uneven
    return x, imbalance


def logits(weights: Tree, x: ma.Tensor) -> ma.Tensor:
    return ma.einsum("bse,ve->bsv", ma.rms_norm(x, weights["norm"]), weights["unembedding"])


def prefill(
    weights: Tree, caches: Sequence[ma.KVCache], tokens: ma.Tensor, every_position: bool = False
) -> ma.Tensor:
    """Fills each layer's cache, and gives the logits of the last position or of every one."""

    def attend(layer: int, q: ma.Tensor, k: ma.Tensor, v: ma.Tensor) -> ma.Tensor:
        caches[layer].prefill(k, v)
        return ma.attention(q, k, v, causal=True)

    x, _ = layers(weights, tokens, None, attend)
    if not every_position:
        # As a sum over the tokens, it moves one row between the devices that split them.
        length = x.shape[1]
        is_last = (ma.arange(length) == length - 1)[:, None]
        x = ma.where(is_last, x, 0).sum(1, keepdims=True)
    return logits(weights, x)


def decode(weights: Tree, caches: Sequence[ma.KVCache], tokens: ma.Tensor) -> ma.Tensor:
    """Adds one or a few tokens to each request, and gives their logits."""

    def attend(layer: int, q: ma.Tensor, k: ma.Tensor, v: ma.Tensor) -> Any:
        caches[layer].append(k, v)
        return caches[layer].attend(q, causal=True)

    positions = caches[0].lengths[:, None] + ma.arange(tokens.shape[1])
    return logits(weights, layers(weights, tokens, positions, attend)[0])


def loss(weights: Tree, tokens: ma.Tensor, labels: ma.Tensor, **routing: Any) -> Any:
    """For training. `routing` may hold `capacity_factor` and `capacity_groups`."""
    x, imbalance = layers(
        weights, tokens, None, lambda _, q, k, v: ma.attention(q, k, v, causal=True), **routing
    )
    return ma.cross_entropy(logits(weights, x), labels) + 0.02 * imbalance
