"""`attention` on Tensors: the op that it compiles for arrays, inside a traced function."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from meshattn import _builder, _ir, _operands
from meshattn._array_ops import arange, broadcast_to
from meshattn._elements import INTEGERS
from meshattn._keywords import Keywords, describe, seed_words, separate
from meshattn._mesh import check_budget, check_links
from meshattn._tensor import Tensor, as_tensor, constrain, elementwise, emit_all, name_of


def attend(q: Any, k: Any, v: Any, return_lse: bool, keywords: Keywords) -> Any:
    options = _builder.current().options
    others, given = separate(keywords)
    take_machine(others, options)
    tensors = {name: as_tensor(name, x) for name, x in zip("qkv", (q, k, v), strict=True)}
    q, k, v = tensors.values()
    seed = others.get("seed", 0)
    if isinstance(seed, Tensor) and as_tensor("seed", others.pop("seed"), INTEGERS).ndim:
        raise ValueError(f"seed must be one integer, but has shape {seed.shape}")
    mesh = options.partitioning.mesh
    call, _, _ = describe(
        "attention", q, k, v, given, mesh=mesh, target="cpu", return_lse=return_lse, **others
    )
    if not q.shape[3] or not v.shape[3]:
        raise ValueError(f"q and v need a head size, but have shapes {q.shape} and {v.shape}")
    (op,) = call.ops

    # Constants are checked as any arrays are.
    tensors |= {name: x for name, x in given.items() if isinstance(x, Tensor)}
    arrays = {name: _operands.as_array(name, x) for name, x in given.items() if name not in tensors}
    constant = [operand for operand in op.operands if operand.name in arrays]
    for operand, array in zip(constant, _operands.bind(arrays, constant, k.shape[1]), strict=True):
        tensors[operand.name] = as_tensor(operand.name, array)

    def bind(operand: _ir.Tensor) -> _ir.Tensor:
        if operand.name == "seed":
            x = _seed(seed)
        elif operand.name in tensors:
            x = tensors[operand.name]
        else:
            x = arange(operand.shape[1])
            if operand.name == "q_positions":
                lengths = tensors["kv_lengths"][..., None] if "kv_lengths" in given else k.shape[1]
                x = x - q.shape[1] + lengths
        x = broadcast_to(x.astype(operand.dtype), operand.shape)
        return operand._replace(name=name_of(constrain(x, operand.sharding(call.order))))

    text = op._replace(operands=tuple(map(bind, op.operands))).text()
    results = emit_all(text, [(result.shape, result.dtype) for result in op.results])
    pairs = zip(results, call.returned, strict=False)
    returned = tuple(constrain(x, result.sharding(call.order)) for x, result in pairs)
    return returned if return_lse else returned[0]


def take_machine(keywords: dict[str, Any], options: _builder.Options) -> None:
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
        return elementwise(_word, seed, arange(2), dtype="int32")
    return as_tensor("seed", seed_words(seed))
