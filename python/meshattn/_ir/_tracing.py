"""`score_mod` and `mask_mod` are called on stand-ins that record what is done with them.

An array that is indexed by a stand-in is captured. A Python list asks the stand-in for a plain
integer instead. The function then runs once for each integer within the stand-in's bounds, and the
results are merged.

The stand-ins here are NumPy's. A function that uses PyTorch or JAX runs again on theirs.
"""

import contextlib
import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from meshattn._ir import _arguments, _captures, _lazy, _scalar
from meshattn._ir._captures import Captures
from meshattn._ir._expression import Expression, expression, region, switch
from meshattn._ir._lazy import Lazy
from meshattn._ir._scalar import Scalar
from meshattn._ir._sizes import rebind_in_place
from meshattn._ir._tables import with_arrays_replaced
from meshattn._ir._watch import Watched

# The inclusive bounds of b, h, pq and pk.
Bounds: TypeAlias = Sequence[tuple[int, int]]
# Calls a function on stand-ins for these values.
_Caller: TypeAlias = Callable[[Callable[..., Any], Sequence[Scalar]], Scalar]

MAX_CASES = 1024
_LONG_LISTS = (
    f"lists, and NumPy arrays that the function itself makes, may have {MAX_CASES} entries in all,"
    " indexed by b, h or a value bounded with % or np.clip; a captured array has no such limits"
)
# The module that has each framework's stand-ins.
_FRAMEWORKS = {"torch": "meshattn._ir._torch_values", "jax": "meshattn._ir._jaxpr"}

# The integer that each index stands for in this run of the function. Until its NumPy arrays have
# been replaced, there is none.
_indices: ContextVar[dict[Scalar, int] | None] = ContextVar("indices", default=None)


class Indexed(TypeError):
    """A stand-in is the index of something that does not know it."""


class _Foreign(Exception):
    """A stand-in has reached the framework that this names."""


class StandIn:
    """For a value that depends on the function's arguments."""

    __slots__ = ()

    def _as_lazy(self) -> Lazy:
        raise NotImplementedError

    def _like(self, x: Lazy) -> Any:
        """One of the same library for x."""
        return wrap(x)


class _NumPyStandIn(NDArrayOperatorsMixin, StandIn):
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise _Foreign("torch")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method != "__call__" or keywords:
            raise TypeError(f"on traced values, call np.{ufunc.__name__} with its operands alone")
        if ufunc is np.divmod:
            return np.floor_divide(*inputs), np.remainder(*inputs)
        if ufunc is np.matmul:
            return wrap(_lazy.matmul(*map(as_lazy, inputs)))
        if ufunc not in _scalar.UFUNCS:
            _refuse(ufunc)
        return _pointwise(_scalar.UFUNCS[ufunc], *inputs)

    def __array_function__(
        self, function: Any, types: object, inputs: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        if function is np.where and len(inputs) == 3:
            return _pointwise(_scalar.where, *inputs)
        if function is np.clip:
            return _clip(*inputs, **{key.removeprefix("a_"): x for key, x in keywords.items()})
        if function is np.dot and all(len(as_lazy(x).shape) in (1, 2) for x in inputs):
            return np.matmul(*inputs, **keywords)
        if function in _REDUCTIONS:
            return _REDUCTIONS[function](*inputs, **keywords)
        return _refuse(function)

    def astype(self, dtype: Any) -> Any:
        if (wanted := np.dtype(dtype).name) in ("float16", "bfloat16"):
            raise TypeError(f"a traced value cannot become {wanted}; use float32, int64 or bool")
        return wrap(_lazy.pointwise(functools.partial(_scalar.cast, dtype=wanted), self._as_lazy()))

    def clip(self, min: object = None, max: object = None) -> Any:
        return _clip(self, min, max)

    def __getitem__(self, key: Any) -> Any:
        return index(self, key)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a traced value is neither true nor false; write where(c, x, y) for `if`, & | ~ for"
            " `and`, `or`, `not` and chained comparisons, each comparison in parentheses, and"
            " minimum and maximum for min and max, as in np.where and np.maximum"
        )

    def __float__(self) -> NoReturn:
        raise TypeError(
            "a traced value is not a Python number; use .astype or .to for int() and float(), and"
            " an array library's functions for those of math"
        )

    __int__ = __float__

    def __array__(self, *_: object, **__: object) -> NoReturn:
        # NumPy hides an error from `__index__`, and tries this next.
        raise Indexed(
            f"a traced value cannot become an array or be converted but by .astype; {_LONG_LISTS}"
        )


@rebind_in_place
class Traced(_NumPyStandIn):
    """A number in `score_mod` or `mask_mod`. It behaves as a NumPy array of no dimensions."""

    __slots__ = ("_scalar",)
    # Or Python would iterate by indexing.
    __iter__ = None

    def __init__(self, scalar: Scalar) -> None:
        self._scalar = scalar

    def _as_lazy(self) -> Lazy:
        return _lazy.full((), self._scalar)

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self._scalar)

    def __index__(self) -> int:
        x, fixed = self._scalar, _indices.get()
        if sys._getframe(1).f_globals.get("__name__", "").startswith("jax."):
            raise _Foreign("jax")
        if x.is_float or x.is_bool:
            raise TypeError(f"a table's index must be an integer, not {self.dtype}")
        if fixed is None or x.high - x.low >= MAX_CASES:
            raise Indexed(_LONG_LISTS)
        return fixed.setdefault(x, x.low)


def _reduction(reduce: Callable[[Lazy, Sequence[int]], Lazy]) -> Callable[..., Any]:
    def method(a: Any, axis: int | Sequence[int] | None = None) -> Any:
        rank = len((x := as_lazy(a)).shape)
        axes = range(rank) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, rank)
        return wrap(reduce(x, axes))

    return method


@rebind_in_place
class _Row(_NumPyStandIn):
    """One that has dimensions, such as `table[b]`."""

    def __init__(self, lazy: Lazy) -> None:
        self._lazy, self.shape, self.ndim = lazy, lazy.shape, len(lazy.shape)

    def _as_lazy(self) -> Lazy:
        return self._lazy

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in range(len(self)))

    @property
    def T(self) -> Any:
        return wrap(_lazy.transpose(self._lazy, range(self.ndim)[::-1]))

    sum = _reduction(_lazy.total)
    any = _reduction(_lazy.any_of)
    all = _reduction(_lazy.all_of)
    min = _reduction(_lazy.least)
    max = _reduction(_lazy.greatest)


_REDUCTIONS = {getattr(np, name): vars(_Row)[name] for name in ("sum", "any", "all", "min", "max")}


class _Table(np.ndarray[Any, Any]):
    """A view of an array that the function can reach. What is computed from it is one too."""

    # The array itself, for a view of all of it.
    whole: Any = None

    def __getitem__(self, key: Any) -> Any:
        if is_traced(key):
            return index(self, key)
        jax = sys.modules.get("jax")
        if jax and any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(key)):
            array, watch = np.asarray(self), _captures.current.get().watch
            return jax.numpy.asarray(watch.for_jax(array) if watch else array)[key]
        return super().__getitem__(key)

    def __array_function__(self, function: Any, types: Any, inputs: Any, keywords: Any) -> Any:
        result = super().__array_function__(function, types, inputs, keywords)
        return result.view(_Table) if type(result) is np.ndarray else result


class _WatchedTable(Watched, _Table):
    pass


def _as_table(array: Any) -> Any:
    captures = _captures.current.get()
    if any(array is each for each in captures.differentiated):
        return wrap(captures.read(array))
    table = captures.watch.view(array, _WatchedTable) if captures.watch else array.view(_Table)
    if isinstance(table, _Table):
        table.whole = array
    return table


def dtype_of(x: Scalar) -> np.dtype[Any]:
    return np.dtype(
        {"f64": "float64", "f32": "float32", "i1": "bool"}.get(x.expression.type, "int64")
    )


def is_traced(key: Any) -> bool:
    """Of an index, or of a tuple of them or of operands."""
    return any(isinstance(each, StandIn) for each in (key if type(key) is tuple else (key,)))


def index(array: Any, key: Any) -> Any:
    """`array[key]`, as in NumPy."""
    given = key if type(key) is tuple else (key,)
    parts = [as_lazy(x) if isinstance(x, StandIn) or _is_array(x) else x for x in given]
    result = _lazy.getitem(as_lazy(array), parts, as_numpy=True)
    return next(x for x in (*given, array) if isinstance(x, StandIn))._like(result)


def wrap(x: Lazy) -> Any:
    return _Row(x) if x.shape else Traced(x.at())


def _is_array(value: object) -> bool:
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def as_lazy(value: Any) -> Lazy:
    """An array is captured, and a number is compiled in."""
    if isinstance(value, StandIn):
        return value._as_lazy()
    if _is_array(value):
        whole = value.whole if isinstance(value, _Table) else None
        return _captures.current.get().read(value if whole is None else whole)
    return _lazy.full((), as_scalar(value))


def as_scalar(value: Any) -> Scalar:
    if type(value) is Traced:
        return value._scalar
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, (int, float)):
        return _scalar.literal(value)
    if isinstance(value, StandIn) or _is_array(value):
        if set((x := as_lazy(value)).shape) <= {1}:
            return _lazy.reshape(x, ()).at()
        raise TypeError(f"expected one number, not an array of shape {x.shape}")
    raise TypeError(f"expected one number, traced or constant, not {type(value).__name__}")


@functools.lru_cache(8192)
def _apply(function: Callable[..., Scalar], *operands: Scalar) -> Scalar:
    """Each call runs the user's function again, so that nothing is stale. This makes that quick."""
    return _scalar.as_numpy_does(function, *operands)


def _pointwise(function: Callable[..., Scalar], *inputs: Any) -> Any:
    if any(getattr(x, "shape", None) for x in inputs):
        return wrap(_lazy.pointwise(functools.partial(_apply, function), *map(as_lazy, inputs)))
    return Traced(_apply(function, *map(as_scalar, inputs)))


def _refuse(function: Any) -> NoReturn:
    names = (each.__name__ for each in (*_scalar.UFUNCS, *_REDUCTIONS))
    known = ", ".join(sorted(["clip", "dot", "matmul", "where", *names]))
    raise TypeError(f"np.{function.__name__} cannot be traced; these can: {known}")


def _clip(a: object, min: object = None, max: object = None) -> Any:
    a = a if min is None else _pointwise(_scalar.maximum, a, min)
    return a if max is None else _pointwise(_scalar.minimum, a, max)


@functools.lru_cache(256)
def arguments_of(name: str, bounds: Bounds) -> Sequence[Scalar]:
    """Those of the region `name`, which is "score_mod" or "mask_mod"."""
    arguments = [] if name == "mask_mod" else [Scalar(expression("%score", "f32"))]
    for argument, (low, high) in zip(("%b", "%h", "%pq", "%pk"), bounds, strict=True):
        arguments.append(Scalar(expression(argument, "i32"), low, max(low, high)))
    return arguments


def yielded(name: str, result: Scalar) -> Expression:
    is_mask = name == "mask_mod"
    if result.is_float if is_mask else result.is_bool:
        wanted, found = ("bool", "float") if is_mask else ("score", "bool")
        raise TypeError(f"it must return a {wanted}, not a {found}")
    return _scalar.convert(result, "i1" if is_mask else "f32")


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _call_numpy(function: Callable[..., Any], arguments: Sequence[Scalar]) -> Scalar:
    return as_scalar(function(*map(Traced, arguments)))


def _run(name: str, function: Any, arguments: Sequence[Scalar], call: _Caller) -> Expression:
    captures, runs = _captures.current.get(), 0
    count = len(captures.arrays)
    if not captures.differentiated and not captures.watch:
        with contextlib.suppress(Indexed), _setting(_indices, None):
            return yielded(name, call(function, arguments))
        del captures.arrays[count:]
    note = captures.watch.add if captures.watch else None
    function = with_arrays_replaced(function, _as_table, note)

    def run(fixed: dict[Scalar, int]) -> Expression:
        nonlocal runs
        with _setting(_indices, indices := dict(fixed)):
            result = call(function, arguments)
        if len(indices) > len(fixed):
            asked = list(indices)[len(fixed)]
            cases = [run(fixed | {asked: each}) for each in range(asked.low, asked.high + 1)]
            return switch(asked.expression, asked.low, cases)
        if (runs := runs + 1) > MAX_CASES:
            raise TypeError(_LONG_LISTS)
        return yielded(name, result)

    return run({})


def _suspects(error: Exception) -> tuple[list[str], bool]:
    """The frameworks that a function may be written for, and whether its error shows which."""
    if isinstance(error, _Foreign):
        return [error.args[0]], True
    frames = traceback.walk_tb(error.__traceback__)
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
    # JAX hides its frames, but names the type that it cannot take.
    if "jax" in packages or "type <class 'meshattn._ir._tracing." in str(error):
        return ["jax"], True
    if packages[-1] == "meshattn":
        return [], False
    loaded = [each for each in _FRAMEWORKS if each in sys.modules]
    if isinstance(error, AttributeError) and isinstance(error.obj, StandIn) and "torch" in loaded:
        is_shared = hasattr(np.ndarray, error.name or "")
        if hasattr(sys.modules["torch"].Tensor, error.name or "") and not is_shared:
            return ["torch"], True
    return loaded, False


def _run_as_written(name: str, function: Any, arguments: Sequence[Scalar]) -> Expression:
    captures = _captures.current.get()
    count = len(captures.arrays)

    def run_with(framework: str) -> Expression:
        del captures.arrays[count:]
        if captures.differentiated:
            raise TypeError(f"wrt names an array, so use NumPy's functions and not {framework}'s")
        call = importlib.import_module(_FRAMEWORKS[framework]).call
        result, first = _run(name, function, arguments, call), list(captures.arrays)

        def again() -> None:
            nonlocal result, first
            del captures.arrays[count:]
            result, first = _run(name, function, arguments, call), list(captures.arrays)

        if captures.watch and framework == "jax":
            captures.watch.again_with_jaxs(again)
            captures.arrays[:] = first
        return result

    # It may ask what its arguments are, which they could not notice.
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    if "torch" in sys.modules and ("Tensor" in names or "is_tensor" in names):
        return run_with("torch")
    try:
        return _run(name, function, arguments, _call_numpy)
    except Exception as error:
        failure = error
    frameworks, is_sure = _suspects(failure)
    for framework in frameworks:
        with contextlib.nullcontext() if is_sure else contextlib.suppress(Exception):
            return run_with(framework)
    raise failure


@contextlib.contextmanager
def naming_errors(name: str) -> Iterator[None]:
    try:
        yield
    except _Foreign:
        raise TypeError(f"{name}: one function cannot use both PyTorch and JAX") from None
    except (TypeError, AttributeError) as error:
        raise TypeError(f"{name}: {error}") from error
    except (IndexError, OverflowError) as error:
        raise ValueError(f"{name}: {error}") from error


def trace(name: str, function: Callable[..., object], bounds: Bounds, captures: Captures) -> str:
    """The text of the region `name`. Adds to `captures` what it reads."""
    _arguments.function(name, function)
    arguments = arguments_of(name, bounds)
    with naming_errors(name), _setting(_captures.current, captures):
        result = _run_as_written(name, function, arguments)
    return region([each.expression for each in arguments], result)
