"""`meshattn.jax.attention` on 4K tokens, beside the runtime alone and JAX's own attention."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import meshattn as ma
import meshattn.jax
from bench.session import Session, print_table
from harness.gradients import GradientOracle
from harness.reference import Meaning, Oracle, spread_rows

TOKENS, HEADS, KV_HEADS, HEAD_SIZE = 4096, 8, 2, 64
SPEC = (None, "context", None, None)
CHECKED_ROWS = 32
PAIRS_A_ROUND = 10


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())  # type: ignore[no-untyped-call]
    return time.perf_counter() - start


def _inputs() -> list[Any]:
    """q, k, v, and a cotangent that is zero outside the rows that are checked."""
    random = np.random.default_rng(0)
    q, k, v, dout = (
        random.standard_normal((1, TOKENS, heads, HEAD_SIZE), np.float32)
        for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
    )
    dout[:, np.setdiff1d(np.arange(TOKENS), spread_rows(TOKENS, CHECKED_ROWS))] = 0
    return [q, k, v, dout]


def _in_runtime(devices: int, training: bool, inputs: list[Any]) -> Callable[[], Any]:
    attention = functools.partial(ma.attention, causal=True)

    def function(q: Any, k: Any, v: Any, dout: Any) -> Any:
        return ma.vjp(attention, (q, k, v), dout) if training else attention(q, k, v)

    jit = functools.partial(ma.jit, mesh=ma.Mesh(context=devices), target="cpu")
    placed = jit(lambda *arrays: arrays, in_specs=(SPEC,) * 4)(*inputs)
    out_specs = (SPEC, (SPEC,) * 3) if training else SPEC
    return functools.partial(jit(function, in_specs=(SPEC,) * 4, out_specs=out_specs), *placed)


def _in_jax(
    attention: Callable[..., Any], mesh: Mesh, training: bool, inputs: list[Any]
) -> tuple[Callable[[], Any], int]:
    """The call, and the bytes that a device needs beside its arguments and results."""

    def function(q: Any, k: Any, v: Any, dout: Any) -> Any:
        if not training:
            return attention(q, k, v), ()
        out, pull_back = jax.vjp(attention, q, k, v)
        return out, pull_back(dout)

    sharding = NamedSharding(mesh, PartitionSpec(*SPEC))  # type: ignore[no-untyped-call]
    placed = jax.device_put(inputs, sharding)
    compiled: Any = jax.jit(function, out_shardings=sharding).lower(*placed).compile()
    return functools.partial(compiled, *placed), compiled.memory_analysis().temp_size_in_bytes


def _check(session: Session, case: str, inputs: list[Any], results: Any) -> None:
    (q, k, v, dout), (out, gradients) = inputs, jax.device_get(results)
    session.check(case, Oracle(q, k, v, Meaning(causal=True), "f32", CHECKED_ROWS).out(out))
    if gradients:
        oracle = GradientOracle(q, k, v, Meaning(causal=True), "f32", dout)
        for name, gradient in zip("qkv", gradients, strict=True):
            session.check(f"{case}/d{name}", oracle.gradient(name, gradient))


def run(session: Session) -> None:
    inputs, rows = _inputs(), []
    for devices, training in itertools.product(sorted({1, session.threads}), (False, True)):
        case = f"{devices} device{'s' * (devices > 1)}/{'training' if training else 'forward'}"
        if not session.selects(f"jax/{case}"):
            continue
        mesh = Mesh(np.array(jax.devices()[:devices]), ("context",))
        alone = _in_runtime(devices, training, inputs)
        (ours, our_bytes), (theirs, their_bytes) = (
            _in_jax(attention, mesh, training, inputs)
            for attention in (
                functools.partial(meshattn.jax.attention, mesh=mesh, q_spec=SPEC, causal=True),
                functools.partial(jax.nn.dot_product_attention, is_causal=True),
            )
        )
        alone()
        _check(session, f"jax/{case}", inputs, ours())
        # Neighbours in time share the machine's drift, so the adapter's cost is taken pair by pair.
        pairs = [(_seconds(alone), _seconds(ours)) for _ in range(PAIRS_A_ROUND * session.rounds)]
        added = statistics.median(through / direct - 1 for direct, through in pairs)
        seconds = [statistics.median(side) for side in zip(*pairs, strict=True)]
        seconds.append(min(_seconds(theirs) for _ in range(session.rounds)))
        rows.append(
            [
                case,
                *(f"{each * 1e3:.0f}" for each in seconds[:2]),
                f"{added:+.1%}",
                f"{seconds[2] * 1e3:.0f}",
                *(f"{count / 2**20:.1f}" for count in (our_bytes, their_bytes)),
            ]
        )
    if rows:
        print_table(
            f"Causal attention on {TOKENS} tokens in JAX",
            [
                *("case", "the runtime alone, ms", "meshattn.jax, ms", "added"),
                *("jax.nn, ms", "meshattn.jax, MiB", "jax.nn, MiB"),
            ],
            rows,
        )
