"""Element types, how they combine, and the body of an elementwise op.

A body is traced as a score function is: elements widen to bool, an integer or float32, and the
result is rounded once.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from meshattn._ir import _arguments, _scalar
from meshattn._ir._arguments import ELEMENTS, FLOATS, FP8, TENSOR_TYPES
from meshattn._ir._expression import Expression, expression, region
from meshattn._ir._scalar import Scalar
from meshattn._ir._tracing import Traced

INTEGERS = ("int8", "int32", "int64")
BOOL, INTEGER, FLOAT = range(3)
KINDS = {"bool": BOOL} | dict.fromkeys(INTEGERS, INTEGER) | dict.fromkeys((*FLOATS, FP8), FLOAT)
LIMITS = {name: (int(np.iinfo(name).min), int(np.iinfo(name).max)) for name in INTEGERS}
# What a constant of another of NumPy's types becomes.
NEAREST = {
    "float64": "float32",
    "uint8": "int32",
    "int16": "int32",
    "uint16": "int32",
    "uint32": "int64",
}


class Element(NamedTuple):
    dtype: str
    # A weak element stems from Python numbers, and takes the type of whatever it meets.
    weak: bool = False
    # A constant's value, and its text, which tells 0.0 from -0.0.
    number: float | None = None
    text: str = ""


def of_number(name: str, number: float) -> Element:
    dtype = "bool" if isinstance(number, bool) else "float32"
    if dtype != "bool" and isinstance(number, int):
        if not fits(number, "int64"):
            raise ValueError(f"{name} is {number}, which does not fit int64")
        dtype = "int64"
    return Element(dtype, True, number, repr(number))


def of_array(element: Element) -> Element:
    """In an array, Python's integers are NumPy's int64, and no longer take a narrower type."""
    return Element(element.dtype) if element.dtype in INTEGERS else element


def fits(number: float, dtype: str) -> bool:
    return LIMITS[dtype][0] <= number <= LIMITS[dtype][1]


def check_dtype(name: str, dtype: Any) -> str:
    """Python's `float` and `int` are float32 and int64."""
    if dtype is float or dtype is int:
        return "float32" if dtype is float else "int64"
    found = dtype if isinstance(dtype, str) and dtype in ELEMENTS else _arguments.dtype_name(dtype)
    if found not in TENSOR_TYPES:
        raise TypeError(f"{name} must be {_arguments.either(TENSOR_TYPES)}, not {found}")
    return found


def promote(elements: Iterable[Element]) -> Element:
    """The highest kind wins. Two float types meet in float32, and two integers in the wider."""
    given = list(elements)
    _refuse_fp8(*(each.dtype for each in given))
    kind = max(KINDS[each.dtype] for each in given)
    highest = [each for each in given if KINDS[each.dtype] == kind]
    strong = [each for each in highest if not each.weak]
    dtypes = {each.dtype for each in strong or highest}
    if len(dtypes) > 1:
        dtypes = {"float32" if kind == FLOAT else max(dtypes, key=INTEGERS.index)}
    return Element(dtypes.pop(), all(each.weak for each in given))


def _refuse_fp8(*dtypes: str | None) -> None:
    if FP8 in dtypes:
        raise TypeError(f"{FP8} is for a KVCache's storage; a jitted function cannot compute in it")


def _load(argument: Expression, dtype: str) -> Scalar:
    if dtype in ("float16", "bfloat16"):
        return Scalar(expression("arith.extf", "f32", argument))
    if dtype == "int8":
        argument = expression("arith.extsi", "i32", argument)
    return Scalar(argument, *LIMITS.get(dtype, (0, 1)))


def _store(value: Scalar, dtype: str) -> Expression:
    if dtype in ("float16", "bfloat16"):
        return expression("arith.truncf", ELEMENTS[dtype], _scalar.convert(value, "f32"))
    if dtype == "int8":
        return expression("arith.trunci", "i8", _scalar.convert(value, "i32"))
    return _scalar.convert(value, ELEMENTS[dtype])


def block(dtypes: Iterable[str], term: Callable[..., Expression]) -> str:
    """A nest's body. `term` takes an element of each operand, the last being the result's."""
    _refuse_fp8(*(dtypes := list(dtypes)))
    arguments = [expression(f"%x{n}", ELEMENTS[dtype]) for n, dtype in enumerate(dtypes)]
    return region(arguments, term(*arguments), "linalg.yield").replace("\n", "\n    ")


@functools.lru_cache(maxsize=4096)
def elementwise_body(
    function: Callable[..., Any], operands: tuple[Element, ...], dtype: str | None
) -> tuple[str, Element]:
    """`function` takes and gives `Traced` numbers. The result is of `dtype`, if that is given."""
    read = [each.dtype for each in operands if each.number is None]
    _refuse_fp8(*read, dtype)
    arguments = (expression(f"%x{n}", ELEMENTS[dtype]) for n, dtype in enumerate(read))
    scalars = [
        _load(next(arguments), each.dtype) if each.number is None else _scalar.literal(each.number)
        for each in operands
    ]
    value: Scalar = function(*map(Traced, scalars))._scalar
    result = Element(dtype) if dtype else _result(value, operands[function is np.where :])
    return block([*read, result.dtype], lambda *_: _store(value, result.dtype)), result


def _result(value: Scalar, operands: tuple[Element, ...]) -> Element:
    common = promote(operands)
    kind = FLOAT if value.is_float else BOOL if value.is_bool else INTEGER
    if KINDS[common.dtype] != kind:
        return Element(("bool", "int64", "float32")[kind], common.weak)
    for each in operands:
        if kind == INTEGER and each.number is not None and not fits(each.number, common.dtype):
            raise ValueError(f"{each.number} does not fit {common.dtype}; widen it by .astype")
    return common


def on_floats(op: str) -> Callable[[Traced], Traced]:
    """The function that is one op of the math dialect."""
    return lambda x: Traced(Scalar(expression(op, "f32", _scalar.convert(x._scalar, "f32"))))
