"""`meshattn.jax.attention` over a mesh, beside the runtime alone and JAX's own attention."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import meshattn as ma
import meshattn.jax
from bench.session import Session, print_table, seconds
from harness.program import Attention

OP = Attention(queries=4096, heads=8, kv_heads=2, causal=True)
SPEC = (None, "context", None, None)


def _in_jax(attention: Any, mesh: Mesh, grad: bool, inputs: Any) -> tuple[Callable[[], Any], int]:
    """The call, and the bytes that a device needs beside its arguments and results."""

    def function(q: Any, k: Any, v: Any, dout: Any) -> Any:
        out, pull_back = jax.vjp(attention, q, k, v)
        return [out, *pull_back(dout)] if grad else [attention(q, k, v)]

    sharding = NamedSharding(mesh, PartitionSpec(*SPEC))  # type: ignore[no-untyped-call]
    placed = jax.device_put(inputs, sharding)
    compiled: Any = jax.jit(function, out_shardings=sharding).lower(*placed).compile()
    memory = compiled.memory_analysis().temp_size_in_bytes
    return lambda: [x.block_until_ready() for x in compiled(*placed)], memory


def _row(session: Session, case: str, grad: bool) -> list[str]:
    qkv = OP.random_inputs(np.random.default_rng(0))
    inputs = [*qkv, OP.sampled(qkv[0], 32)]

    def function(q: Any, k: Any, v: Any, dout: Any) -> Any:
        attention = functools.partial(ma.attention, causal=True)
        return ma.vjp(attention, (q, k, v), dout) if grad else attention(q, k, v)

    jit = functools.partial(ma.jit, mesh=ma.Mesh(context=session.threads), in_specs=(SPEC,) * 4)
    placed = jit(lambda *arrays: arrays, target="cpu")(*inputs)
    program = jit(function, target="cpu", out_specs=(SPEC, (SPEC,) * 3) if grad else SPEC)
    mesh = Mesh(np.array(jax.devices()), ("context",))
    adapter = functools.partial(meshattn.jax.attention, mesh=mesh, q_spec=SPEC, causal=True)
    own = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    (ours, theirs), memory = zip(
        *(_in_jax(x, mesh, grad, inputs) for x in (adapter, own)), strict=True
    )
    out, *gradients = map(np.asarray, ours())
    session.check(case, OP.oracle(qkv, 32).out(out))
    for name, gradient in zip("qkv", gradients, strict=False):
        session.check(case, OP.gradient_oracle(qkv, inputs[3]).gradient(name, gradient))
    times = [
        *session.best([lambda: program(*placed), ours], turns=3),
        min(map(seconds, [theirs] * 2)),
    ]
    return [case, *(f"{x * 1e3:.0f}" for x in times), *(f"{x / 2**20:.1f}" for x in memory)]


def run(session: Session) -> None:
    passes = {"forward": False, "forward and backward": True}
    print_table(
        f"Causal attention on {OP.queries} tokens, split over {session.threads} devices",
        ["pass", "`ma.jit`, ms", "`meshattn.jax`, ms", "`jax.nn`, ms", "ours, MiB", "JAX's, MiB"],
        [_row(session, case, grad) for case, grad in passes.items() if session.selects(case)],
    )
