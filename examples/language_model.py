"""A causal language model on sixteen devices, with one all-reduce a layer.

Only the tokens, the weights and the logits are given shardings. The compiler infers the rest, and
adds each layer's two partial sums before it reduces them.
"""

import argparse
from typing import Any

import numpy as np

import meshattn as ma

VOCABULARY, WIDTH, HEADS, HIDDEN, LAYERS = 256, 128, 8, 512, 4
MESH = ma.Mesh(batch=2, model=8)

# The shape of each weight, and the mesh axis that splits each of its dimensions.
PROJECTION = ((WIDTH, HEADS, WIDTH // HEADS), (None, "model", None))
LAYER = {
    "scale": ((WIDTH,), (None,)),
    "bias": ((WIDTH,), (None,)),
    "query": PROJECTION,
    "key": PROJECTION,
    "value": PROJECTION,
    "output": ((HEADS, WIDTH // HEADS, WIDTH), ("model", None, None)),
    "up": ((WIDTH, HIDDEN), (None, "model")),
    "down": ((HIDDEN, WIDTH), ("model", None)),
}
ENDS = {
    "embedding": ((VOCABULARY, WIDTH), ("model", None)),
    "unembedding": ((WIDTH, VOCABULARY), (None, "model")),
}


def layer(weights: dict[str, ma.Tensor], x: ma.Tensor) -> ma.Tensor:
    normed = ma.layer_norm(x, weights["scale"], weights["bias"])
    q, k, v = (
        ma.einsum("bse,ehd->bshd", normed, weights[name]) for name in ("query", "key", "value")
    )
    attended = ma.einsum("bshd,hde->bse", ma.attention(q, k, v, causal=True), weights["output"])
    return x + attended + ma.gelu(normed @ weights["up"]) @ weights["down"]


def model(weights: dict[str, Any], tokens: ma.Tensor) -> ma.Tensor:
    x = ma.embedding(weights["embedding"], tokens)
    for own in weights["layers"]:
        x = layer(own, x)
    return ma.einsum("bse,ev->bsv", x, weights["unembedding"])


def random_inputs() -> tuple[dict[str, Any], Any]:
    random = np.random.default_rng(0)

    def draw(table: dict[str, Any]) -> dict[str, Any]:
        return {
            name: random.standard_normal(shape, np.float32) * (0.05 if len(shape) > 1 else 1)
            for name, (shape, _) in table.items()
        }

    weights = draw(ENDS) | {"layers": [draw(LAYER) for _ in range(LAYERS)]}
    return weights, random.integers(VOCABULARY, size=(8, 64), dtype=np.int32)


def sharded(target: str | None = None, emulate: bool = False) -> Any:
    def specs(table: dict[str, Any]) -> dict[str, Any]:
        return {name: spec for name, (_, spec) in table.items()}

    return ma.jit(
        model,
        mesh=MESH,
        in_specs=(specs(ENDS) | {"layers": [specs(LAYER)] * LAYERS}, ("batch", None)),
        out_specs=("batch", None, None),
        target=target,
        emulate=emulate,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--emulate", action="store_true", help="run a GPU target on the CPU")
    options = parser.parse_args()
    inputs = random_inputs()
    function = sharded(options.target, options.emulate)
    print(function.lower(*inputs).plan)
    difference = np.asarray(function(*inputs)) - np.asarray(ma.jit(model, target="cpu")(*inputs))
    print(f"largest difference from one device: {abs(difference).max():.1e}")


if __name__ == "__main__":
    main()
