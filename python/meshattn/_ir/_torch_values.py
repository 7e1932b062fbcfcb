"""PyTorch's stand-ins: tensors with no memory, whose ATen ops are translated as they run.

Each call runs the user's function again, so that nothing is stale. That is quick, because a
stand-in never changes, and what a function gives for the same arguments is kept.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_free_unbacked_symbols
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from meshattn._ir import _arguments, _aten, _captures, _lazy, _scalar, _tracing
from meshattn._ir._lazy import Lazy
from meshattn._ir._scalar import Scalar
from meshattn._ir._sizes import rebind_in_place
from meshattn._ir._tracing import StandIn, Traced
from meshattn._ir._watch import Watch

_MAX_KEPT = 16384
_kept: dict[Hashable, Any] = {}
_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
_CPU = torch.device("cpu")
_CLAMPS = {torch.clamp, torch.clip, Tensor.clamp, Tensor.clip}
# Where the stand-ins claim to be, for a function that makes tensors beside them.
device = ContextVar("device", default=_CPU)


class _Capture(NamedTuple):
    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    wide: bool


@rebind_in_place
class Value(Tensor, StandIn):
    lazy: Lazy
    # Tells it from the others, as `==` cannot.
    key: object

    def __new__(cls, lazy: Lazy, dtype: torch.dtype) -> "Value":
        with _unobserved():
            self: Value = Tensor._make_wrapper_subclass(cls, lazy.shape, dtype=dtype, device=_CPU)
        self.lazy, self.key = lazy, object() if lazy.shape else (lazy.at(), dtype)
        return self

    def __init__(self, *_: object) -> None:
        pass

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        return _call(function, arguments, keywords or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: object, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        with _unobserved():
            return _translate(op, arguments, keywords or {})

    def _as_lazy(self) -> Lazy:
        return self.lazy

    def _like(self, x: Lazy) -> "Value":
        first = x.at(*[_scalar.literal(0)] * len(x.shape))
        return Value(x, getattr(torch, _tracing.dtype_of(first).name))

    def _as_numpy(self) -> Any:
        return _tracing.wrap(self.lazy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        found = self._as_numpy().__array_ufunc__(ufunc, method, *inputs, **keywords)
        return self._like(found._as_lazy()) if isinstance(found, StandIn) else found

    def __array_function__(self, *call: Any) -> Any:
        return self._like(self._as_numpy().__array_function__(*call)._as_lazy())

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __index__(self) -> int:
        return operator.index(self._as_numpy())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<traced tensor of shape {self.lazy.shape}>"

    __array__ = Traced.__array__
    __bool__ = Traced.__bool__
    __int__ = __float__ = item = tolist = Traced.__float__
    __matmul__ = Tensor.__matmul__
    __hash__ = Tensor.__hash__


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """No compiler, transform or mode may take these ops for the model's."""
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch._C._ExcludeDispatchKeyGuard(
            torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
        ),
        torch.inference_mode(False),
    ):
        yield


def _capture(x: Any, indexed: Sequence[bool] = ()) -> _Capture:
    """Nothing depends on the size of a dimension that is `indexed` by a traced value."""
    captures = _captures.current.get()
    free = (*indexed, *[False] * x.ndim)
    shape = tuple([2 if is_free else int(n) for n, is_free in zip(x.shape, free, strict=False)])
    dtype = x.dtype if isinstance(x, Tensor) else getattr(torch, _arguments.dtype_name(x.dtype))
    return _Capture(captures.number(x), shape, dtype, captures.wide)


def _plain(x: Any) -> Any:
    """An argument, with nothing in it that belongs to one call."""
    if type(x) in (Value, _Capture, int, float, bool):
        return x
    if isinstance(x, _SYMBOLS):
        if not has_free_unbacked_symbols(x):
            return guard_scalar(x)
        dtype = torch.int64, torch.float32, torch.bool
        x = torch.full((), x, dtype=dtype[_SYMBOLS.index(type(x))])
    if isinstance(x, StandIn):
        return _argument(_scalar.literal(0))._like(x._as_lazy())
    if isinstance(x, (Tensor, np.ndarray)):
        return _capture(x)
    if isinstance(x, (tuple, list)):
        return (list if isinstance(x, list) else tuple)(map(_plain, x))
    if type(x) is slice:
        return slice(*(None if n is None else operator.index(n) for n in (x.start, x.stop, x.step)))
    return x.item() if isinstance(x, np.generic) else x


def _key(x: Any) -> Any:
    if type(x) is Value:
        return x.key
    if type(x) in (tuple, list):
        return type(x), *map(_key, x)
    # The text tells 0.0 from -0.0.
    return type(x), repr(x) if type(x) in (float, slice) else x


def _with_stand_ins(x: Any) -> Any:
    if type(x) is _Capture:
        return Value(_captures.operand(*x), x.dtype)
    return type(x)(map(_with_stand_ins, x)) if type(x) in (tuple, list) else x


def _call(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if function is Tensor.__getitem__:
        function, (x, key) = _getitem, arguments
        key = key if type(key) is tuple else (key,)
        if type(x) is not Value and not any(each is None or each is ... for each in key):
            x = _capture(x, [type(each) is Value for each in key])
        arguments = x, key
    elif function in _CLAMPS:
        function = _clamp
    elif function == Tensor.device.__get__:
        return device.get()
    arguments, named = _plain(tuple(arguments)), _plain(tuple(keywords.values()))
    key = function, _key(arguments), *keywords, _key(named)
    if (found := _kept.get(key, _kept)) is not _kept:
        return found
    with _unobserved():
        keywords = dict(zip(keywords, _with_stand_ins(named), strict=True))
        result = function(*_with_stand_ins(arguments), **keywords)
    if type(result) is not list and _is_pytorchs(function):
        if len(_kept) >= _MAX_KEPT:
            _kept.clear()
        _kept[key] = result
    return result


def _is_pytorchs(function: Any) -> bool:
    """What another library's gives may depend on more than its arguments."""
    module = getattr(function, "__module__", None) or "torch"
    if module.startswith("torch._ops."):
        return module == "torch._ops.aten"
    return module.partition(".")[0] in ("torch", "meshattn")


def _getitem(x: Value, key: Sequence[Any]) -> Value:
    """PyTorch's own asks a tensor of no dimensions for its value."""
    return Value(_lazy.getitem(x.lazy, [i.lazy if type(i) is Value else i for i in key]), x.dtype)


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    """Likewise, if the other bound is a number."""
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        min, max = (x if x is None else torch.as_tensor(x) for x in (min, max))
    return torch.clamp(input, min, max)


def _as_lazy(x: Tensor) -> Lazy:
    """A tensor that is no stand-in here is a constant that an op has made."""
    if type(x) is Value:
        return x.lazy
    values = _lazy.constants(x.tolist())
    return _cast(values, x.dtype) if x.is_floating_point() else values


def _cast(x: Lazy, dtype: torch.dtype) -> Lazy:
    return _lazy.pointwise(functools.partial(_scalar.cast, dtype=_arguments.dtype_name(dtype)), x)


def _working_type(given: Sequence[Any], result: torch.dtype) -> torch.dtype | None:
    """The float to which an elementwise op takes its operands, if a float64 is involved."""
    floats = [x for x in given if isinstance(x, Tensor) and x.is_floating_point()]
    if result != torch.float64 and all(x.dtype != torch.float64 for x in floats):
        return None
    if result.is_floating_point:
        return result
    # A tensor that has dimensions outranks one that has none.
    deciding = [x for x in floats if x.ndim] or floats
    return functools.reduce(torch.promote_types, (x.dtype for x in deciding))


def _translate(op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    elementwise, structural = _aten.find(_aten.ELEMENTWISE, op), _aten.find(_aten.STRUCTURAL, op)
    if not elementwise and not structural:
        if op is torch.ops.aten._local_scalar_dense.default:
            Traced.__float__(arguments[0])
        try:
            return _aten.decompose(op, *arguments, **keywords)
        except _aten.Unknown:
            raise _aten.Unknown(op) from None
    keywords = {name: x for name, x in keywords.items() if name != "device"}
    call = arguments, keywords
    empty = tree_map_only(
        Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), call
    )
    like = op(*empty[0], **empty[1])
    working = _working_type([*arguments, *keywords.values()], like.dtype)
    arguments, keywords = tree_map_only(Tensor, _as_lazy, call)
    if structural:
        found = structural(tuple(like.shape), *arguments, **keywords)
    else:
        found = _elementwise(elementwise, arguments, keywords, working)
    return Value(_cast(found, like.dtype), like.dtype)


def _elementwise(
    function: Any, arguments: Sequence[Any], keywords: dict[str, Any], working: torch.dtype | None
) -> Lazy:
    given = [*arguments, *keywords.values()]
    given = [_lazy.constants(x) if isinstance(x, (int, float)) else x for x in given]

    def promoted(x: Scalar) -> Scalar:
        # A bool may be a condition, and a whole number a count of decimals.
        stays = working is None or x.is_bool or isinstance(x.number, int)
        return x if stays else _scalar.cast(x, _arguments.dtype_name(working))

    def apply(*elements: Scalar) -> Scalar:
        rest = map(promoted, elements)
        own = [next(rest) if isinstance(x, Lazy) else x for x in given]
        named = zip(keywords, own[len(arguments) :], strict=True)
        result: Scalar = function(*own[: len(arguments)], **dict(named))
        return result

    return _lazy.pointwise(apply, *(x for x in given if isinstance(x, Lazy)))


@functools.lru_cache(256)
def _argument(x: Scalar) -> Value:
    return Value(_lazy.full((), x), torch.float32 if x.is_float else torch.int64)


def stand_ins(arguments: Sequence[Scalar]) -> list[Value]:
    return list(map(_argument, arguments))


class _Watching(TorchFunctionMode):
    """Tells a jit of the tensors that a function computes from without its arguments."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(
        self, function: Any, types: object, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        result = function(*arguments, **(keywords or {}))
        given = tree_leaves((arguments, keywords))
        is_layout = getattr(function, "__name__", "") in ("__get__", "__len__", "dim", "size")
        if not is_layout and not _tracing.is_traced(tuple(given)):
            view = result.untyped_storage() if type(result) is Tensor else None
            for x in given:
                if isinstance(x, Tensor) and x.untyped_storage() is not view:
                    self._watch.note_use(x, "torch")
        return result


def call(function: Callable[..., Any], arguments: Sequence[Scalar]) -> Scalar:
    watch, given = _captures.current.get().watch, stand_ins(arguments)
    try:
        with _Watching(watch) if watch else contextlib.nullcontext():
            result = function(*given)
        return _tracing.as_scalar(result)
    except RuntimeError as error:
        # As PyTorch reports a wrong type or shape.
        raise TypeError(str(error)) from error
