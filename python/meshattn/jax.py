"""Attention on JAX arrays, under `jit`, `grad`, `vmap`, `shard_map` and `pmap`."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, overload

try:
    import jax
except ImportError as error:
    raise ImportError("meshattn.jax needs JAX; install meshattn[jax]") from error

from meshattn import _arguments, _jax_call, _jax_orders, _jax_program
from meshattn._jax_call import AnyMesh, AnySpec
from meshattn._keywords import ORDERS, STRATEGIES

__all__ = ["attention", "attention_specs", "reorder", "restore"]

_defaults: contextvars.ContextVar[Mapping[str, Any]] = contextvars.ContextVar("attention_specs")


@overload
def attention(
    q: Any, k: Any, v: Any, *, return_lse: Literal[False] = ..., **keywords: Any
) -> jax.Array: ...
@overload
def attention(
    q: Any, k: Any, v: Any, *, return_lse: Literal[True], **keywords: Any
) -> tuple[jax.Array, jax.Array]: ...
def attention(q: Any, k: Any, v: Any, *, return_lse: bool = False, **keywords: Any) -> Any:
    """`meshattn.attention` on JAX arrays. It takes that function's keywords, but for `emulate`.

    Arrays are global, except along the axes of a surrounding `shard_map` or `pmap`. There they are
    this device's shards, and attention spans those of the axes that the specs name.

    Args:
        q: `[B, Sq, H, D]`.
        k: `[B, Sk, Hkv, D]`.
        v: `[B, Sk, Hkv, Dv]`.
        mesh: A `jax.sharding.Mesh`; by default the current one.
        q_spec: A `PartitionSpec` or a tuple; by default the explicit axes of q's type.
        kv_spec: The same for k and v; by default `q_spec`.
        order: Which tokens each device holds. "auto" starts from contiguous shards.
        reordered: Global arrays are as `reorder` leaves them, and so is the output.
        seed: An integer, a traced integer or a PRNG key.
        check_processes: With several processes, have each run make sure that they agree.
        return_lse: Also return the log-sum-exp, `[B, H, Sq]` in float32.

    Returns:
        The output, `[B, Sq, H, Dv]`, or with `return_lse` the output and the log-sum-exp.
    """
    program, arrays = _jax_call.describe_call(q, k, v, return_lse, _with_defaults(keywords))
    results = _jax_program.apply(program, arrays)
    return tuple(results) if return_lse else results[0]


@contextlib.contextmanager
def attention_specs(
    q_spec: AnySpec,
    kv_spec: AnySpec | None = None,
    *,
    mesh: AnyMesh | None = None,
    order: str | None = None,
    reordered: bool | None = None,
    strategy: str | None = None,
) -> Iterator[None]:
    """Sets these keywords for the calls to `attention` that are traced inside, and lack them.

    `jax.jit` does not trace a function again when they change, so enter this inside the function.
    """
    keywords = {
        "q_spec": _jax_call.entries("q_spec", q_spec),
        "kv_spec": None if kv_spec is None else _jax_call.entries("kv_spec", kv_spec),
        "mesh": _jax_call.check_mesh(mesh),
        "order": None if order is None else _arguments.choice("order", order, ORDERS),
        "reordered": None if reordered is None else _arguments.flag("reordered", reordered),
        "strategy": strategy and _arguments.choice("strategy", strategy, STRATEGIES),
    }
    token = _defaults.set(_with_defaults(keywords))
    try:
        yield
    finally:
        _defaults.reset(token)


def _with_defaults(keywords: Mapping[str, Any]) -> dict[str, Any]:
    defaults = dict(_defaults.get({}))
    # A spec for the keys belongs to the queries' spec that it came with.
    if keywords.get("q_spec") is not None:
        defaults.pop("kv_spec", None)
    return {**keywords, **{name: x for name, x in defaults.items() if keywords.get(name) is None}}


def reorder(x: Any, order: str, devices: int, axis: int = 1) -> Any:
    """Arranges tokens so that contiguous shards on `devices` devices hold what `order` deals them.

    `x` is an array of JAX or NumPy, or a tree of them, with its tokens along `axis`.
    """
    return _rearrange(x, order, devices, axis, back=False)


def restore(x: Any, order: str, devices: int, axis: int = 1) -> Any:
    """The inverse of `reorder`: puts the tokens back in natural order."""
    return _rearrange(x, order, devices, axis, back=True)


def _rearrange(tree: Any, order: str, devices: int, axis: int, back: bool) -> Any:
    order = _arguments.choice("order", order, ORDERS[1:])
    if (devices := _arguments.integer("devices", devices)) < 1:
        raise ValueError(f"devices must be at least 1, but is {devices}")

    def one(x: Any) -> Any:
        shape: Sequence[int] = _arguments.shape("x", x)
        if not -len(shape) <= _arguments.integer("axis", axis) < len(shape):
            raise ValueError(f"x has shape {shape}, and so no axis {axis}")
        _jax_orders.check_even("x", shape[axis], order, devices)
        return _jax_orders.rearrange(x, order, devices, axis % len(shape), back)

    return jax.tree.map(one, tree)
