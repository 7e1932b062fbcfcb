"""`attention` on Tensors: the op that it compiles for arrays, inside a traced function."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshattn._attention import _operands
from meshattn._attention._arrays import attention
from meshattn._attention._keywords import USUAL_TOKENS, Keywords, describe, seed_words, separate
from meshattn._ir import _call
from meshattn._ir._arguments import Shaped
from meshattn._ir._captures import Captures
from meshattn._ir._elements import INTEGERS, LIMITS
from meshattn._ir._mesh import check_budget, check_links
from meshattn._ir._sizes import Dim
from meshattn._ir._watch import Watch
from meshattn._trace import _closures, _tracer
from meshattn._trace._array_ops import arange, broadcast_to
from meshattn._trace._tensor import (
    Tensor,
    as_int32,
    as_tensor,
    constrain,
    dtype_of,
    elementwise,
    emit_all,
    implements,
    name_of,
)


@implements(attention)
def attend(q: Any, k: Any, v: Any, return_lse: bool, keywords: Keywords) -> Any:
    q, k, v = (as_tensor(name, x) for name, x in zip("qkv", (q, k, v), strict=True))
    call, tensors = trace_call("attention", q, k, v, return_lse, keywords)
    tensors |= {"k": k, "v": v}

    def value(operand: _call.Tensor) -> Tensor:
        if operand.name in tensors:
            return tensors[operand.name]
        positions = arange(operand.shape[1], "int32")
        if operand.name == "kv_positions":
            return positions
        lengths = tensors["kv_lengths"][..., None] if "kv_lengths" in tensors else k.shape[1]
        shifted: Tensor = positions - q.shape[1] + lengths
        return shifted

    (op,) = call.ops
    return returned(call, emit_attention(op, [(x, value(x)) for x in op.operands], call.order))


def trace_call(
    function: str, q: Tensor, k: Shaped, v: Shaped, return_lse: bool, keywords: Keywords
) -> tuple[_call.Call, dict[str, Tensor]]:
    """Checks every argument. Gives the call, and by name q and the operands among the keywords."""
    options = _tracer.current().options
    others, given = separate(keywords)
    take_machine(others, options)
    seed = others.get("seed", 0)
    if isinstance(seed, Tensor) and as_tensor("seed", others.pop("seed"), INTEGERS).ndim:
        raise ValueError(f"seed must be one integer, but has shape {seed.shape}")
    mesh = options.partitioning.mesh
    captures = Captures(watch=(watch := Watch()))
    call, _, _ = describe(
        function, q, k, v, given, captures, mesh=mesh, target="cpu", return_lse=return_lse, **others
    )
    _tracer.current().snapshots += watch.snapshots(captures.arrays)
    if not q.shape[3] or not v.shape[3]:
        raise ValueError(f"q and v need a head size, but have shapes {q.shape} and {v.shape}")
    (op,) = call.ops
    for size in (*q.shape[:2], k.shape[1]) if op.regions else ():
        _tracer.current().require(USUAL_TOKENS - size)

    # Constants are checked as any arrays are.
    tensors = {"q": q} | {name: x for name, x in given.items() if isinstance(x, Tensor)}
    for name, x in captures.by_name().items():
        tensors[name] = x if isinstance(x, Tensor) else _closures.argument_for(name, x)
    arrays = {name: _operands.as_array(name, x) for name, x in given.items() if name not in tensors}
    constant = [
        x._replace(shape=tuple(1 if isinstance(size, Dim) else size for size in x.shape))
        for x in op.operands
        if x.name in arrays
    ]
    keys = LIMITS["int32"][1] if isinstance(k.shape[1], Dim) else k.shape[1]
    for operand, array in zip(constant, _operands.bind(arrays, constant, keys), strict=True):
        tensors[operand.name] = as_tensor(operand.name, array)
    if op.operands[-1].name == "seed":
        tensors["seed"] = _seed(seed)
    return call, tensors


def emit_attention(
    op: _call.Op, operands: Sequence[tuple[_call.Tensor, Tensor]], order: str
) -> list[Tensor]:
    """Writes `op` with these operands, each given the type and the sharding that it asks for."""

    def bind(operand: _call.Tensor, x: Tensor) -> _call.Tensor:
        if operand.name == "kv_segments" and dtype_of(x) == "int64":
            x = elementwise(_padding_if_wide, x)
        if operand.dtype == "float64":
            # It is an argument of the program, which no other op takes.
            return operand._replace(name=x._name)
        x = as_int32(x) if operand.dtype == "int32" else x.astype(operand.dtype)
        x = broadcast_to(x, operand.shape)
        return operand._replace(name=name_of(constrain(x, operand.sharding(order))))

    text = op._replace(operands=tuple(bind(*pair) for pair in operands)).text()
    out, lse = emit_all(text, [(result.shape, result.dtype) for result in op.results])
    for operand, ids in operands:
        if operand.name == "q_segments" and dtype_of(ids) == "int64":
            ids = broadcast_to(ids, operand.shape)
            out = elementwise(_nan_if_wide, out, ids[..., None, None], dtype=dtype_of(out))
            lse = elementwise(_nan_if_wide, lse, ids[:, None])
    return [out, lse]


# Cut to 32 bits, a wider id could join two documents. No query that has a result shares it.
def _padding_if_wide(segment: Any) -> Any:
    return np.where(segment > LIMITS["int32"][1], -1, segment)


def _nan_if_wide(x: Any, segment: Any) -> Any:
    return x * np.where(segment > LIMITS["int32"][1], math.nan, 1)


def returned(call: _call.Call, results: Sequence[Tensor]) -> Any:
    """The output, or the output and the log-sum-exp."""
    pairs = zip(results, call.returned, strict=False)
    tensors = tuple(constrain(x, result.sharding(call.order)) for x, result in pairs)
    return tensors if len(tensors) > 1 else tensors[0]


def take_machine(keywords: dict[str, Any], options: _tracer.Options) -> None:
    """Removes the keywords that are the whole program's, which may only repeat `jit`'s."""
    mesh = options.partitioning.mesh
    agrees: Mapping[str, Any] = {
        "mesh": lambda given: given == mesh,
        "links": lambda given: set(check_links(given, mesh)) == set(options.links),
        "memory_budget": lambda given: check_budget(given) == options.memory_budget,
        "target": lambda given: given == options.target,
        "emulate": lambda given: given == options.emulate,
    }
    for name, check in agrees.items():
        if (given := keywords.pop(name, None)) is not None and not check(given):
            raise ValueError(f"{name} differs from ma.jit's; give it to ma.jit alone")


def _word(seed: Any, number: Any) -> Any:
    return np.where(number == 0, seed, seed >> 32)


def _seed(seed: Any) -> Tensor:
    if isinstance(seed, Tensor):
        return elementwise(_word, seed, arange(2, "int32"), dtype="int32")
    return as_tensor("seed", seed_words(seed))
