"""`paged_attention`, as `attention`'s op with more tensors. torch.compile traces what is here."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from meshattn._attention._shards import Options
from meshattn._runtime._recent import Kinds
from meshattn.torch import _library, _pages_pass, _passes
from meshattn.torch._op import Packed, check_tensor, pack

_PLAIN = "causal", "window", "scale", "softcap", "target", "emulate"
_PER_HEAD = "alibi_slopes", "sinks"
_KEYWORDS = {*_PLAIN, *_PER_HEAD, "score_mod", "mask_mod"}
_POOL = "[pages, page_size, kv_heads, dim]"
# The op's options, by the keywords of an earlier call.
_options = Kinds[str]()


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    block_table: Tensor,
    kv_lengths: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    k_scales: Tensor | float | None = None,
    v_scales: Tensor | float | None = None,
    return_lse: bool = False,
    **keywords: Any,
) -> Any:
    """Attention over pools of `[pages, page_size, kv_heads, dim]`, which are read where they lie.

    Request b has `kv_lengths[b]` keys, and key j is on page `block_table[b, j // page_size]`. Its
    queries are its last tokens. There is no gradient.

    Args:
        q: `[batch, queries, heads, dim]`, or with `cu_seqlens_q` `[tokens, heads, dim]`.
        cu_seqlens_q: Request b has the queries from entry b up to entry b + 1. Any after the last
            are padding, and give 0. The log-sum-exp is then `[heads, tokens]`.
        k_scales: For pools of int8 or float8_e4m3fn, what each element is multiplied by: a number,
            or a tensor that broadcasts to `[pages, page_size, kv_heads]`. Likewise `v_scales`.
        keywords: Of `attention`'s: causal, window, scale, softcap, alibi_slopes, sinks, score_mod,
            mask_mod, target and emulate.
    """
    if cu_seqlens_q is None:
        check_tensor("q", q, "[batch, queries, heads, dim], as there is no cu_seqlens_q", 4)
    else:
        check_tensor("q", q, "[tokens, heads, dim], as there is a cu_seqlens_q", 3)
        check_tensor("cu_seqlens_q", cu_seqlens_q, "[batch + 1]", 1)
    check_tensor("k_pages", k_pages, _POOL, 4)
    check_tensor("v_pages", v_pages, _POOL, 4)
    check_tensor("block_table", block_table, "[batch, pages]", 2)
    check_tensor("kv_lengths", kv_lengths, "[batch]", 1)
    given = {"q": q, "k": k_pages, "v": v_pages}
    given |= {"block_table": block_table, "kv_lengths": kv_lengths}
    if cu_seqlens_q is not None:
        given |= {"q": q[None], "cu_seqlens_q": cu_seqlens_q}
    for name, scales in ("k_scales", k_scales), ("v_scales", v_scales):
        if isinstance(scales, (int, float)):
            given[name] = q.new_full((), scales, dtype=torch.float32)
        elif scales is not None:
            check_tensor(name, scales)
            given[name] = scales
    out, lse = _shortcut(given, keywords) or _packed(given, keywords).run()
    if cu_seqlens_q is not None:
        return (out[0], lse[0]) if return_lse else out[0]
    return (out, lse) if return_lse else out


def _packed(given: Mapping[str, Tensor], keywords: Mapping[str, Any]) -> Packed:
    """The keywords are checked as for an `attention` with as many requests, heads and keys."""
    for name, value in keywords.items():
        if name not in _KEYWORDS and value is not None:
            raise TypeError(f"paged_attention() does not take {name}")
    q, (requests, width) = given["q"], given["block_table"].shape
    k = q.new_empty((0, width * given["k"].shape[1], 0, 0))
    packed = pack(q.new_empty((requests, 0, q.shape[2], 0)), k, k, keywords)
    tensors = [*given.values(), *packed.tensors[3:]]
    return Packed(tensors, _with_names(packed.options, list(given)), *packed[2:])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _with_names(encoded: str, names: Sequence[str]) -> str:
    options = Options.decode(encoded)
    return options._replace(names=[*names, *options.names[3:]]).encode()


def _shortcut(given: Mapping[str, Tensor], keywords: dict[str, Any]) -> list[Tensor] | None:
    """Runs an eager call with no functions, as `pack` takes longer than a small step."""
    if _library.is_watched() or torch._C._is_any_autocast_enabled():
        return None
    if keywords.get("score_mod") is not None or keywords.get("mask_mod") is not None:
        return None
    others = [x for name in _PER_HEAD if (x := keywords.get(name)) is not None]
    tensors = [*given.values(), *others]
    if not (kind := _passes.kind_of([*given], keywords)) or not _passes.kind_of(tensors[:3]):
        return None
    if not all(isinstance(x, Tensor) for x in others) or _library.is_tracked(tensors):
        return None
    if (options := _options.get(kind)) is None:
        _options.put(kind, options := _packed(given, keywords).options)
    return _pages_pass.run(tensors, options)
