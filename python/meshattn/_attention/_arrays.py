"""`attention`, `attention_grad` and `plan`, which take the same keywords."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Unpack, overload

import numpy as np
from numpy.lib.stride_tricks import as_strided

from meshattn._attention import _operands
from meshattn._attention._balance import batch_of, choose, depends_on_values, planned
from meshattn._attention._general import ROWS, generalize, named_strides
from meshattn._attention._gradients import backward, check_wrt, name_in
from meshattn._attention._keywords import (
    USUAL_TOKENS,
    Keywords,
    describe,
    describe_again,
    seed_words,
    separate,
)
from meshattn._attention._layout import Layout
from meshattn._attention._plan import Plan, read_plan
from meshattn._ir import _arguments, _call
from meshattn._ir._arguments import Array, Shaped
from meshattn._ir._builder import Value
from meshattn._ir._captures import Captures
from meshattn._ir._sizes import Dim
from meshattn._native import Error, Planned
from meshattn._runtime._cache import executables
from meshattn._runtime._rank import ALIGNMENT

if TYPE_CHECKING:
    from meshattn._trace._tensor import Tensor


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
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = ...,
    **keywords: Unpack[Keywords],
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **keywords: Unpack[Keywords]
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Any, k: Any, v: Any, *, return_lse: bool = False, **keywords: Unpack[Keywords]
) -> Any:
    """Attention on global arrays of float32, float16 or bfloat16, or on Tensors inside `jit`.

    Args:
        q: `[B, Sq, H, D]`.
        k: `[B, Sk, Hkv, D]`. Query head h reads KV head `h // (H // Hkv)`.
        v: `[B, Sk, Hkv, Dv]`.
        mesh: The devices; by default, one.
        q_spec: How q and the output are split: for each dimension None, an axis name or a tuple
            of names.
        kv_spec: The same for k and v; by default `q_spec`.
        order: Which tokens each device holds: "auto", "contiguous", "zigzag", "striped",
            "balanced" or a `Layout`.
        strategy: How split keys meet their queries: "auto", "all_gather", "ring", "ulysses",
            "hybrid", "split_kv" or "fetch".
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
        key_indices: `[B, Sq, K]` or `[B, Sq, Hkv, K]`. A query sees only the keys that it lists,
            once each, in a time that follows K. -1 is no key.
        alibi_slopes: `[H]`: `slope * |pq - pk|` is taken from the scores.
        sinks: `[H]`: one more logit in each softmax's denominator.
        score_mod: `f(score, b, h, pq, pk)` gives the final score. It is traced into the kernel.
            It may use NumPy, PyTorch or jax.numpy, and index any array that it captures.
        mask_mod: `f(b, h, pq, pk)` says whether a key is visible. It is traced likewise.
        dropout: The chance that a weight is dropped. The others are scaled to make up for it.
        seed: From 0 to `2**64 - 1`. It and a weight's global indices decide whether that drops.
            Dropout requires it.
        deterministic: Makes `attention_grad` give the same bits in every run, as this always does.
        return_lse: Also return the log-sum-exp, `[B, H, Sq]` in float32.
        target: "cpu", "sm_80" or "sm_90"; by default the GPU if there is one.
        emulate: Run a GPU target, by default "sm_80", on the CPU.

    Returns:
        The output, `[B, Sq, H, Dv]`, or with `return_lse` the output and the log-sum-exp.
    """
    for x in q, k, v, *keywords.values():
        if isinstance(x, Value):
            return x.__array_function__(attention, (), (q, k, v, return_lse, keywords), {})
    q, k, v = _arguments.array("q", q), _arguments.array("k", k), _arguments.array("v", v)
    others, given = separate(keywords)
    if given:
        given = {name: _operands.as_array(name, value) for name, value in given.items()}
    call, target, emulate = describe_again(
        "attention", q, k, v, given, return_lse=return_lse, **others
    )
    arrays = _bind(call.ops[0].operands, q, k, v, given, others.get("seed", 0))
    way = choose(call, others.get("order"), given, target)
    results = _run(way.call, target, emulate, way.with_layout(arrays))
    out = results[0] if v.shape[3] else results[0][..., :0].copy()
    return (out, results[1]) if return_lse else out


def attention_grad(
    dout: Array,
    q: Array,
    k: Array,
    v: Array,
    *,
    out: Array | None = None,
    lse: Array | None = None,
    dlse: Array | None = None,
    wrt: Sequence[str | Array] = ("q", "k", "v"),
    return_lse: bool = False,
    **keywords: Unpack[Keywords],
) -> tuple[Array, ...]:
    """The gradients of `attention(q, k, v, **keywords)`: by default `(dq, dk, dv)`.

    Args:
        dout: The output's cotangent, of its shape and type.
        out: With `lse`, what `attention` returned. The forward pass is then not run again.
        lse: The log-sum-exp, `[B, H, Sq]` in float32.
        dlse: Its cotangent, likewise; by default zero.
        wrt: Which gradients to return, in order: any of "q", "k", "v", "bias", "alibi_slopes" and
            "sinks", and any array that `score_mod` captures. Each has the shape of its array.
        return_lse: Has no effect, so that both functions can be given the same keywords.
    """
    q, k, v = _arguments.array("q", q), _arguments.array("k", k), _arguments.array("v", v)
    check_wrt(wrt)
    captures = Captures(differentiated=[x for x in wrt if not isinstance(x, str)])
    if (out is None) != (lse is None):
        raise ValueError("out and lse come together; attention(..., return_lse=True) gives both")
    others, given = separate(keywords)
    given = {name: _operands.as_array(name, value) for name, value in given.items()}
    if (
        any(isinstance(x, str) and x == "bias" for x in wrt)
        and "bias" in given
        and 0 in given["bias"].strides
    ):
        # Each element of a broadcast view has a gradient of its own.
        given["bias"] = given["bias"].copy()
    call, target, emulate = describe_again(
        "attention_grad", q, k, v, given, captures, return_lse=return_lse, **others
    )
    names = tuple(name_in(given, each) for each in wrt)
    (op,) = call.ops
    bound = _bind(op.operands, q, k, v, given, others.get("seed", 0))
    arrays = {operand.name: array for operand, array in zip(op.operands, bound, strict=True)}
    for name, value in ("dout", dout), ("out", out), ("lse", lse), ("dlse", dlse):
        if value is not None or name == "dout":
            result = op.results[name.endswith("lse")]
            shape = result.shape if name.endswith("lse") else (*q.shape[:3], v.shape[3])
            arrays[name] = _widen(_arguments.exactly(name, value, shape, result.dtype), result)

    def finish(forward: _call.Call) -> _call.Call:
        return generalize(backward(forward, names, forward=out is None, dlse=dlse is not None))

    way = choose(call, others.get("order"), given, target, finish)
    arguments = way.with_layout([arrays[argument.name] for argument in way.call.arguments])
    results = _run(way.call, target, emulate, arguments)
    shapes = ((given | {"q": q, "k": k, "v": v})[name].shape for name in names)
    return tuple(
        np.zeros(shape, result.dtype) if 0 in shape else result.reshape(shape)
        for result, shape in zip(results, shapes, strict=True)
    )


def plan(
    q: Shaped,
    k: Shaped,
    v: Shaped,
    *,
    grad: bool = False,
    return_lse: bool = False,
    **keywords: Unpack[Keywords],
) -> Plan:
    """What `attention` would do, or with `grad` what `attention_grad` would, forward and backward.

    It runs nothing. If the segments, positions and lengths are arrays on the host, its figures are
    that batch's. Of anything else it reads only `.shape` and `.dtype`.
    """
    if keywords.get("seed") is None:
        keywords["seed"] = 0
    others, given = separate(keywords)
    call, target, _ = describe("plan", q, k, v, given, return_lse=return_lse, **others)
    values = _values_of(given, max(x.shape[1] for x in call.ops[0].operands[:2]))
    if not (
        depends_on_values(call) or call.order == "balanced" or others.get("strategy") == "fetch"
    ):
        values = None
    question = _Question(call, others.get("order"), values, target, _arguments.flag("grad", grad))
    try:
        return read_plan(*question.answer(), question.draw)
    except Error as error:
        return Plan(supported=False, reason=str(error))


class _Question(NamedTuple):
    """What `plan` was asked. Unlike the compiler's answer, it can be pickled."""

    call: _call.Call
    order: object
    # None if nothing is to be counted.
    values: dict[str, Array] | None
    target: str
    grad: bool

    def _finish(self, forward: _call.Call) -> _call.Call:
        if not self.grad:
            return forward
        return backward(forward, ("q", "k", "v"), forward=True, dlse=False)

    def answer(self) -> tuple[Planned, Layout | None]:
        if self.values is None:
            return planned(self._finish(self.call), self.target), None
        way = choose(self.call, self.order, self.values, self.target, self._finish, counts=True)
        assert way.plan is not None
        return way.plan, way.layout

    def draw(self) -> bytes:
        found, layout = self.answer()
        if self.values is None:
            return found.draw()
        return batch_of(self.call, self.values).draw(found, layout.table if layout else None)


def _values_of(given: dict[str, Any], tokens: int) -> dict[str, Array] | None:
    """Those that decide what is visible, unless one is only a shape or there are too many."""
    values = {}
    for name in filter(given.__contains__, _operands.INTEGERS):
        try:
            values[name] = _operands.as_array(name, given[name])
        except (TypeError, ValueError):
            return None
        if values[name].dtype == object:
            return None
    # The picture is drawn later, when the caller may have refilled its arrays.
    return {name: x.copy() for name, x in values.items()} if tokens <= USUAL_TOKENS else None


def _run(call: _call.Call, target: str, emulate: bool, arrays: Sequence[Array]) -> list[Array]:
    """On one CPU, large views are read where they lie: a copy can take longer than the kernel."""
    views = [n for n, x in enumerate(arrays) if x.nbytes > 1 << 16 and not x.flags.c_contiguous]
    if not views or call.mesh or target != "cpu":
        return executables.get(call, target, emulate)._run(arrays)
    given, ports, strides, sizes = list(arrays), call.arguments, [], dict[str, int]()
    for x, port, n in ((arrays[n], ports[n], n) for n in views if ports[n].name in ROWS):
        steps = [step * (size > 1) for size, step in zip(x.shape[:3], x.strides, strict=False)]
        offsets = x.ctypes.data, x.shape[3] * x.itemsize, *steps
        if x.strides[3] == x.itemsize and not any(at < 0 or at % ALIGNMENT for at in offsets):
            names, named = named_strides(port, ALIGNMENT // x.itemsize)
            strides.append((port.name, named))
            sizes |= {name: step // ALIGNMENT for name, step in zip(names, steps, strict=True)}
            sizes |= {
                repr(d): s for d, s in zip(port.shape, x.shape, strict=True) if isinstance(d, Dim)
            }
            span = sum((size - 1) * step for size, step in zip(x.shape, steps, strict=False))
            given[n] = as_strided(x, (span // x.itemsize + x.shape[3],), (x.itemsize,))
    executable = executables.get(call, target, emulate, tuple(strides))
    return executable._run(given, list(map(sizes.get, executable.sizes)))


def _bind(
    operands: Sequence[_call.Tensor],
    q: Array,
    k: Array,
    v: Array,
    given: dict[str, Array],
    seed: int,
) -> list[Array]:
    """An array for each of the forward op's operands."""
    arrays = list(map(_widen, (q, k, v), operands))
    if operands[-1].name == "seed":
        given = given | {"seed": seed_words(seed)}
    if given:
        arrays += _operands.bind(given, operands[3:], keys=k.shape[1])
    return arrays


def _widen(array: Array, operand: _call.Tensor) -> Array:
    """A head size of 0 becomes a single zero, which adds nothing to any sum."""
    return array if array.shape == operand.shape else array.sum(axis=-1, keepdims=True)
