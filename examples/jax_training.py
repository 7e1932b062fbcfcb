"""Trains a one-layer Flax language model on packed documents, on four host devices.

The same run is made three times: on one device; under `jit` on a mesh of data x context, with the
tokens in zigzag order; and under `pmap`, with a row of the batch on each device.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]
from flax import linen
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import meshattn.jax
from meshattn.flax import DotProductAttention

Batch = dict[str, Any]
VOCABULARY, WIDTH, HEADS, KV_HEADS, HEAD_SIZE = 32, 64, 4, 2, 16
OPTIMISER = optax.adam(1e-2, eps=1e-6)


class Model(linen.Module):
    attention: DotProductAttention

    @linen.compact
    def __call__(self, batch: Batch) -> jax.Array:
        x: jax.Array = linen.Embed(VOCABULARY, WIDTH)(batch["tokens"])
        normed = linen.RMSNorm()(x)
        q, k, v = (
            linen.DenseGeneral((heads, HEAD_SIZE), use_bias=False)(normed)
            for heads in (HEADS, KV_HEADS, KV_HEADS)
        )
        attended = self.attention(q, k, v, segment_ids=batch["documents"])
        x += linen.DenseGeneral(WIDTH, axis=(-2, -1))(attended)
        x += linen.Dense(WIDTH)(linen.gelu(linen.Dense(2 * WIDTH)(linen.RMSNorm()(x))))
        return linen.Dense(VOCABULARY)(linen.RMSNorm()(x))


def batches(rows: int, length: int) -> Iterator[Batch]:
    """Each label is its document's first token, which only attention can bring to it."""
    random = np.random.default_rng(0)
    while True:
        starts = random.random((rows, length)) < 1 / 8
        starts[:, 0] = True
        half = VOCABULARY // 2
        tokens = random.integers(half, size=(rows, length)) + half * starts
        first = np.maximum.accumulate(np.arange(length) * starts, axis=1)
        padding = np.arange(length) >= random.integers(3 * length // 4, length, (rows, 1))
        yield {
            "tokens": tokens,
            "labels": np.take_along_axis(tokens, first, axis=1),
            "documents": np.where(padding, -1, first),
        }


def step(model: Model, total: Callable[[Any], Any], state: Any, batch: Batch) -> Any:
    """`total` adds up what the devices hold apart, which they do only under pmap."""
    weights, moments = state
    real = batch["documents"] >= 0

    def loss(weights: Any) -> Any:
        logits = model.apply(weights, batch)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
        return jnp.sum(losses, where=real) / total(real.sum())

    value, gradients = total(jax.value_and_grad(loss)(weights))
    updates, moments = OPTIMISER.update(gradients, moments)
    return (optax.apply_updates(weights, updates), moments), value


def on_one_device(state: Any, data: list[Batch]) -> Iterator[float]:
    function = jax.jit(functools.partial(step, Model(DotProductAttention()), lambda x: x))
    for batch in data:
        state, loss = function(state, batch)
        yield float(loss)


def on_a_mesh(state: Any, data: list[Batch]) -> Iterator[float]:
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "context"))
    attention = DotProductAttention(
        mesh=mesh,
        batch_axis="data",
        context_parallel_axis="context",
        context_parallel_causal_load_balanced=True,
    )
    whole, split = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), mesh.axis_names))  # type: ignore[no-untyped-call]
    function = jax.jit(
        functools.partial(step, Model(attention), lambda x: x),
        in_shardings=(whole, split),
        out_shardings=whole,
    )
    state = jax.device_put(state, whole)
    for batch in data:
        # All else treats each token alone, so the order is changed once and never changed back.
        state, loss = function(state, meshattn.jax.reorder(batch, "zigzag", mesh.shape["context"]))
        yield float(loss)


def under_pmap(state: Any, data: list[Batch]) -> Iterator[float]:
    total = functools.partial(jax.lax.psum, axis_name="data")
    function = jax.pmap(functools.partial(step, Model(DotProductAttention()), total), "data")
    state = jax.tree.map(lambda x: np.stack([x] * jax.device_count()), state)
    for batch in data:
        state, loss = function(state, jax.tree.map(lambda x: x[:, None], batch))
        yield float(np.asarray(loss)[0])


def train(steps: int, length: int) -> dict[str, list[float]]:
    data = list(islice(batches(4, length), steps))
    weights = jax.jit(Model(DotProductAttention()).init)(jax.random.key(0), data[0])
    state = weights, jax.jit(OPTIMISER.init)(weights)
    return {run.__name__: list(run(state, data)) for run in (on_one_device, on_a_mesh, under_pmap)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--length", type=int, default=256, help="the tokens in a row")
    options = parser.parse_args()
    if options.steps < 1 or options.length < 4 or options.length % 4:
        parser.error("--steps must be at least 1, and --length a positive multiple of 4")

    jax.config.update("jax_platforms", "cpu")  # type: ignore[no-untyped-call]
    jax.config.update("jax_num_cpu_devices", 4)  # type: ignore[no-untyped-call]
    runs = train(options.steps, options.length)
    for name, losses in runs.items():
        difference = np.abs(np.subtract(losses, runs["on_one_device"])).max()
        print(
            f"{name.replace('_', ' '):>13}: the loss went from {losses[0]:.4f} to {losses[-1]:.4f},"
            f" within {difference:.1e} of one device's"
        )


if __name__ == "__main__":
    main()
