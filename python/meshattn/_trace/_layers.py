"""A transformer's layers, on Tensors. Each computes in float32, and rounds its result once."""

import math
from typing import Any

import numpy as np

from meshattn._ir import _arguments, _elements
from meshattn._ir._arguments import FLOATS
from meshattn._ir._elements import INTEGERS, Element
from meshattn._ir._text import tensor_type
from meshattn._trace._array_ops import arange, float_type, greatest_number
from meshattn._trace._autodiff import stop_gradient
from meshattn._trace._tensor import Axis, Tensor, as_tensor, dtype_of, elementwise, emit, listed

_erf = _elements.on_floats("math.erf")


def _gelu(x: Any) -> Any:
    return 0.5 * x * (1 + _erf(x * math.sqrt(0.5)))


def _tanh_gelu(x: Any) -> Any:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _sigmoid(x: Any) -> Any:
    # Neither it nor its derivative overflows.
    small = np.exp(np.where(x < 0, x, -x))
    return np.where(x < 0, small, 1) / (1 + small)


def _silu(x: Any) -> Any:
    return x * _sigmoid(x)


def _relu(x: Any) -> Any:
    return np.where(x <= 0, 0, x)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """By the error function, or if `approximate` by tanh."""
    function = _tanh_gelu if _arguments.flag("approximate", approximate) else _gelu
    return elementwise(function, as_tensor("x", x))


def sigmoid(x: Tensor) -> Tensor:
    return elementwise(_sigmoid, as_tensor("x", x))


def silu(x: Tensor) -> Tensor:
    return elementwise(_silu, as_tensor("x", x))


def relu(x: Tensor) -> Tensor:
    return elementwise(_relu, as_tensor("x", x))


def _shifted_exp(x: Any, shift: Any) -> Any:
    return np.exp(x - shift)


def _finite(x: Any) -> Any:
    return np.where(np.isfinite(x), x, 0)


def _exponentials(x: Tensor, axis: Axis) -> tuple[Tensor, Tensor]:
    """The greatest along `axis`, and the sum of the exponentials of x less that."""
    # A NaN comes through the sum.
    shift = elementwise(_finite, greatest_number(stop_gradient(x), axis), dtype="float32")
    return shift, elementwise(_shifted_exp, x, shift).sum(axis, keepdims=True)


def _softmax(x: Any, shift: Any, share: Any) -> Any:
    return np.exp(x - shift) * share


def softmax(x: Tensor, axis: Axis = -1) -> Tensor:
    x = as_tensor("x", x)
    shift, total = _exponentials(x, axis)
    return elementwise(_softmax, x, shift, 1 / total, dtype=float_type(x))


def log_softmax(x: Tensor, axis: Axis = -1) -> Tensor:
    x = as_tensor("x", x)
    shift, total = _exponentials(x, axis)
    return elementwise(np.subtract, x - shift, np.log(total), dtype=float_type(x))


def logsumexp(x: Tensor, axis: Axis = -1, keepdims: bool = False) -> Tensor:
    x = as_tensor("x", x)
    shift, total = _exponentials(x, axis)
    result = elementwise(np.add, shift, np.log(total), dtype=float_type(x))
    if _arguments.flag("keepdims", keepdims):
        return result
    return result.squeeze(range(x.ndim) if axis is None else axis)


def _features(name: str, x: Any) -> Tensor:
    tensor = as_tensor(name, x, FLOATS)
    if not tensor.ndim:
        raise ValueError(f"{name} must have at least one dimension")
    return tensor


def _normalize(x: Tensor, centered: Tensor, eps: float, **affine: Any) -> Tensor:
    if _arguments.float32("eps", eps) < 0:
        raise ValueError(f"eps must not be negative, but is {eps}")
    result: Tensor = centered * (1 / np.sqrt((centered**2).mean(-1, keepdims=True) + float(eps)))
    for name, given in affine.items():
        if given is None:
            continue
        tensor = as_tensor(name, given)
        if tensor.shape != x.shape[x.ndim - tensor.ndim :]:
            raise ValueError(
                f"{name} must have the last dimensions of x, {x.shape}, but has {tensor.shape}"
            )
        result = result * tensor if name == "scale" else result + tensor
    return result.astype(dtype_of(x))


def layer_norm(
    x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Gives the last dimension a mean of 0 and a variance of 1, then scales and shifts it."""
    x = _features("x", x)
    wide = x.astype("float32")
    return _normalize(x, wide - wide.mean(-1, keepdims=True), eps, scale=scale, bias=bias)


def rms_norm(x: Tensor, scale: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Gives the last dimension a mean square of 1, then scales it."""
    x = _features("x", x)
    return _normalize(x, x.astype("float32"), eps, scale=scale)


def _rotate(x: Any, partner: Any, half: Any, cos: Any, sin: Any) -> Any:
    return x * cos + partner * np.where(half == 0, -sin, sin)


def rotary(x: Tensor, positions: Tensor | None = None, base: float = 10000) -> Tensor:
    """Turns features i and `i + D / 2` of `[B, S, H, D]` by `position * base ** (-2 * i / D)`.

    `positions` is `[B, S]` or `[S]`; by default it counts from 0.
    """
    x = as_tensor("x", x, FLOATS)
    if x.ndim != 4 or x.shape[3] % 2:
        raise ValueError(f"x must be [batch, tokens, heads, an even dim], but has shape {x.shape}")
    batch, tokens, heads, size = x.shape
    places = arange(tokens, "int32") if positions is None else as_tensor("positions", positions)
    if places.shape not in ((batch, tokens), (1, tokens), (tokens,)):
        raise ValueError(
            f"positions must be [batch, tokens], which is {x.shape[:2]}, but has shape"
            f" {places.shape}"
        )
    speeds = _arguments.positive("base", base) ** -(np.arange(0, size, 2) / max(size, 1))
    angles = places[..., None, None, None] * speeds
    # With the halves on a dimension of their own, the whole of it is one kernel.
    halves = x.reshape(batch, tokens, heads, 2, size // 2)
    operands = (
        halves,
        halves[..., ::-1, :],
        arange(2, "int32")[:, None],
        np.cos(angles),
        np.sin(angles),
    )
    return elementwise(_rotate, *operands, dtype=dtype_of(x)).reshape(x.shape)


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    """The table's row for each id. A negative id gives zeros, and one past the table NaN."""
    table, ids = _features("table", table), as_tensor("ids", ids, INTEGERS)
    if dtype_of(ids) == "int8":
        ids = ids.astype("int32")
    shape, dtype = ids.shape + table.shape[1:], dtype_of(table)
    names, types = listed([table, ids])
    text = f"attn.embed {names} : {types} -> {tensor_type(shape, dtype)}"
    return emit(text, shape, Element(dtype))


def _loss(shift: Any, total: Any, picked: Any, label: Any, classes: Any, counts: Any) -> Any:
    known = (label >= 0) & (label < classes)
    # As a factor, the NaN reaches the gradient too.
    factor = np.where(counts & ~known, math.nan, 1)
    return np.where(counts, (shift - picked + np.log(total)) * factor, 0)


def cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The loss in float32, with the classes on the last dimension.

    `reduction` is "mean", over the labels other than `ignore_index`, "sum" or "none". A label that
    is neither that nor a class has a loss and gradients of NaN.
    """
    logits, labels = _features("logits", logits), as_tensor("labels", labels, INTEGERS)
    _arguments.choice("reduction", reduction, ("mean", "sum", "none"))
    if labels.shape != logits.shape[:-1]:
        raise ValueError(f"labels must have shape {logits.shape[:-1]}, not {labels.shape}")
    classes, counts = logits.shape[-1], labels != _arguments.integer("ignore_index", ignore_index)
    shift, total = (each[..., 0] for each in _exponentials(logits, -1))
    is_label = arange(classes, "int32") == labels[..., None]
    picked = elementwise(np.where, is_label, logits, 0, dtype="float32").sum(-1)
    losses = elementwise(_loss, shift, total, picked, labels, classes, counts)
    if reduction == "mean":
        return elementwise(np.divide, losses.sum(), np.maximum(counts.sum(dtype="float32"), 1))
    return losses.sum() if reduction == "sum" else losses
