"""`Tensor`, and the primitives that ops on it are made of: `emit`, `nest` and `elementwise`.

An op is registered, by `implements`, as one of NumPy's functions. Methods only call those.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from meshattn._ir import _arguments, _builder, _elements, _scalar, _tracing
from meshattn._ir._arguments import ELEMENTS, FLOATS, TENSOR_TYPES, Array
from meshattn._ir._elements import Element
from meshattn._ir._expression import expression
from meshattn._ir._sizes import Dim, Shape, Size, rebind_in_place
from meshattn._ir._specs import Annotation, Names
from meshattn._ir._text import sharding_text, tensor_type
from meshattn._runtime._device import DeviceArray
from meshattn._trace import _tracer

Axis: TypeAlias = int | Sequence[int] | None
# For each dimension the loop that indexes it, or an affine expression.
Indices: TypeAlias = tuple[int | str, ...]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class")

MAX_RANK = 8
_functions: dict[Any, Callable[..., Any]] = {}


def implements(*originals: Any) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        if "<" in getattr(function, "__qualname__", ""):
            # Python's own message for a wrong keyword gives this name.
            function.__qualname__ = originals[0].__name__
        _functions.update(dict.fromkeys(originals, function))
        return function

    return register


def _method(original: Any) -> Callable[..., "Tensor"]:
    def method(self: "Tensor", *arguments: Any, **keywords: Any) -> "Tensor":
        result: Tensor = _functions[original](self, *arguments, **keywords)
        return result

    return method


def _keeping_python_integers(apply: Callable[..., Any]) -> Callable[..., Any]:
    """An operator on Python's integers gives another, where the ufunc behind it gives an int64."""

    def weak(x: Any) -> Any:
        same = Tensor(x._name, x.shape, Element("int64", weak=True))
        return same if dtype_of(x) == "int64" and is_python_integer(same) else x

    def method(*operands: Any) -> Any:
        operands = tuple(as_tensor("", x) if isinstance(x, Dim) else x for x in operands)
        result = apply(*operands)
        if not all(type(x) in (bool, int) or is_python_integer(x) for x in operands):
            return result
        return tuple(map(weak, result)) if isinstance(result, tuple) else weak(result)

    return method


Dim._as_numbers = lambda ufunc, *inputs: _keeping_python_integers(ufunc)(*inputs)


def _with_python_integers(kind: type[_Class]) -> type[_Class]:
    binary = "add sub mul floordiv mod divmod pow lshift rshift and or xor".split()  # noqa: SIM905
    for name in (*binary, *(f"r{each}" for each in binary), "neg", "pos", "abs", "invert"):
        setattr(kind, f"__{name}__", _keeping_python_integers(getattr(kind, f"__{name}__")))
    return kind


@rebind_in_place
@_with_python_integers
class Tensor(NDArrayOperatorsMixin, _builder.Value):
    """A global array inside a function that `jit` is tracing. It has no values yet."""

    __slots__ = ("_element", "_name", "_scope", "_type", "shape")

    def __init__(self, name: str, shape: Shape, element: Element) -> None:
        if len(shape) > MAX_RANK:
            raise ValueError(f"a tensor of shape {shape} has more than {MAX_RANK} dimensions")
        self.shape = shape
        self._name = name
        self._element = element
        self._type = tensor_type(shape, element.dtype)
        self._scope = _tracer.current().scopes[-1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return _arguments.numpy_dtype(self._element.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    @property
    def mT(self) -> "Tensor":
        return self.swapaxes(-1, -2)

    def astype(self, dtype: Any) -> "Tensor":
        wanted = _elements.check_dtype("dtype", dtype)
        if wanted == self._element.dtype:
            return Tensor(name_of(self), self.shape, Element(wanted))
        return elementwise(np.positive, self, dtype=wanted)

    def reshape(self, *shape: Any) -> "Tensor":
        return _method(np.reshape)(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> "Tensor":
        return _method(np.transpose)(self, axes[0] if len(axes) == 1 else axes or None)

    def __getitem__(self, key: Any) -> "Tensor":
        # In `score_mod` or `mask_mod` it is captured.
        index = _tracing.index if _tracing.is_traced(key) else _functions[operator.getitem]
        result: Tensor = index(self, key)
        return result

    all = _method(np.all)
    any = _method(np.any)
    argmax = _method(np.argmax)
    argmin = _method(np.argmin)
    clip = _method(np.clip)
    max = _method(np.max)
    mean = _method(np.mean)
    min = _method(np.min)
    prod = _method(np.prod)
    ravel = flatten = _method(np.ravel)
    round = _method(np.round)
    squeeze = _method(np.squeeze)
    std = _method(np.std)
    sum = _method(np.sum)
    swapaxes = _method(np.swapaxes)
    var = _method(np.var)

    if TYPE_CHECKING:

        def __add__(self, other: Any) -> "Tensor": ...

        __sub__ = __mul__ = __truediv__ = __matmul__ = __add__
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = __add__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if _tracing.is_traced(inputs):
            return NotImplemented
        if method != "__call__" or keywords:
            raise TypeError(f"on Tensors, call np.{ufunc.__name__} with its operands alone")
        if ufunc in _scalar.UFUNCS and ufunc not in _functions:
            return as_numpy_integer(elementwise(ufunc, *inputs))
        result = self.__array_function__(ufunc, (), inputs, {})
        if isinstance(result, tuple):
            return tuple(map(as_numpy_integer, result))
        return as_numpy_integer(result)

    def __array_function__(
        self, function: Any, types: object, inputs: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        if _tracing.is_traced(tuple(inputs)):
            return NotImplemented
        if function not in _functions:
            known = {x.__name__ for x in (*_functions, *_scalar.UFUNCS) if hasattr(np, x.__name__)}
            raise TypeError(
                f"np.{function.__name__} cannot be traced; these can: {', '.join(sorted(known))}"
            )
        return _functions[function](*inputs, **keywords)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a Tensor of no dimensions has no length")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[index] for index in range(len(self)))

    def __setitem__(self, *_: object) -> NoReturn:
        raise TypeError("a Tensor cannot be changed; make a new one with where or concatenate")

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a Tensor has no value while its function is traced, so Python cannot branch on it;"
            " use ma.where, or name the argument in jit's static"
        )

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "a Tensor has no value while its function is traced, so it cannot become a number or"
            " an array; return it, or name the argument in jit's static"
        )

    __float__ = __int__ = __index__ = __array__

    def __repr__(self) -> str:
        return f"Tensor({self._element.dtype}{list(self.shape)})"


def name_of(tensor: Tensor) -> str:
    """Its name in the IR, without the `%`. Every use of a Tensor comes through here."""
    if tensor._scope not in _tracer.current().scopes:
        raise TypeError(
            f"{tensor} has leaked out of the function that was traced when it was made; return it"
            " from that function, or pass it to this one"
        )
    _refuse_float64(tensor)
    return tensor._name


def _refuse_float64(tensor: Tensor) -> None:
    if tensor._element.dtype == "float64":
        name = _tracer.current().labels.get(tensor._name, "a Tensor")
        raise TypeError(
            f"{name} must be of type {_arguments.either(TENSOR_TYPES)}, not float64, which only"
            " score_mod and mask_mod can read"
        )


def is_local(x: Any) -> bool:
    """Whether it is a Tensor of the innermost region, which cannot be used after that."""
    return isinstance(x, Tensor) and x._scope is _tracer.current().scopes[-1]


def dtype_of(tensor: Tensor) -> str:
    return tensor._element.dtype


def listed(tensors: Sequence[Tensor]) -> tuple[str, str]:
    """The IR's lists of their names and of their types."""
    return ", ".join(f"%{name_of(x)}" for x in tensors), ", ".join(x._type for x in tensors)


def typed(tensors: Sequence[Tensor]) -> str:
    return " : ".join(listed(tensors)) if tensors else ""


def emit(text: str, shape: Shape, element: Element) -> Tensor:
    """The result of an op, given all of its text that follows the `=`."""
    return Tensor(_tracer.current().add(text)[0], shape, element)


def emit_all(text: str, results: Sequence[tuple[Shape, str]]) -> list[Tensor]:
    """Likewise, for an op with a result of each shape and dtype."""
    names = _tracer.current().add(text, len(results))
    return [
        Tensor(name, shape, Element(dtype))
        for name, (shape, dtype) in zip(names, results, strict=True)
    ]


def nest(
    inputs: Sequence[tuple[Tensor, Indices]],
    shape: Shape,
    element: Element,
    body: str,
    reductions: int = 0,
    identity: float = 0,
) -> Tensor:
    """A `linalg.generic`. Its loops are the result's, and then those that it reduces."""
    builder, type = _tracer.current(), tensor_type(shape, element.dtype)
    traits = _traits(tuple(indices for _, indices in inputs), len(shape), reductions)
    initial = name_of(filled(shape, identity, element)) if reductions else None
    initial = initial or builder.empty(shape, element.dtype)
    operands = f"ins({typed([x for x, _ in inputs])}) " if inputs else ""
    head = f"linalg.generic {builder.alias(traits, 'nest')} {operands}outs(%{initial} : {type})"
    return emit(f"{head} {body} -> {type}", shape, element)


@functools.lru_cache(maxsize=1024)
def _traits(inputs: tuple[Indices, ...], rank: int, reductions: int) -> str:
    def joined(indices: Sequence[int | str]) -> str:
        return ", ".join(f"d{index}" if isinstance(index, int) else index for index in indices)

    loops = joined(range(rank + reductions))
    maps = ", ".join(f"affine_map<({loops}) -> ({joined(x)})>" for x in (*inputs, range(rank)))
    iterators = ", ".join(['"parallel"'] * rank + ['"reduction"'] * reductions)
    return f"{{indexing_maps = [{maps}], iterator_types = [{iterators}]}}"


def broadcast_indices(shape: Shape, whole: Shape) -> Indices:
    first = len(whole) - len(shape)
    return tuple(loop if size == whole[loop] else "0" for loop, size in enumerate(shape, first))


def _broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    columns = [set(x) - {1} for x in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in columns):
        raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(sizes.pop() if sizes else 1 for sizes in reversed(columns))


def elementwise(function: Callable[..., Any], *operands: Any, dtype: str | None = None) -> Tensor:
    """One op that broadcasts `operands`, and applies to their elements a function on `Traced`."""
    given = [x if type(x) in (bool, int, float) else as_tensor("an operand", x) for x in operands]
    tensors = [x for x in given if isinstance(x, Tensor)]
    elements = [
        _element_of(x) if isinstance(x, Tensor) else _elements.of_number("an operand", x)
        for x in given
    ]
    shape = _broadcast_shape([x.shape for x in tensors])
    body, element = _elements.elementwise_body(function, tuple(elements), dtype)
    result = nest([(x, broadcast_indices(x.shape, shape)) for x in tensors], shape, element, body)
    if element.dtype not in _elements.INTEGERS or dtype:
        return result
    if not element.weak:
        for x in given[function is np.where :]:
            require_fit(x, element.dtype)
    elif all(map(is_python_integer, tensors)):
        sources = [name_of(x) if isinstance(x, Tensor) else x for x in given]
        _tracer.current().integers.follow(name_of(result), function, sources)
    return result


def is_python_integer(x: Any) -> bool:
    """Whether it is a Tensor that stands for one."""
    if not isinstance(x, Tensor) or x._element != Element("int64", weak=True):
        return False
    return name_of(x) in _tracer.current().integers


def as_numpy_integer(x: Any) -> Any:
    """A function of NumPy's gives int64 for Python's integers, which no array narrows."""
    return x.astype("int64") if is_python_integer(x) else x


def _element_of(x: Tensor) -> Element:
    return x._element if is_python_integer(x) else _elements.of_array(x._element)


def require_fit(x: Any, dtype: str) -> None:
    """Refuses each call in which x is a Python integer that an integer `dtype` cannot hold."""
    if dtype in _elements.INTEGERS and is_python_integer(x):
        _tracer.current().integers.require_fit(name_of(x), dtype)


def _saturate(x: Any) -> Any:
    return np.clip(x, *_elements.LIMITS["int32"])


def as_int32(x: Tensor) -> Tensor:
    """What is out of range for an op that takes int32 stays so, and does not wrap into it."""
    if dtype_of(x) == "int64":
        return elementwise(_saturate, x, dtype="int32")
    return x.astype("int32")


def rearranged(x: Tensor, indices: Indices, shape: Shape) -> Tensor:
    """The tensor of `shape` whose elements are x's at `indices`."""
    if shape == x.shape and indices == tuple(range(x.ndim)):
        return x
    return nest([(x, indices)], shape, x._element, _copy_body(dtype_of(x)))


@functools.cache
def _copy_body(dtype: str) -> str:
    return _elements.block((dtype, dtype), lambda element, _: element)


def as_tensor(name: str, value: Any, dtypes: Sequence[str] = ()) -> Tensor:
    """A number or an array becomes a constant of the program."""
    if isinstance(value, DeviceArray):
        raise TypeError(f"{name} is a DeviceArray; pass it as an argument of the jitted function")
    if isinstance(value, Tensor):
        _refuse_float64(tensor := value)
    elif isinstance(value, (int, float)):
        number = float(value) if isinstance(value, float) else value
        tensor = filled((), number, _elements.of_number(name, number))
        if dtype_of(tensor) == "int64":
            _tracer.current().integers.follow(name_of(tensor), np.positive, [number])
    elif isinstance(value, Dim):
        tensor = counted(_tracer.current().index(value), (), Element("int64", weak=True))
        _tracer.current().integers.follow(name_of(tensor), np.positive, [value])
    elif isinstance(value, (np.ndarray, np.generic, list, tuple)):
        tensor = _constant(name, np.asarray(value))
    else:
        raise _arguments.wrong_type(name, "a Tensor, an array or a number", value)
    if dtypes and dtype_of(tensor) not in dtypes:
        allowed = _arguments.either(dtypes)
        raise TypeError(f"{name} must be of type {allowed}, not {dtype_of(tensor)}")
    return tensor


def counted(index: str, shape: Shape, element: Element) -> Tensor:
    """Each element is an `index`: a value from outside of the nest, or an op that gives one."""
    value = expression("arith.index_cast", ELEMENTS[element.dtype], expression(index, "index"))
    return nest([], shape, element, _elements.block([element.dtype], lambda _: value))


def filled(shape: Shape, number: Any, element: Element) -> Tensor:
    dtype, element = element.dtype, Element(*element[:2])
    with np.errstate(over="ignore"):
        value = np.array(number, _arguments.numpy_dtype(dtype))
    # Only bits can spell an infinity.
    bits = f"0x{value.view(f'u{value.itemsize}').item():X}"
    text, type = bits if dtype in FLOATS else str(value.item()).lower(), tensor_type(shape, dtype)
    if not any(isinstance(size, Dim) for size in shape):
        return emit(f"arith.constant dense<{text}> : {type}", shape, element)
    builder, scalar = _tracer.current(), ELEMENTS[dtype]
    (constant,) = builder.add(f"arith.constant {text}{f' : {scalar}' * (dtype != 'bool')}")
    operands = f"ins(%{constant} : {scalar}) outs(%{builder.empty(shape, dtype)} : {type})"
    return emit(f"linalg.fill {operands} -> {type}", shape, element)


def _constant(name: str, array: Array) -> Tensor:
    found = _arguments.dtype_name(array.dtype)
    if (dtype := _elements.NEAREST.get(found, found)) not in TENSOR_TYPES:
        raise TypeError(f"{name} must be of type {_arguments.either(TENSOR_TYPES)}, not {found}")
    if array.size == 0:
        return filled(array.shape, 0, Element(dtype))
    # What the caller has broadcast is not expanded.
    stored = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    if stored.size == 1:
        return filled(array.shape, stored.item(), Element(dtype))
    # The IR packs bools as bits.
    written = "int8" if dtype == "bool" else dtype
    with np.errstate(over="ignore"):
        data = stored.astype(_arguments.numpy_dtype(written)).tobytes().hex()
    text = f'arith.constant dense<"0x{data}"> : {tensor_type(stored.shape, written)}'
    tensor = emit(text, stored.shape, Element(written)).astype(dtype)
    return rearranged(tensor, broadcast_indices(stored.shape, array.shape), array.shape)


def constrain(x: Tensor, annotation: Annotation) -> Tensor:
    if annotation is None:
        return x
    if isinstance(annotation, Names):
        _tracer.current().dimension_names.update(annotation.names)
        text = f"spmd.name %{name_of(x)} {annotation}"
    else:
        text = f"spmd.constraint %{name_of(x)} {sharding_text(annotation)}"
    return emit(f"{text} : {x._type}", x.shape, x._element)


def shard(x: Tensor, *spec: Any) -> Tensor:
    """x, split as `spec` says: for each dimension its mesh axes, or else its logical name."""
    x = as_tensor("x", x)
    return constrain(x, _tracer.current().partitioning.resolve("spec", spec, x.ndim))
