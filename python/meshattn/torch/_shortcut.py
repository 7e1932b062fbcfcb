"""Takes an eager call on one device past the checks, if one of its kind has passed them.

The checks and the dispatcher take many times as long as a step of decoding. A call's kind is all of
it but the values of its tensors, its seed and its functions.
"""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import _C, Tensor

from meshattn._attention._operands import NAMES, with_heads
from meshattn._attention._shards import DENSE, Options
from meshattn._runtime._rank import ALIGNMENT
from meshattn._runtime._recent import Kinds
from meshattn.torch import _functions, _library, _passes
from meshattn.torch._op import autocast, order_in_memory, pack
from meshattn.torch._seeds import draw_seed, seed_tensor

# Tokens come before heads in all tensors, in the output alone, or in none.
OURS, TRANSFORMERS, SDPA = range(3)
_VARYING = frozenset(("seed", "score_mod", "mask_mod"))


class _Route(NamedTuple):
    options: str
    # The keywords whose tensors follow v.
    names: Sequence[str]
    has_dropout: bool
    # See `Packed.functions`.
    function_sizes: Sequence[Any] | None
    # If the call needs nothing but its program. It takes and gives tensors in the call's layout.
    bound: _passes.Bound | None = None


_kinds = Kinds[_Route]()
os.register_at_fork(after_in_child=_kinds.clear)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keywords: Mapping[str, Any],
    layout: int = OURS,
    grouped: bool = True,
) -> Sequence[Tensor] | None:
    """The output and the log-sum-exp, or None if the call must go the long way.

    `grouped` is `enable_gqa`.
    """
    if _library.is_watched():
        return None
    if _C._is_any_autocast_enabled() and _passes.kind_of(q, k, v):
        q, k, v = autocast(q), autocast(k), autocast(v)
    fixed = keywords
    if not _VARYING.isdisjoint(keywords):
        fixed = {name: x is None if name in _VARYING else x for name, x in keywords.items()}
    settings = fixed, layout, grouped, _C.is_grad_enabled(), _C._get_deterministic_algorithms()
    if (kind := _passes.kind_of(q, k, v, settings)) is None:
        return None
    if (route := _kinds.get(kind) or _for_more_keys(q, k, v, settings, kind)) is None:
        return _attend_anew(q, k, v, keywords, settings, kind)  # type: ignore[no-any-return]
    tensors = [q, k, v, *map(keywords.__getitem__, route.names)]
    if route.bound:
        return route.bound.run(tensors)
    if layout != OURS:
        tensors[:3] = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if "key_indices" in route.names:
        tensors[3 + route.names.index("key_indices")] = with_heads(keywords["key_indices"])
    return _follow(route, tensors, keywords, layout)


def _follow(
    route: _Route, tensors: list[Tensor], keywords: Mapping[str, Any], layout: int
) -> Sequence[Tensor]:
    options, seed = route.options, keywords.get("seed")
    seed = None if seed is None else seed_tensor(seed)
    if route.has_dropout:
        tensors = [*tensors, draw_seed(tensors[0], None) if seed is None else seed]
    if route.function_sizes:
        functions = keywords.get("score_mod"), keywords.get("mask_mod")
        tensors, options = _functions.add(tensors, options, *functions, route.function_sizes)
    out, lse = _library.attend(tensors, options, "")[:2]
    return out.transpose(1, 2) if layout == SDPA else out, lse


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_anew(
    q: Tensor, k: Tensor, v: Tensor, keywords: Mapping[str, Any], settings: Any, kind: bytes
) -> Sequence[Tensor] | None:
    (layout, grouped), general = settings[1:3], _without_keys(q, k, v, settings)
    given = [q, k, v, *(x for name in NAMES if (x := keywords.get(name)) is not None)]
    # The long way refuses, converts or broadcasts these.
    if not general or keywords.get("mesh") is not None:
        return None
    if not all(isinstance(x, Tensor) and x.device == q.device for x in given):
        return None
    if layout == SDPA and not all(x.is_floating_point() or x.dtype == torch.bool for x in given):
        return None
    order = order_in_memory(*q.stride()[:3]) if layout == SDPA else DENSE
    if layout != OURS:
        fits = q.shape[1] >= k.shape[1] if grouped else k.shape[1] in (1, q.shape[1])
        if not fits or len(q) != len(k) or k.shape[:2] != v.shape[:2]:
            return None
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    # `_follow` draws the seed.
    packed = pack(
        q, k, v, {**keywords, "seed": 0}, layout == SDPA and bool(keywords["causal"]), order
    )
    names, functions = Options.decode(packed.options).names, packed.functions
    tensors = packed.tensors[: len(names)]
    route = _Route(
        packed.options, names[3:], len(packed.tensors) > len(names), functions and functions[2]
    )
    results = _follow(route, tensors, keywords, layout)

    is_bare = all(keywords.get(name) is None for name in _VARYING) and not results[0].requires_grad
    bound = _passes.find(tensors, packed.options) if is_bare else None
    # To copy one of these takes it as it is packed.
    if bound and bound.copied.isdisjoint(("q", "k", "v", "key_indices")):
        out = results[0].shape, results[0].stride(), results[0].dtype
        route = route._replace(bound=bound._replace(results=[out, *bound.results[1:]]))
        if len(bound.slots) == 3 and keywords.get("memory_budget") is None:
            _kinds.put(general, route)
    _kinds.put(kind, route)
    return results


def _without_keys(q: Any, k: Any, v: Any, settings: Any) -> bytes | None:
    """A kind, but for what each step of decoding changes: the number of keys, and their strides."""
    if not all(isinstance(x, Tensor) and x.ndim == 4 for x in (q, k, v)):
        return None
    axis, parts = 1 if settings[1] == OURS else 2, []
    for x in k, v:
        shape, (*strides, last) = [*x.shape], x.stride()
        keys, is_aligned = shape.pop(axis), not x.data_ptr() % ALIGNMENT
        layout = math.gcd(ALIGNMENT, *strides), last, is_aligned, str(x.dtype), str(x.device)
        parts.append((shape, keys == q.shape[axis], keys == k.shape[axis], x.requires_grad, layout))
    return _passes.kind_of(q, parts, settings)


def _for_more_keys(q: Tensor, k: Tensor, v: Tensor, settings: Any, kind: bytes) -> _Route | None:
    if (route := _kinds.get(_without_keys(q, k, v, settings))) is None or not route.bound:
        return None
    order, sizes = (0, 1, 2) if settings[1] == OURS else (0, 2, 1), route.bound.sizes[:6]
    sizes[2] = k.shape[order[1]]
    for name, strides in ("k", k.stride()), ("v", v.stride()):
        sizes += [strides[d] // route.bound.slots[name].unit for d in order]
    _kinds.put(kind, route := route._replace(bound=route.bound._replace(sizes=sizes)))
    return route
