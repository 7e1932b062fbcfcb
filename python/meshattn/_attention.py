"""`attention` and `plan`, which turn the same keywords into the same program.

A keyword is a field of `Keywords`, and then either an array that `_operands` knows or a parameter
of `_describe`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

from meshattn import _arguments, _operands
from meshattn._arguments import Array, Shaped
from meshattn._cache import executables
from meshattn._ir import Call, Tensor
from meshattn._mesh import Links, Mesh, Spec, Splits, check_links, check_spec
from meshattn._plan import Plan, make_plan
from meshattn._sessions import choose_target
from meshattn._tracing import Traced, trace

ArrayLike: TypeAlias = Shaped | Sequence[Any] | float
ScoreMod: TypeAlias = Callable[[Traced, Traced, Traced, Traced, Traced], object]
MaskMod: TypeAlias = Callable[[Traced, Traced, Traced, Traced], object]

ORDERS = ("auto", "contiguous", "zigzag", "striped")
STRATEGIES = ("auto", "all_gather", "ring", "ulysses", "hybrid", "split_kv")


class Keywords(TypedDict, total=False):
    mesh: Mesh | None
    q_spec: Spec | None
    kv_spec: Spec | None
    order: str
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
    alibi_slopes: ArrayLike | None
    sinks: ArrayLike | None
    score_mod: ScoreMod | None
    mask_mod: MaskMod | None
    target: str | None
    emulate: bool


@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[False] = ..., **keywords: Unpack[Keywords]
) -> Array: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[True], **keywords: Unpack[Keywords]
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: bool, **keywords: Unpack[Keywords]
) -> Array | tuple[Array, Array]: ...
def attention(
    q: Array, k: Array, v: Array, *, return_lse: bool = False, **keywords: Unpack[Keywords]
) -> Array | tuple[Array, Array]:
    """Attention on global arrays of float32, float16 or bfloat16.

    Args:
        q: `[B, Sq, H, D]`.
        k: `[B, Sk, Hkv, D]`. Query head h reads KV head `h // (H // Hkv)`.
        v: `[B, Sk, Hkv, Dv]`.
        mesh: The devices; by default, one.
        q_spec: How q and the output are split: for each dimension None, an axis name or a tuple
            of names.
        kv_spec: The same for k and v; by default `q_spec`.
        order: Which tokens each device holds: "auto", "contiguous", "zigzag" or "striped".
        strategy: How split keys meet their queries: "auto", "all_gather", "ring", "ulysses",
            "hybrid" or "split_kv".
        links: For the planner: "nvlink", "infiniband" or bytes per second, or a dict of those by
            mesh axis.
        memory_budget: The most bytes of workspace that a device may use.
        causal: A query at position pq sees the keys at `pk <= pq`.
        window: `(left, right)`: it sees `pq - left <= pk <= pq + right`. None or -1 is unbounded.
        scale: Multiplies the scores; by default `1 / sqrt(D)`.
        softcap: A score s becomes `softcap * tanh(s / softcap)`.
        q_positions: `[B, Sq]` or `[Sq]`; by default query i is at `i + kv_lengths - Sq`.
        kv_positions: `[B, Sk]` or `[Sk]`; by default key j is at j.
        q_segments: `[B, Sq]` or `[Sq]`. A query sees the keys of its id; a negative id is padding.
        kv_segments: The keys' ids, `[B, Sk]` or `[Sk]`.
        kv_lengths: `[B]`: how many keys each request has; by default Sk.
        bias: Added to the scores. It broadcasts to `[B, H, Sq, Sk]`.
        mask: True where a query may see a key. It broadcasts likewise.
        alibi_slopes: `[H]`: `slope * |pq - pk|` is taken from the scores.
        sinks: `[H]`: one more logit in each softmax's denominator.
        score_mod: `f(score, b, h, pq, pk)` gives the final score. It is traced into the kernel.
        mask_mod: `f(b, h, pq, pk)` says whether a key is visible. It is traced likewise.
        return_lse: Also return the log-sum-exp, `[B, H, Sq]` in float32.
        target: "cpu", "sm_80" or "sm_90"; by default the GPU if there is one.
        emulate: Run a GPU target, by default "sm_80", on the CPU.

    Returns:
        The output, `[B, Sq, H, Dv]`, or with `return_lse` the output and the log-sum-exp.
    """
    q, k, v = _arguments.array("q", q), _arguments.array("k", k), _arguments.array("v", v)
    others, given = _separate(keywords)
    if given:
        given = {name: _operands.as_array(name, value) for name, value in given.items()}
    call, target, emulate = _describe("attention", q, k, v, given, return_lse=return_lse, **others)
    arrays = list(map(_widen, (q, k, v), call.operands))
    if given:
        arrays += _operands.bind(given, call.operands[3:], keys=k.shape[1])
    results = executables.get(call, target, emulate)._run(arrays)
    out = results[0] if v.shape[3] else results[0][..., :0].copy()
    return (out, results[1]) if return_lse else out


def plan(
    q: Shaped, k: Shaped, v: Shaped, *, return_lse: bool = False, **keywords: Unpack[Keywords]
) -> Plan:
    """What `attention` would do. It runs nothing, and reads only `.shape` and `.dtype`."""
    others, given = _separate(keywords)
    call, target, _ = _describe("plan", q, k, v, given, return_lse=return_lse, **others)
    return make_plan(call, target)


def _separate(keywords: Keywords) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords that are not arrays, and the arrays that are given."""
    others: dict[str, Any] = dict(keywords)
    names = [name for name in others if name in _operands.NAMES]
    return others, {name: value for name in names if (value := others.pop(name)) is not None}


def _describe(
    function: str,
    q: Shaped,
    k: Shaped,
    v: Shaped,
    given: dict[str, Any],
    /,
    *,
    mesh: Mesh | None = None,
    q_spec: Spec | None = None,
    kv_spec: Spec | None = None,
    order: str = "auto",
    strategy: str = "auto",
    links: Links | None = None,
    memory_budget: float | None = None,
    causal: bool = False,
    window: Sequence[int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    return_lse: bool = False,
    target: str | None = None,
    emulate: bool = False,
    **unknown: Any,
) -> tuple[Call, str, bool]:
    """Checks every argument. Returns the program, its target and whether that is emulated."""
    if unknown:
        raise TypeError(f"{function}() got an unexpected keyword argument {next(iter(unknown))!r}")
    if mesh is not None and not isinstance(mesh, Mesh):
        raise _arguments.wrong_type("mesh", "a meshattn.Mesh", mesh)
    q_splits = check_spec("q_spec", q_spec, mesh, rank=4)
    kv_splits = q_splits if kv_spec is None else check_spec("kv_spec", kv_spec, mesh, rank=4)
    operands = _check_tokens(q, k, v, q_splits, kv_splits)
    if given:
        operands += _operands.describe(given, *operands[:2])
    attributes = (
        ("causal", _arguments.flag("causal", causal)),
        ("window", None if window is None else _check_window(window)),
        ("scale", None if scale is None else _arguments.float32("scale", scale)),
        ("softcap", None if softcap is None else _arguments.positive("softcap", softcap)),
        ("strategy", _arguments.choice("strategy", strategy, STRATEGIES)),
    )

    batch, queries, heads, _ = operands[0].shape
    out_shape = batch, queries, heads, operands[2].shape[3]
    lse_splits = q_splits and (q_splits[0], q_splits[2], q_splits[1])
    results = (
        Tensor("out", out_shape, operands[0].dtype, q_splits, token_dimension=1),
        Tensor("lse", (batch, heads, queries), "float32", lse_splits, token_dimension=2),
    )
    call = Call(
        "attn.attention",
        operands,
        attributes,
        results,
        2 if _arguments.flag("return_lse", return_lse) else 1,
        mesh,
        _arguments.choice("order", order, ORDERS),
        () if score_mod is None and mask_mod is None else _trace(operands, score_mod, mask_mod),
        () if links is None else check_links(links, mesh),
        None if memory_budget is None else _check_budget(memory_budget),
    )
    return call, choose_target(target, emulate), bool(emulate)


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


def _check_budget(budget: float) -> int:
    _arguments.positive("memory_budget", budget)
    return min(max(int(budget), 1), 2**63 - 1)


def _trace(
    operands: tuple[Tensor, ...], score_mod: ScoreMod | None, mask_mod: MaskMod | None
) -> tuple[tuple[str, str], ...]:
    (batch, queries, heads, _), keys = operands[0].shape, operands[1].shape[1]
    if any(operand.group == "positions" for operand in operands):
        pq = pk = -_operands.MAX_POSITION, _operands.MAX_POSITION
    else:
        # One bound for all usual lengths, so that they share a kernel.
        reach = 2**24 if max(queries, keys) <= 2**24 else 2**31 - 1
        pq, pk = (-reach, reach), (0, reach)
    bounds = (0, batch - 1), (0, heads - 1), pq, pk
    functions = ("score_mod", score_mod), ("mask_mod", mask_mod)
    return tuple((name, trace(name, each, bounds)) for name, each in functions if each is not None)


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
    # The op takes no head size of 0. See `_widen`.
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


def _widen(array: Array, operand: Tensor) -> Array:
    """A head size of 0 becomes a single zero, which adds nothing to any sum."""
    return array if array.shape == operand.shape else array.sum(axis=-1, keepdims=True)
