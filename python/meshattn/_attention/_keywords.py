"""Attention's keywords, and the program that they describe.

A keyword is a field of `Keywords`, and then either an array that `_operands` knows or a parameter
of `describe`.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypedDict

import numpy as np

from meshattn._attention import _operands
from meshattn._attention._layout import Layout, balanced
from meshattn._ir import _arguments
from meshattn._ir._arguments import Array, Shaped
from meshattn._ir._call import Call, Op, Tensor
from meshattn._ir._captures import Captures
from meshattn._ir._mesh import (
    Links,
    Mesh,
    Spec,
    Splits,
    check_budget,
    check_links,
    check_mesh,
    check_spec,
)
from meshattn._ir._sizes import Dim
from meshattn._ir._tracing import Bounds, trace
from meshattn._native import kind_of
from meshattn._runtime._recent import Kinds
from meshattn._runtime._sessions import choose_target

ArrayLike: TypeAlias = Shaped | Sequence[Any] | float
ScoreMod: TypeAlias = Callable[[Any, Any, Any, Any, Any], object]
MaskMod: TypeAlias = Callable[[Any, Any, Any, Any], object]

USUAL_TOKENS = 2**24
ORDERS = ("auto", "contiguous", "zigzag", "striped", "balanced")
STRATEGIES = ("auto", "all_gather", "ring", "ulysses", "hybrid", "split_kv", "fetch")
_calls = Kinds[Call]()


class Keywords(TypedDict, total=False):
    mesh: Mesh | None
    q_spec: Spec | None
    kv_spec: Spec | None
    order: str | Layout
    strategy: str
    links: Links | None
    memory_budget: float | None
    causal: bool
    window: Sequence[int | None] | None
    scale: float | None
    softcap: float | None
    q_positions: ArrayLike | None
    kv_positions: ArrayLike | None
    q_segments: ArrayLike | None
    kv_segments: ArrayLike | None
    kv_lengths: ArrayLike | None
    bias: ArrayLike | None
    mask: ArrayLike | None
    key_indices: ArrayLike | None
    alibi_slopes: ArrayLike | None
    sinks: ArrayLike | None
    score_mod: ScoreMod | None
    mask_mod: MaskMod | None
    dropout: float
    seed: int | Shaped | None
    deterministic: bool
    target: str | None
    emulate: bool


def separate(keywords: Keywords) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords that are not arrays, and the arrays that are given."""
    others: dict[str, Any] = dict(keywords)
    if others.get("seed") is None:
        others.pop("seed", None)
        if "dropout" in others and _check_dropout(others["dropout"]):
            raise TypeError(
                "dropout needs a seed, since there is no generator to draw one from; pass another"
                " seed for each layer and step"
            )
    if others.get("key_indices") is not None:
        others["key_indices"] = _operands.with_heads(others["key_indices"])
    names = [name for name in others if name in _operands.NAMES]
    return others, {name: value for name in names if (value := others.pop(name)) is not None}


def describe(
    function: str,
    q: Shaped,
    k: Shaped,
    v: Shaped,
    given: dict[str, Any],
    captures: Captures | None = None,
    /,
    *,
    mesh: Mesh | None = None,
    q_spec: Spec | None = None,
    kv_spec: Spec | None = None,
    order: str | Layout = "auto",
    strategy: str = "auto",
    links: Links | None = None,
    memory_budget: float | None = None,
    causal: bool = False,
    window: Sequence[int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    dropout: float = 0,
    seed: int = 0,
    deterministic: bool = False,
    return_lse: bool = False,
    target: str | None = None,
    emulate: bool = False,
    **unknown: Any,
) -> tuple[Call, str, bool]:
    """Checks every argument. Returns the program, its target and whether that is emulated.

    The arrays that the functions capture are added to `given`.
    """
    if unknown:
        raise TypeError(f"{function}() got an unexpected keyword argument {next(iter(unknown))!r}")
    check_mesh(mesh)
    q_splits = check_spec("q_spec", q_spec, mesh, rank=4)
    kv_splits = q_splits if kv_spec is None else check_spec("kv_spec", kv_spec, mesh, rank=4)
    operands = _check_tokens(q, k, v, q_splits, kv_splits)
    if given:
        operands += _operands.describe(given, *operands[:2])
    batch, queries, heads, _ = operands[0].shape
    traced: tuple[tuple[str, str], ...] = ()
    if score_mod is not None or mask_mod is not None:
        positioned = any(operand.group == "positions" for operand in operands)
        bounds = bounds_of((batch, heads, queries, operands[1].shape[1]), positioned)
        traced = trace_functions(bounds, captures := captures or Captures(), score_mod, mask_mod)
        given |= captures.by_name()
    operands += _operands.describe_captures(given, captures is None or captures.wide)
    rate = _check_dropout(dropout)
    if not 0 <= _arguments.integer("seed", seed) < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, but is {seed}")
    if rate:
        operands += (Tensor("seed", (2,), "int32", group="seed"),)
    attributes = (
        ("causal", _arguments.flag("causal", causal)),
        ("window", None if window is None else _check_window(window)),
        ("scale", None if scale is None else _arguments.float32("scale", scale)),
        ("softcap", None if softcap is None else _arguments.positive("softcap", softcap)),
        ("dropout", rate or None),
        ("deterministic", _arguments.flag("deterministic", deterministic)),
        ("strategy", _arguments.choice("strategy", strategy, STRATEGIES)),
    )

    out_shape = batch, queries, heads, operands[2].shape[3]
    lse_splits = q_splits and (q_splits[0], q_splits[2], q_splits[1])
    results = (
        Tensor("out", out_shape, operands[0].dtype, q_splits, token_dimension=1),
        Tensor("lse", (batch, heads, queries), "float32", lse_splits, token_dimension=2),
    )
    call = Call(
        (Op("attn.attention", operands, attributes, results, traced),),
        results if _arguments.flag("return_lse", return_lse) else results[:1],
        mesh,
        "balanced" if isinstance(order, Layout) else _arguments.choice("order", order, ORDERS),
        () if links is None else check_links(links, mesh),
        None if memory_budget is None else check_budget(memory_budget),
    )
    if call.order == "balanced":
        call = balanced(call)
    return call, choose_target(target, emulate), bool(emulate)


def describe_again(
    function: str, q: Any, k: Any, v: Any, given: dict[str, Array], *captures: Any, **keywords: Any
) -> tuple[Call, str, bool]:
    """`describe`, for arrays on the host. A call of an earlier one's kind is not checked again."""
    seed, mesh = keywords.get("seed", 0), keywords.get("mesh")
    settings = keywords | {"seed": type(seed) is int and 0 <= seed < 2**64, "mesh": None}
    # A kind lacks the values of arrays, but those of a setting, such as window, are compiled in.
    rest = kind_of(settings, None, ()), kind_of(given, np.ndarray, ())
    if None in rest or not settings["seed"] or not (mesh is None or type(mesh) is Mesh):
        return describe(function, q, k, v, given, *captures, **keywords)
    kind = rest, mesh, q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype
    if (call := _calls.get(kind)) is None:
        _calls.put(kind, call := describe(function, q, k, v, given, **keywords)[0])
    emulate = keywords.get("emulate", False)
    return call, choose_target(keywords.get("target"), emulate), bool(emulate)


def seed_words(seed: int) -> Array:
    """The op's operand: the low word, then the high."""
    return np.array(divmod(int(seed), 2**32)[::-1], np.uint32).view(np.int32)


def _check_window(window: Sequence[int | None]) -> tuple[int, ...] | None:
    try:
        left, right = window
    except (TypeError, ValueError) as error:
        raise type(error)(f"window must be a pair, (left, right), not {window!r}") from None
    sides = [-1 if x is None else _arguments.integer("a side of window", x) for x in (left, right)]
    if min(sides) < -1:
        raise ValueError(f"a side of window must be 0 or more, or -1 for unbounded, in {window}")
    sides = [-1 if side >= 2 * _operands.MAX_POSITION else side for side in sides]
    return None if max(sides) < 0 else tuple(sides)


def _check_dropout(dropout: float) -> float:
    """As the float32 that the kernels use."""
    rate = _arguments.float32("dropout", dropout)
    if rate < 0 or (rate and (rate := float(np.float32(rate))) >= 1):
        raise ValueError(f"dropout must be at least 0 and below 1 as a float32, but is {dropout}")
    return rate


def trace_functions(
    bounds: Bounds, captures: Captures, score_mod: ScoreMod | None, mask_mod: MaskMod | None
) -> tuple[tuple[str, str], ...]:
    """The op's regions."""
    functions = ("score_mod", score_mod), ("mask_mod", mask_mod)
    return tuple((name, trace(name, f, bounds, captures)) for name, f in functions if f is not None)


def bounds_of(scores: Sequence[int], positioned: bool) -> Bounds:
    """For scores of this shape, with positions of the caller's or without.

    They hold only while no Dim passes `USUAL_TOKENS`.
    """
    batch, heads, queries, keys = scores
    if positioned:
        pq = pk = -_operands.MAX_POSITION, _operands.MAX_POSITION
    else:
        # One bound for all usual lengths, so that they share a kernel.
        longest = max((x for x in (queries, keys) if not isinstance(x, Dim)), default=0)
        reach = USUAL_TOKENS if longest <= USUAL_TOKENS else 2**31 - 1
        pq, pk = (-reach, reach), (0, reach)
    return (0, (USUAL_TOKENS if isinstance(batch, Dim) else batch) - 1), (0, heads - 1), pq, pk


def _check_tokens(
    q: Shaped, k: Shaped, v: Shaped, q_splits: Splits | None, kv_splits: Splits | None
) -> tuple[Tensor, ...]:
    q_shape, k_shape, v_shape = _token_shape("q", q), _token_shape("k", k), _token_shape("v", v)
    dtype = _arguments.dtype("q", q, _arguments.FLOATS)
    for name, value in ("k", k), ("v", v):
        if (other := _arguments.dtype(name, value, _arguments.FLOATS)) != dtype:
            raise TypeError(f"{name} must be of q's type, {dtype}, not {other}")
    if (k_shape[0], k_shape[3]) != (q_shape[0], q_shape[3]):
        raise ValueError(f"k must have q's batch and head size, but q is {q_shape} and k {k_shape}")
    if v_shape[:3] != k_shape[:3]:
        raise ValueError(
            f"v must have k's batch, tokens and heads, but k is {k_shape} and v {v_shape}"
        )
    heads, kv_heads = q_shape[2], k_shape[2]
    if heads and (not kv_heads or heads % kv_heads):
        raise ValueError(f"q has {heads} heads, which is not a multiple of k's {kv_heads}")
    # The op takes no head size of 0. See `_arrays._widen`.
    return (
        Tensor("q", (*q_shape[:3], q_shape[3] or 1), dtype, q_splits, token_dimension=1),
        Tensor("k", (*k_shape[:3], k_shape[3] or 1), dtype, kv_splits, token_dimension=1),
        Tensor("v", (*v_shape[:3], v_shape[3] or 1), dtype, kv_splits, token_dimension=1),
    )


def _token_shape(name: str, value: Shaped) -> tuple[int, ...]:
    shape = _arguments.shape(name, value)
    if len(shape) != 4:
        raise ValueError(f"{name} must be [batch, tokens, heads, dim], but has shape {shape}")
    return shape
