"""What each of JAX's primitives computes, and the translation of a function that uses them.

What does not depend on the function's arguments runs in JAX, and is captured.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from meshattn._ir import _captures, _lazy, _scalar, _tracing
from meshattn._ir._lazy import Lazy
from meshattn._ir._scalar import UFUNCS, Scalar, literal

_add, _multiply, _less = UFUNCS[np.add], UFUNCS[np.multiply], UFUNCS[np.less]
_LIKE_NUMPY = """
    add add_any=add sub=subtract mul=multiply neg=negative abs=absolute sign min=minimum max=maximum
    lt=less le=less_equal gt=greater ge=greater_equal eq=equal ne=not_equal and=bitwise_and
    or=bitwise_or xor=bitwise_xor not=invert shift_left=left_shift pow=power square floor ceil
    shift_right_arithmetic=right_shift is_finite=isfinite exp exp2 log sqrt tanh sin cos
"""
# The parameter that has the body, for those that only call one.
_CALLS = {
    **dict.fromkeys(("jit", "pjit", "checkpoint", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
_IDENTITIES = "convert_element_type", "copy", "pvary", "pcast", "mesh_cast", "reshard", "name"


def _divide(a: Scalar, b: Scalar) -> Scalar:
    return UFUNCS[np.divide](a, b) if a.is_float else _scalar.truncated_quotient(a, b)


def _select(which: Scalar, *cases: Scalar) -> Scalar:
    result = cases[0]
    for number, case in enumerate(cases[1:]):
        result = _scalar.where(
            which if which.is_bool else _less(literal(number), which), case, result
        )
    return result


def _stop_gradient(x: Scalar) -> Scalar:
    if x.is_float:
        raise TypeError("stop_gradient cannot be traced; apply it before an array is indexed")
    return x


ELEMENTWISE: dict[str, Callable[..., Scalar]] = {
    **{x.split("=")[0]: UFUNCS[getattr(np, x.split("=")[-1])] for x in _LIKE_NUMPY.split()},
    **_scalar.SHARED,
    **dict.fromkeys(_IDENTITIES, lambda x: x),
    "div": _divide,
    "rem": _scalar.truncated_remainder,
    "logistic": _scalar.sigmoid,
    "clamp": lambda low, x, high: _scalar.minimum(_scalar.maximum(x, low), high),
    "select_n": _select,
    "stop_gradient": _stop_gradient,
}


def _logical_shift(out: Any, x: Lazy, count: Lazy) -> Lazy:
    bits = _lazy.pointwise(
        functools.partial(_scalar.cast, dtype=f"uint{8 * out.dtype.itemsize}"), x
    )
    return _lazy.pointwise(UFUNCS[np.right_shift], bits, count)


def _slice(_: Any, x: Lazy, start_indices: Any, limit_indices: Any, strides: Any) -> Lazy:
    steps = strides or [1] * len(x.shape)
    return _lazy.getitem(x, list(map(slice, start_indices, limit_indices, steps)))


def _start(index: Scalar, size: int) -> Scalar:
    """jax.numpy has counted a negative index from the end. To undo that leaves out the size."""
    if index.expression.op == "arith.select":
        own = _scalar.Scalar(index.expression.operands[2], -(2**31), 2**31 - 1)
        test, moved = index.expression.operands[:2]
        while moved.op == "arith.trunci":
            moved = moved.operands[0]
        terms = tuple(_scalar.convert(x, moved.type) for x in (own, literal(size)))
        is_wrapped = moved.op == "arith.addi" and moved.operands == terms
        if (
            is_wrapped
            and own.expression.type == "i32"
            and test is _less(own, literal(0)).expression
        ):
            return own
    return index if index.low >= 0 else _scalar.maximum(index, literal(0))


def _window(x: Lazy, axis: int, start: Scalar, size: int) -> Lazy:
    if size == x.shape[axis]:
        return x
    if size == 1:
        one = _lazy.full((), _start(start, x.shape[axis]))
        return _lazy.getitem(x, [*[slice(None)] * axis, one, None])
    start = _scalar.minimum(_scalar.maximum(start, literal(0)), literal(x.shape[axis] - size))
    return _lazy.shifted(x, axis, start, size)


def _dynamic_slice(_: Any, x: Lazy, *starts: Lazy, slice_sizes: Sequence[int]) -> Lazy:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        x = _window(x, axis, start.at(), size)
    return x


def _gather(
    out: Any, x: Lazy, starts: Lazy, *, dimension_numbers: Any, slice_sizes: Any, **others: Any
) -> Lazy:
    numbers = dimension_numbers
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [d for d in range(len(x.shape)) if d not in dropped]

    def rule(*index: Scalar) -> Scalar:
        batch = [i for d, i in enumerate(index) if d not in numbers.offset_dims]
        place = dict(zip(kept, (index[d] for d in numbers.offset_dims), strict=True))
        pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
        place |= {d: batch[its] for d, its in pairs}
        window, inside = x, literal(True)
        for axis, size in enumerate(slice_sizes):
            start = literal(0)
            if axis in numbers.start_index_map:
                start = starts.at(*batch, literal(numbers.start_index_map.index(axis)))
                fits = _multiply(
                    _less(literal(-1), start), _less(start, literal(x.shape[axis] - size + 1))
                )
                inside = _multiply(inside, fits)
            if axis not in numbers.operand_batching_dims:
                window = _window(window, axis, start, size)
        value = window.at(*(place.get(d, literal(0)) for d in range(len(x.shape))))
        if others["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
            return value
        return _scalar.where(inside, value, literal(np.asarray(others["fill_value"]).item()))

    return Lazy(out.shape, rule)


def _dot(out: Any, a: Lazy, b: Lazy, *, dimension_numbers: Any, **_: Any) -> Lazy:
    summed, batch = dimension_numbers
    rank, free = len(out.shape), iter(range(len(batch[0]), len(out.shape)))
    shape = (*out.shape, *(a.shape[d] for d in summed[0]))
    factors = []
    for x, own_summed, own_batch in zip((a, b), summed, batch, strict=True):
        places = {d: n for n, d in enumerate(own_batch)}
        places |= {d: n for n, d in enumerate(own_summed, rank)}
        axes = [places[d] if d in places else next(free) for d in range(len(x.shape))]
        factors.append(_lazy.spread(x, shape, axes))
    return _lazy.total(_lazy.pointwise(_multiply, *factors), range(rank, len(shape)))


def _reshape(out: Any, x: Lazy, **parameters: Any) -> Lazy:
    if "new_sizes" in parameters and parameters["dimensions"] is not None:
        x = _lazy.transpose(x, parameters["dimensions"])
    return _lazy.reshape(x, out.shape)


def _reduction(reduce: Callable[[Lazy, Sequence[int]], Lazy]) -> Callable[..., Lazy]:
    return lambda _, x, axes, **__: reduce(x, axes)


def _bitwise(ufunc: np.ufunc, empty: int) -> Callable[..., Lazy]:
    return _reduction(lambda x, axes: _lazy.reduce(UFUNCS[ufunc], x, axes, empty))


# Functions of the result's type, Lazy arrays and the primitive's parameters.
STRUCTURAL: dict[str, Callable[..., Lazy]] = {
    "integer_pow": lambda _, x, y: _lazy.pointwise(UFUNCS[np.power], x, _lazy.constants(y)),
    "round": lambda _, x, rounding_method: _lazy.pointwise(
        _scalar.of_math("roundeven" if rounding_method else "round"), x
    ),
    "shift_right_logical": _logical_shift,
    "broadcast_in_dim": lambda out, x, broadcast_dimensions, **_: _lazy.spread(
        x, out.shape, broadcast_dimensions
    ),
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": lambda _, x, permutation: _lazy.transpose(x, permutation),
    "concatenate": lambda _, *parts, dimension: _lazy.concatenate(parts, dimension),
    "stack": lambda _, *parts, axis: _lazy.concatenate(
        [_lazy.getitem(x, [*[slice(None)] * axis, None]) for x in parts], axis
    ),
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "dot_general": _dot,
    "rev": lambda _, x, dimensions: _lazy.flip(x, dimensions),
    "argmax": _reduction(_lazy.argmax),
    "reduce_sum": _reduction(_lazy.total),
    "reduce_prod": _reduction(_lazy.product),
    "reduce_min": _reduction(_lazy.least),
    "reduce_max": _reduction(_lazy.greatest),
    "reduce_or": _bitwise(np.bitwise_or, 0),
    "reduce_and": _bitwise(np.bitwise_and, -1),
}


def _as_lazy(x: Any) -> Lazy:
    return x if isinstance(x, Lazy) else _captures.current.get().read(x)


def _apply(equation: Any, inputs: Sequence[Any]) -> list[Any]:
    name, parameters = equation.primitive.name, equation.params
    is_traced = any(isinstance(x, Lazy) for x in inputs)
    is_constant = inputs and all(isinstance(x, _Number) for x in inputs)
    if name in _CALLS and is_traced:
        body = parameters[_CALLS[name]]
        return _evaluate(getattr(body, "jaxpr", body), getattr(body, "consts", ()), inputs)
    known = name in ELEMENTWISE or name in STRUCTURAL
    if not is_traced and not (is_constant and known and name != "stop_gradient"):
        return _bind(equation, [x.value if isinstance(x, _Number) else x for x in inputs])
    if not known:
        raise TypeError(f"JAX's primitive {name} cannot be traced")
    out = equation.outvars[0].aval
    if not is_traced:
        with jax.ensure_compile_time_eval():
            (value,) = _bind(equation, [x.value for x in inputs])
        return [value if out.shape or isinstance(value, jax.core.Tracer) else _Number(value)]
    operands = [_lazy.constants(x.value) if isinstance(x, _Number) else _as_lazy(x) for x in inputs]
    for number, variable in enumerate(equation.invars):
        if variable.aval.dtype == np.float64:
            operands[number] = _lazy.pointwise(_scalar.as_double, operands[number])
    if name in ELEMENTWISE:
        found = _lazy.pointwise(ELEMENTWISE[name], *operands)
    else:
        found = STRUCTURAL[name](out, *operands, **parameters)
    return [_lazy.pointwise(functools.partial(_scalar.cast, dtype=out.dtype.name), found)]


def _bind(equation: Any, inputs: Sequence[Any]) -> list[Any]:
    parameters = equation.primitive.get_bind_params(equation.params)
    with equation.ctx.manager:
        results = equation.primitive.bind(*inputs, **parameters)
    return list(results) if equation.primitive.multiple_results else [results]


class _Number:
    """One that is compiled in."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _evaluate(jaxpr: Any, constants: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

    def read(x: Any) -> Any:
        if not isinstance(x, Literal):
            return values[x]
        return x.val if np.shape(x.val) or isinstance(x.val, jax.Array) else _Number(x.val)

    for equation in jaxpr.eqns:
        results = _apply(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def call(function: Callable[..., Any], arguments: Sequence[Scalar]) -> Scalar:
    types = [np.zeros((), np.float32 if x.is_float else np.int32) for x in arguments]
    try:
        # JAX would remember what the function itself gave, whatever has changed since.
        closed = jax.make_jaxpr(lambda *given: jax.numpy.asarray(function(*given)))(*types)
    except jax.errors.TracerArrayConversionError as error:
        raise _tracing.Indexed(str(error)) from error
    (result,) = _evaluate(closed.jaxpr, closed.consts, [_lazy.full((), x) for x in arguments])
    result = _lazy.constants(result.value) if isinstance(result, _Number) else _as_lazy(result)
    return _tracing.as_scalar(_tracing.wrap(result))
