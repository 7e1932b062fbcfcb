"""Checks of single arguments. Each takes the argument's name, for its message."""

import contextlib
import functools
import numbers
import operator
from collections.abc import Collection, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from meshattn._ir._sizes import Dim, Shape, Size
from meshattn._native import Error, from_dlpack

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

# The IR's name for each of NumPy's types, in the order of MeshAttnType.
ELEMENTS = {
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "int32": "i32",
    "bool": "i1",
    "int8": "i8",
    "int64": "i64",
    "float8_e4m3fn": "f8E4M3FN",
    "float64": "f64",
}
# Those that ops on Tensors take. float64 is only for what a score or mask function captures.
TENSOR_TYPES = tuple(ELEMENTS)[:-1]
FLOATS = ("float32", "float16", "bfloat16")
# It is stored and moved, but nothing computes in it.
FP8 = "float8_e4m3fn"
DLPACK_CPU = 1
_LEAST_FLOAT32 = 2.0**-126
_LARGEST_FLOAT32 = 3.4028234663852886e38


class Shaped(Protocol):
    """An array, or any description of one."""

    @property
    def shape(self) -> Sequence[Size]: ...
    @property
    def dtype(self) -> object: ...


def either(choices: Collection[str]) -> str:
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last


def wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {expected}, not {type(value).__name__}")


def function(name: str, value: object) -> None:
    if not callable(value):
        raise wrong_type(name, "a function", value)


def flag(name: str, value: object) -> bool:
    if isinstance(value, (int, np.bool_)) and value in (False, True):
        return bool(value)
    raise wrong_type(name, "True or False", value)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    kind = ValueError if isinstance(value, str) else TypeError
    raise kind(f"{name} must be {either([repr(each) for each in choices])}, not {value!r}")


def float32(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        raise wrong_type(name, "a number", value)
    number: Any = value.item() if isinstance(value, np.generic) else value
    if not abs(number) <= _LARGEST_FLOAT32:
        raise ValueError(f"{name} must be finite as a float32, but is {value}")
    return float(number)


def positive(name: str, value: object) -> float:
    number = float32(name, value)
    if number < _LEAST_FLOAT32:
        raise ValueError(f"{name} must be positive, but is {value}")
    return number


def integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if not isinstance(value, (bool, np.bool_)):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise wrong_type(name, "an integer", value)


def imported(name: str, value: Any) -> Any:
    """Another library's array as a view of NumPy's, by DLPack. Anything else stays as it is."""
    if isinstance(value, np.ndarray) or not hasattr(type(value), "__dlpack__"):
        return value
    try:
        view, element = from_dlpack(value.__dlpack__())
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be taken by DLPack: {error}") from None
    return view.view(numpy_dtype(element)) if element else view


def array(name: str, value: object) -> Array:
    """`value` as the runtime can read it: in any layout, but in the machine's byte order."""
    if not isinstance(value := imported(name, value), np.ndarray):
        raise wrong_type(name, "a NumPy array", value)
    if value.dtype.isnative:
        return value
    swapped = allocate(name, value.shape, value.dtype.newbyteorder("="))
    swapped[...] = value
    return swapped


def shape(name: str, value: Shaped) -> Shape:
    try:
        sizes = tuple([x if isinstance(x, Dim) else operator.index(x) for x in value.shape])
    except (AttributeError, TypeError):
        raise wrong_type(name, "an array with a shape of integers", value) from None
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ValueError(f"{name} has a negative size in its shape, {sizes}")
    return sizes


def size(name: str, value: Any) -> Size:
    return value if isinstance(value, Dim) else integer(name, value)


def sizes(shape: Any, least: int = 0) -> Shape:
    """An argument that is a shape, or one size."""
    given = shape if isinstance(shape, Sequence) else [shape]
    checked = tuple(size("a size in shape", each) for each in given)
    if any(isinstance(each, int) and each < least for each in checked):
        raise ValueError(f"shape has a negative size: {checked}")
    return checked


def dtype(name: str, value: Shaped, allowed: Collection[str] = ()) -> str:
    """NumPy's name for the type of `value`'s elements."""
    try:
        found = dtype_name(value.dtype)
    except (AttributeError, TypeError):
        raise wrong_type(name, "an array with a dtype", value) from None
    if allowed and found not in allowed:
        raise TypeError(f"{name} must be of type {either(allowed)}, not {found}")
    return found


@functools.lru_cache(maxsize=64)
def dtype_name(dtype: Any) -> str:
    try:
        return str(np.dtype(dtype).name)
    except (TypeError, ValueError):
        # Another framework's, such as torch.bfloat16.
        return str(dtype).rpartition(".")[2]


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in ("bfloat16", FP8):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise Error(f"{name} arrays need the package ml_dtypes; install it") from None
    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return found


def allocate(name: str, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise Error(f"not enough memory for {name}: {error}") from None


def exactly(name: str, value: object, shape: tuple[int, ...], element: str) -> Array:
    """`value` as `array` gives it, if it has this shape and type."""
    checked = array(name, value)
    dtype(name, checked, (element,))
    if checked.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {checked.shape}")
    return checked
