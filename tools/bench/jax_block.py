"""Times the Llama-style block in JAX, for a request in JSON, and counts the bytes that it sends."""

import json
import math
import re
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


def bytes_sent(program: str, devices: int) -> int:
    """By the formulas of docs/runtime.md, from the types of the collectives' results."""
    share = (devices - 1) / devices
    factors = {"all-reduce": 2 * share, "reduce-scatter": devices - 1, "collective-permute": 1}
    total = 0.0
    for types, kind in COLLECTIVE.findall(program):
        for bits, shape in re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", types):
            elements = math.prod(int(size) for size in shape.split(",") if size)
            total += elements * int(bits) / 8 * factors.get(kind, share)
    return round(total)


def rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale


def rotated(heads: jax.Array) -> jax.Array:
    first, second = jnp.split(heads, 2, -1)
    half = first.shape[-1]
    angles = jnp.arange(heads.shape[1])[:, None, None] * 10000 ** -(jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def block(weights: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    normed = rms_norm(x, weights["attention_norm"])
    q, k, v = (
        jnp.einsum("bse,ehd->bshd", normed, weights[name]) for name in ("query", "key", "value")
    )
    attended = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
    x = x + jnp.einsum("bshd,hde->bse", attended, weights["output"])
    normed = rms_norm(x, weights["mlp_norm"])
    hidden: jax.Array = jax.nn.silu(normed @ weights["gate"]) * (normed @ weights["up"])
    return x + hidden @ weights["down"]


def both_passes(weights: dict[str, jax.Array], x: jax.Array, dy: jax.Array) -> Any:
    y, pull_back = jax.vjp(block, weights, x)
    return y, pull_back(dy)


def main() -> None:
    request = json.loads(sys.argv[1])
    mesh = Mesh(np.array(jax.devices()), ("axis",))
    random = np.random.default_rng(0)

    def placed(shape: list[int], names: list[str | None]) -> Any:
        spec = PartitionSpec(*(request["rules"].get(name) for name in names))  # type: ignore[no-untyped-call]
        array = random.standard_normal(shape, np.float32) / 45
        return jax.device_put(array, NamedSharding(mesh, spec))

    weights = {name: placed(*tensor) for name, tensor in request["weights"].items()}
    x, dy = placed(*request["x"]), placed(*request["x"])
    shardings = jax.tree.map(lambda array: array.sharding, (x, (weights, x)))
    compiled = jax.jit(both_passes, out_shardings=shardings).lower(weights, x, dy).compile()
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        jax.block_until_ready(compiled(weights, x, dy))  # type: ignore[no-untyped-call]
        seconds.append(time.perf_counter() - start)
    sent = bytes_sent(compiled.as_text() or "", mesh.size)
    print(json.dumps({"seconds": min(seconds), "bytes_sent": sent}))


if __name__ == "__main__":
    main()
