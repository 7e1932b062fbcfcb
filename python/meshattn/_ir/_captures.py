"""The arrays that `score_mod` and `mask_mod` read. They are operands of the op."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from meshattn._ir import _arguments, _scalar
from meshattn._ir._arguments import ELEMENTS, FLOATS
from meshattn._ir._expression import CAPTURED, expression
from meshattn._ir._lazy import Lazy
from meshattn._ir._scalar import Scalar
from meshattn._ir._watch import Watch

_PREFIX = "capture"
_MAX_RANK = 8


def is_capture(name: str) -> bool:
    """Whether it names such an operand, or its gradient."""
    return name.removeprefix("d").startswith(_PREFIX)


def element(dtype: str, wide: bool = True) -> str:
    """The type in which a program takes an array of `dtype`."""
    if dtype in ("int64", "uint64", "uint32"):
        return "int64" if wide else "int32"
    if dtype in ("float64", "float128"):
        return "float64" if wide else "float32"
    if dtype in ELEMENTS and not dtype.startswith("float8"):
        return dtype
    if "float" not in dtype and dtype not in ("uint8", "int16", "uint16"):
        raise TypeError(f"a captured array must be of bools, integers or floats, not {dtype}")
    return "float32" if "float" in dtype else "int32"


class Captures:
    """Those of one call, from any library, in the order in which they are met."""

    def __init__(
        self, wide: bool = True, differentiated: Sequence[Any] = (), watch: Watch | None = None
    ) -> None:
        # Whether the caller has integers and floats of 64 bits.
        self.wide = wide
        # NumPy's arrays whose gradients are wanted. Nothing may be computed from them outside.
        self.differentiated = differentiated
        # Under a jit, which will not run the functions again.
        self.watch = watch
        self.arrays: list[Any] = []

    def number(self, array: Any) -> int:
        for number, each in enumerate(self.arrays):
            if each is array:
                return number
        self.arrays.append(array)
        return len(self.arrays) - 1

    def read(self, array: Any) -> Lazy:
        return operand(self.number(array), array.shape, array.dtype, self.wide)

    def by_name(self) -> dict[str, Any]:
        return {f"{_PREFIX}{number}": x for number, x in enumerate(self.arrays)}


current: ContextVar[Captures] = ContextVar("captures")


def operand(number: int, shape: Sequence[Any], dtype: Any, wide: bool) -> Lazy:
    if len(shape) > _MAX_RANK:
        raise TypeError(f"a captured array may have {_MAX_RANK} dimensions, not {len(shape)}")
    name = _arguments.dtype_name(dtype)
    stored = element(name, wide)
    type = "f32" if stored in FLOATS else "i32" if stored == "int8" else ELEMENTS[stored]

    def rule(*index: Scalar) -> Scalar:
        value = expression(f"{CAPTURED} {number}", type, *(each.expression for each in index))
        if type in ("f64", "f32", "i1"):
            return Scalar(value)
        own, held = np.iinfo(name), np.iinfo(stored)
        if name == "uint32" and not wide:
            return _scalar.cast(Scalar(value, held.min, held.max), name)
        return Scalar(value, max(own.min, held.min), min(own.max, held.max))

    return Lazy(shape, rule)
