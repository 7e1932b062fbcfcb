"""`attention` and `plan`, which turn the same keywords into the same program.

A keyword is a field of `Keywords`, a parameter of `_describe`, and there an operand or an attribute
of the op.
"""

from typing import Any, Literal, TypedDict, Unpack, overload

from meshattn import _arguments
from meshattn._arguments import Array, Shaped
from meshattn._cache import executables
from meshattn._ir import Call, Tensor
from meshattn._mesh import Mesh, Spec, Splits, check_spec
from meshattn._plan import Plan, make_plan
from meshattn._sessions import choose_target

ORDERS = ("auto", "contiguous", "zigzag", "striped")
STRATEGIES = ("auto", "all_gather")


class Keywords(TypedDict, total=False):
    mesh: Mesh | None
    q_spec: Spec | None
    kv_spec: Spec | None
    order: str
    strategy: str
    causal: bool
    scale: float | None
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
        strategy: How split keys meet their queries: "auto" or "all_gather".
        causal: Query i sees the keys up to `i + Sk - Sq`.
        scale: Multiplies the scores; by default `1 / sqrt(D)`.
        return_lse: Also return the log-sum-exp, `[B, H, Sq]` in float32.
        target: "cpu", "sm_80" or "sm_90"; by default the GPU if there is one.
        emulate: Run a GPU target, by default "sm_80", on the CPU.

    Returns:
        The output, `[B, Sq, H, Dv]`, or with `return_lse` the output and the log-sum-exp.
    """
    arrays = {"q": q, "k": k, "v": v}
    arrays = {name: _arguments.array(name, value) for name, value in arrays.items()}
    call, target, emulate = _describe("attention", **arrays, return_lse=return_lse, **keywords)
    results = executables.get(call, target, emulate)._run(
        [_widen(arrays[operand.name], operand) for operand in call.operands]
    )
    out = results[0] if v.shape[3] else results[0][..., :0].copy()
    return (out, results[1]) if return_lse else out


def plan(
    q: Shaped, k: Shaped, v: Shaped, *, return_lse: bool = False, **keywords: Unpack[Keywords]
) -> Plan:
    """What `attention` would do. It runs nothing, and reads only `.shape` and `.dtype`."""
    call, target, _ = _describe("plan", q, k, v, return_lse=return_lse, **keywords)
    return make_plan(call, target)


def _describe(
    function: str,
    /,
    q: Shaped,
    k: Shaped,
    v: Shaped,
    *,
    mesh: Mesh | None = None,
    q_spec: Spec | None = None,
    kv_spec: Spec | None = None,
    order: str = "auto",
    strategy: str = "auto",
    causal: bool = False,
    scale: float | None = None,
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

    causal = _arguments.flag("causal", causal)
    if _arguments.choice("order", order, ORDERS) == "auto":
        # Under a causal mask, zigzag order gives each device as much work as the next.
        order = "zigzag" if causal else "contiguous"
    attributes = (
        ("causal", causal),
        ("scale", None if scale is None else _arguments.float32("scale", scale)),
        ("strategy", _arguments.choice("strategy", strategy, STRATEGIES)),
    )

    batch, queries, heads, _ = operands[0].shape
    out_shape = batch, queries, heads, operands[2].shape[3]
    lse_splits = q_splits and (q_splits[0], q_splits[2], q_splits[1])
    results = (
        Tensor("out", out_shape, operands[0].dtype, q_splits, token_dimension=1),
        Tensor("lse", (batch, heads, queries), "float32", lse_splits, token_dimension=2),
    )
    returned = 2 if _arguments.flag("return_lse", return_lse) else 1
    call = Call("attn.attention", operands, attributes, results, returned, mesh, order)
    return call, choose_target(target, emulate), bool(emulate)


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
