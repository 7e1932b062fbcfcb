"""Attention's optional arrays. `describe` reads their shapes and types, and `bind` their values."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from meshattn._ir import _arguments, _captures
from meshattn._ir._arguments import FLOATS, Array
from meshattn._ir._call import Tensor
from meshattn._ir._sizes import Size

_Q, _K = (tuple((name, d) for d in range(4)) for name in "qk")
_SCORES = _Q[0], _Q[2], _Q[1], _K[1]
# For each tensor of a call, the dimension of q or k with which each of its own goes.
FOLLOWS = {
    **dict.fromkeys(("q", "out"), _Q),
    **dict.fromkeys(("k", "v"), _K),
    "lse": _SCORES[:3],
    **dict.fromkeys(("q_positions", "q_segments"), _Q[:2]),
    **dict.fromkeys(("kv_positions", "kv_segments"), _K[:2]),
    "kv_lengths": _K[:1],
    **dict.fromkeys(("bias", "mask"), _SCORES),
    "key_indices": (*_Q[:2], _K[2], _Q[3]),
    **dict.fromkeys(("alibi_slopes", "sinks"), _Q[2:3]),
    "seed": (("seed", 0),),
}
INTEGERS = ("q_positions", "kv_positions", "q_segments", "kv_segments", "kv_lengths")
# Those that the host checks the range of, where it can.
RANGED = (*INTEGERS, "key_indices")
NAMES = (*RANGED, "bias", "mask", "alibi_slopes", "sinks")
MAX_POSITION = 2**30


def leaders(name: str, rank: int) -> Sequence[tuple[str, int]]:
    """As `FOLLOWS`, for any operand. A captured array follows only itself."""
    return [(name, d) for d in range(rank)] if _captures.is_capture(name) else FOLLOWS[name]


def as_array(name: str, value: Any) -> Array:
    if type(value) is np.ndarray:
        return value
    name = "a captured array" if _captures.is_capture(name) else name
    if type(value).__name__ == "BlockMask":
        raise TypeError(
            f"{name} must be an array, not FlexAttention's BlockMask; pass"
            " mask_mod=block_mask.mask_mod, and the tiles that it hides are skipped"
        )
    # What DLPack cannot give, such as a sharded array of JAX's, may still be fetched.
    with contextlib.suppress(TypeError):
        value = _arguments.imported(name, value)
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"{name} cannot be read as an array: {error}") from None


def describe(given: Mapping[str, Any], q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
    """The operands that follow v."""
    batch, queries, heads, _ = q.shape
    given = {
        name: value if hasattr(value, "dtype") else as_array(name, value)
        for name, value in given.items()
    }
    for one, other in ("q_segments", "kv_segments"), ("kv_segments", "q_segments"):
        if one in given and other not in given:
            raise ValueError(f"{one} needs {other}; for self-attention, pass one array as both")

    operands = []
    for group in "positions", "segments":
        sides = {f"q_{group}": q, f"kv_{group}": k}
        if given.keys().isdisjoint(sides):
            continue
        for name, side in sides.items():
            shape = side.shape[:2]
            if name in given:
                _check(name, given[name], "[batch, tokens]", shape, shape[1:], (1, shape[1]))
            operands.append(Tensor(name, shape, "int32", side.splits and side.splits[:2], 1, group))
    if (name := "kv_lengths") in given:
        _check(name, given[name], "[batch]", (batch,), ())
        operands.append(Tensor(name, (batch,), "int32", k.splits and k.splits[:1], group=name))
    for name in "bias", "mask":
        if name in given:
            shape = _broadcast_shape(name, given[name], (batch, heads, queries, k.shape[1]))
            operands.append(Tensor(name, shape, _element(name, given[name]), group=name))
    if (name := "key_indices") in given:
        operands.append(_lists(given[name], q, k))
    for name in "alibi_slopes", "sinks":
        if name in given:
            _check(name, given[name], "[heads]", (heads,))
            operands.append(Tensor(name, (heads,), "float32", group=name))
    return tuple(operands)


def with_heads(lists: Any) -> Any:
    """`key_indices` as `[batch, queries, heads, keys]`. What is only a shape stays as it is."""
    if not hasattr(lists, "dtype"):
        lists = as_array("key_indices", lists)
    return lists[:, :, None] if hasattr(lists, "__getitem__") and lists.ndim == 3 else lists


def _lists(value: Any, q: Tensor, k: Tensor) -> Tensor:
    name = "key_indices"
    given = _arguments.shape(name, value)
    if given[:-1] == q.shape[1:2]:
        raise ValueError(
            f"{name} must be [batch, queries, listed], but {given} has no batch dimension; pass"
            f" {name}[None]. In varlen_attention too the batch is 1, and an index counts all the"
            " packed keys"
        )
    shape = (*given[:2], 1, given[2]) if len(given) == 3 else given
    if shape[:-1] not in ((*q.shape[:2], 1), (*q.shape[:2], k.shape[2])):
        raise ValueError(
            f"{name} must be [batch, queries, listed] or [batch, queries, kv_heads, listed], which"
            f" starts with {(*q.shape[:2], k.shape[2])}, but has shape {given}"
        )
    splits = q.splits and (*q.splits[:2], (), ())
    if splits and k.splits and shape[2] != 1 and set(k.splits[2]).isdisjoint(sum(splits, ())):
        splits = *splits[:2], k.splits[2], ()
    return Tensor(name, shape, _element(name, value), splits, 1, name)


def describe_captures(given: Mapping[str, Any], wide: bool) -> tuple[Tensor, ...]:
    """Every device has all of each."""
    return tuple(
        Tensor(
            name,
            _arguments.shape(name, x),
            _captures.element(_arguments.dtype(name, x), wide),
            group="captures",
        )
        for name, x in given.items()
        if _captures.is_capture(name)
    )


def _check(name: str, value: Any, layout: str, *shapes: tuple[int, ...]) -> None:
    _element(name, value)
    if (shape := _arguments.shape(name, value)) not in shapes:
        raise ValueError(f"{name} must be {layout}, which is {shapes[0]}, but has shape {shape}")


def _element(name: str, value: Any) -> str:
    """The type in which the program takes it."""
    found = _arguments.dtype(name, value)
    integers = found.startswith(("int", "uint"))
    if name == "mask":
        if found != "bool":
            raise TypeError(f"mask must be of type bool, not {found}; pass what is added as bias")
        return found
    if name in RANGED:
        # NumPy makes floats of an empty list.
        if not integers and 0 not in _arguments.shape(name, value):
            raise TypeError(f"{name} must be of an integer type, not {found}")
        return "int32"
    if not integers and "float" not in found:
        raise TypeError(f"{name} must be of a float or integer type, not {found}")
    return found if found in FLOATS else "float32"


def _broadcast_shape(name: str, value: Any, scores: tuple[int, ...]) -> tuple[int, ...]:
    given = _arguments.shape(name, value)
    shape = (1,) * (4 - len(given)) + given
    if len(shape) > 4 or any(n not in (1, full) for n, full in zip(shape, scores, strict=True)):
        raise ValueError(
            f"{name} must broadcast to [batch, heads, queries, keys], which is {scores}, but has"
            f" shape {given}"
        )
    if not isinstance(value, np.ndarray):
        return shape
    # What the caller has broadcast is not expanded either.
    strides = (0,) * (4 - value.ndim) + value.strides
    return tuple(n if stride else min(n, 1) for n, stride in zip(shape, strides, strict=True))


def bind(given: Mapping[str, Array], operands: Sequence[Tensor], keys: Size) -> list[Array]:
    """An array for each of the operands that `describe` gave."""
    given = {**given, **narrow(given, keys)}

    def bind_one(operand: Tensor) -> Array:
        if (value := given.get(operand.name)) is None:
            positions = np.arange(operand.shape[1], dtype=np.int32)
            if operand.name == "q_positions":
                lengths = np.asarray(given.get("kv_lengths", keys), np.int32)
                positions = positions - len(positions) + lengths[..., None]
            return positions
        if operand.group == "captures":
            return as_array(operand.name, value).astype(
                _arguments.numpy_dtype(operand.dtype), copy=False
            )
        value = value[(None,) * (len(operand.shape) - value.ndim)]
        if value.shape != operand.shape:
            value = value[tuple(map(slice, operand.shape))]
        if value.dtype == (dtype := _arguments.numpy_dtype(operand.dtype)):
            return value
        with np.errstate(over="ignore"):
            return value.astype(dtype)

    arrays = ((bind_one(operand), operand.shape) for operand in operands)
    return [x if x.shape == shape else np.broadcast_to(x, shape) for x, shape in arrays]


def narrow(
    given: Mapping[str, Array], keys: Size, held: Callable[[int], Array] = np.arange
) -> dict[str, Array]:
    """Those of `RANGED`, as int32. Padding may hold anything: what is out of range becomes 0.

    `held` gives the indices of the keys that the arrays have.
    """
    ranges = {
        "lengths": (0, keys if isinstance(keys, int) else 2**31 - 1),
        "segments": (-(2**31), 2**31 - 1),
        "positions": (-MAX_POSITION, MAX_POSITION),
        "indices": (-1, keys - 1 if isinstance(keys, int) else 2**31 - 1),
    }
    narrowed = {}
    for name in filter(given.__contains__, reversed(RANGED)):
        values, (side, kind) = given[name], name.split("_")
        low, high = ranges[kind]
        can_pass = values.size and not (kind == "segments" and values.dtype == np.int32)
        if can_pass and not low <= int(values.min()) <= int(values.max()) <= high:
            wrong = outside = (values < low) | (values > high)
            if kind == "positions" and f"{side}_segments" in given:
                wrong = wrong & (given[f"{side}_segments"] >= 0)
            if kind == "indices" and "q_segments" in given:
                wrong = wrong & (given["q_segments"][..., None, None] >= 0)
            if kind != "lengths" and side == "kv" and "kv_lengths" in given:
                wrong = wrong & (held(keys) < given["kv_lengths"][..., None])
            if wrong.any():
                example = np.broadcast_to(values, wrong.shape)[wrong][0]
                raise ValueError(f"{name} must lie within [{low}, {high}], but holds {example}")
            values = np.where(outside, min(0, high), values)
        narrowed[name] = values.astype(np.int32, copy=False)
    return narrowed
