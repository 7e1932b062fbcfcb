"""The backward pass of a call to `attention`, as a program."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from meshattn._ir import _arguments
from meshattn._ir._call import Call, Op, Tensor
from meshattn._ir._captures import is_capture

# In the order of the op's results. Those of captures follow.
DIFFERENTIABLE = ("q", "k", "v", "bias", "alibi_slopes", "sinks")


def is_differentiable(x: Tensor) -> bool:
    return x.name in DIFFERENTIABLE or (x.group == "captures" and "float" in x.dtype)


def check_wrt(wrt: Sequence[Any]) -> None:
    if not isinstance(wrt, (tuple, list)):
        raise _arguments.wrong_type("wrt", "a tuple of names", wrt)
    for each in wrt:
        if isinstance(each, np.ndarray):
            if "float" not in each.dtype.name:
                raise TypeError(f"an array in wrt must be of a float type, not {each.dtype}")
        else:
            _arguments.choice("a name in wrt", each, DIFFERENTIABLE)
    if not wrt or len({x if isinstance(x, str) else id(x) for x in wrt}) < len(wrt):
        raise ValueError(f"wrt must name at least one array, and none twice, but is {tuple(wrt)}")


def name_in(given: dict[str, Any], wanted: Any) -> str:
    """Of an item of `wrt`, which is a name or a captured array."""
    found = [wanted] if isinstance(wanted, str) else [n for n, x in given.items() if x is wanted]
    if not found or not (isinstance(wanted, str) or is_capture(found[-1])):
        raise ValueError("wrt has an array that neither score_mod nor mask_mod captures")
    return found[-1]


@functools.lru_cache(256)
def backward(call: Call, wrt: tuple[str, ...], *, forward: bool, dlse: bool) -> Call:
    """It returns the gradients `wrt`. Without `forward`, out and lse are arguments."""
    (op,) = call.ops
    gradients = {
        operand.name: operand._replace(name=f"d{operand.name}", group="")
        for operand in op.operands
        if is_differentiable(operand)
    }
    for name in wrt:
        if name not in gradients:
            raise ValueError(f"wrt names {name!r}, but no {name} is given")
    saved = [result._replace(group="forward") for result in op.results]
    cotangents = [x._replace(name=f"d{x.name}", group="cotangents") for x in op.results[: 1 + dlse]]
    operands = (*op.operands[:3], *saved, *cotangents, *op.operands[3:])
    grad = Op("attn.attention_grad", operands, op.attributes, (*gradients.values(),), op.regions)
    return call._replace(
        ops=(op, grad) if forward else (grad,), returned=tuple(gradients[name] for name in wrt)
    )
