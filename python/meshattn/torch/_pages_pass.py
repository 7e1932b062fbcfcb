"""Runs `attn.cache_attend` on a server's pools.

A program is for one shape and layout of the pools. It serves any batch and any table.
"""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshattn._attention._general import with_any_size
from meshattn._attention._operands import MAX_POSITION
from meshattn._attention._shards import Options, Request, Shard, global_call
from meshattn._ir import _arguments, _call
from meshattn._ir._arguments import FLOATS, FP8
from meshattn._ir._captures import is_capture
from meshattn._ir._sizes import Dim, Shape
from meshattn._runtime import _rank
from meshattn._runtime._compiler import tuning_stamp
from meshattn._runtime._recent import Recent
from meshattn.torch._passes import INT32, Compiled, find_where

_QUANTIZED = "int8", FP8
_REQUESTS, _QUERIES, _WIDTH = Dim("requests", 8), Dim("queries", 1), Dim("width", 256)
_TOKENS = Dim("queries", 256)


class Batch(NamedTuple):
    """A call's tensors, but for those of `attention`'s keywords."""

    q: Tensor
    k: Tensor
    v: Tensor
    table: Tensor
    lengths: Tensor
    starts: Tensor | None
    k_scales: Tensor | None
    v_scales: Tensor | None


# The caller's names for those.
_INTEGERS, _SCALES = ("block_table", "kv_lengths", "cu_seqlens_q"), ("k_scales", "v_scales")
_NAMES = "q", "k_pages", "v_pages", *_INTEGERS, *_SCALES
# And the op's.
_OPERANDS = "q", "k", "v", *_NAMES[3:]


def _check(batch: Batch, others: Mapping[str, Tensor]) -> None:
    """What is alike in all the calls of one `_kind`, and `attention` does not check."""
    q, k, v = batch[:3]
    named = {name: x for name, x in zip(_NAMES, batch, strict=True) if x is not None}
    for name, x in (*named.items(), *others.items()):
        if x.device != q.device and not is_capture(name):
            raise ValueError(f"{name} is on {x.device}, but q is on {q.device}")
    for name in named.keys() & _INTEGERS:
        _arguments.dtype(name, named[name], ("int32", "int64"))
    stored = _arguments.dtype("k_pages", k, (_arguments.dtype("q", q, FLOATS), *_QUANTIZED))
    _arguments.dtype("v_pages", v, (stored,))
    if v.shape[:3] != k.shape[:3] or k.shape[3] != q.shape[-1] or 0 in (*k.shape, *v.shape):
        raise ValueError(
            "k_pages must have q's head size, v_pages its pages, page size and heads, and neither"
            f" a size of 0, but q has {q.shape[3]}, k_pages is {tuple(k.shape)} and v_pages"
            f" {tuple(v.shape)}"
        )
    for name in _SCALES:
        if name in named and stored not in _QUANTIZED:
            raise ValueError(f"{name} is for pools of int8 or {FP8}, but these are of {stored}")
        if stored in _QUANTIZED:
            if name not in named:
                raise ValueError(f"pools of {stored} need {name}; it may be one number")
            _arguments.dtype(name, named[name], (*FLOATS, "float64"))
            shape = tuple(named[name].shape)
            pairs = zip(shape[::-1], k.shape[2::-1], strict=False)
            if len(shape) > 3 or any(n not in (1, full) for n, full in pairs):
                raise ValueError(
                    f"{name} must broadcast to [pages, page_size, kv_heads], which is"
                    f" {tuple(k.shape[:3])}, but has shape {shape}"
                )


def _aligned(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format) if x.data_ptr() % _rank.ALIGNMENT else x


def _dense(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype != dtype:
        # What is out of range stays so, and the program answers it with NaN.
        x = (x.clamp(INT32.min, INT32.max) if x.dtype == torch.int64 else x).to(dtype)
    return _aligned(x.contiguous())


def _pool(x: Tensor) -> Tensor:
    """`x` itself if its rows are aligned, or are as aligned as they can be."""
    pages, tokens, heads, last = x.stride()
    unit = _rank.ALIGNMENT // x.itemsize
    is_aligned = x.shape[3] % unit or (pages | tokens | heads) % unit == 0
    return _aligned(x if last == 1 and is_aligned else x.contiguous())


def _stored(batch: Batch) -> list[Tensor]:
    """The pools and any scales, as the program reads them."""
    k, v = _pool(batch.k), _pool(batch.v)
    if batch.k_scales is None or batch.v_scales is None:
        return [k, v]
    given = batch.k_scales.float(), batch.v_scales.float()
    scales = [_aligned(x).expand(k.shape[:3]) for x in given]
    # A kernel has one set of strides for both.
    if scales[0].stride() != scales[1].stride():
        shape = np.broadcast_shapes(*(x.shape for x in given))
        copies = (x.expand(shape).clone(memory_format=torch.contiguous_format) for x in given)
        scales = [x.expand(k.shape[:3]) for x in copies]
    return [k, v, *scales]


class _Pass(Compiled):
    def __init__(self, batch: Batch, others: Mapping[str, Tensor], options: str) -> None:
        decoded, q = Options.decode(options), batch.q
        _check(batch, others)
        where = find_where(q.device, decoded.keywords, None)
        heads, dtype = q.shape[-2], _arguments.dtype("q", q)
        shards = [Shard((1, 1, *x.shape[-2:]), dtype) for x in batch[:3]]
        shards += [Shard(tuple(x.shape), _arguments.dtype("", x)) for x in others.values()]
        plain = decoded._replace(names=[*"qkv", *others]).encode()
        (op,) = global_call([Request(plain, (), None, where.target, tuple(shards))]).ops

        keywords = [with_any_size(x) if is_capture(x.name) else x for x in op.operands[3:]]
        rows = (_REQUESTS, _QUERIES) if batch.starts is None else (1, _TOKENS)
        stored, strides = [], {}
        for name, x in zip(("k", "v", "k_scales", "v_scales"), _stored(batch), strict=False):
            group = "scales" * (x.ndim == 3)
            stored.append(_call.Tensor(name, (1, *x.shape), _arguments.dtype("", x), group=group))
            if not x.is_contiguous():
                strides[name] = 0, *x.stride()
        integers: dict[str, Shape] = {"lengths": (_REQUESTS,), "pages": (_REQUESTS, _WIDTH)}
        if batch.starts is not None:
            integers["q_starts"] = (_REQUESTS + 1,)
        out, lse = op.results
        results = (
            out._replace(shape=(*rows, *out.shape[2:])),
            lse._replace(shape=(rows[0], heads, rows[1])),
        )
        attend = op._replace(
            name="attn.cache_attend",
            operands=(
                op.operands[0]._replace(shape=(*rows, *q.shape[-2:])),
                *stored[:2],
                *(_call.Tensor(n, shape, "int32", group=n) for n, shape in integers.items()),
                *stored[2:],
                *keywords,
            ),
            attributes=tuple(x for x in op.attributes if x[0] not in ("strategy", "deterministic")),
            results=results,
        )
        names = ["requests", "queries", "width", *(repr(n) for x in keywords for n in x.shape)]
        super().__init__(_call.Call((attend,), results, None, "auto"), strides, names, where)
        self._dtypes = [getattr(torch, x.dtype) for x in keywords]

    def run(self, batch: Batch, others: Mapping[str, Tensor]) -> list[Tensor]:
        q, (requests, width) = batch.q, batch.table.shape
        rows, queries, heads, _ = q.shape
        out = q.new_empty((rows, queries, heads, batch.v.shape[3]))
        lse = q.new_empty((rows, heads, queries), dtype=torch.float32)
        if not requests:
            return [out.zero_(), lse.fill_(-torch.inf)]
        # A table with no entry would be read all the same.
        table = batch.table if width else batch.table.new_full((requests, 1), -1)
        integers, stored = (batch.lengths, table, batch.starts), _stored(batch)
        memory = [
            _dense(q, q.dtype),
            *stored[:2],
            *[_dense(x, torch.int32) for x in integers if x is not None],
            *stored[2:],
            *map(_dense, [x.to(q.device) for x in others.values()], self._dtypes),
            out,
            lse,
        ]
        sizes = requests, queries, width or 1, *[n for x in others.values() for n in x.shape]
        self.launch(sizes, [x.data_ptr() for x in memory])
        return [out, lse]


_passes: Recent[_Pass] = Recent(max_count=256)
os.register_at_fork(after_in_child=_passes.clear)


def _kind(batch: Batch, others: Mapping[str, Tensor]) -> Hashable:
    """All that the program and `_check` depend on."""
    stored = batch.k, batch.v, batch.k_scales, batch.v_scales
    return (
        batch.q.shape[-2:],
        *[None if x is None else (x.dtype, x.device) for x in (*batch, *others.values())],
        *[(x.shape, x.stride(), x.data_ptr() % _rank.ALIGNMENT) for x in stored if x is not None],
        *[x.ndim if is_capture(name) else x.shape for name, x in others.items()],
    )


def _check_sizes(batch: Batch) -> None:
    requests, width = batch.table.shape
    name, found = "q", batch.q.shape[0]
    if batch.starts is not None:
        name, found = "cu_seqlens_q", batch.starts.shape[0] - 1
    if not requests == found == batch.lengths.shape[0]:
        raise ValueError(
            f"block_table has {requests} requests, but kv_lengths is for {len(batch.lengths)} and"
            f" {name} for {found}"
        )
    if width * batch.k.shape[1] > MAX_POSITION:
        raise ValueError(f"block_table has room for more than 2**30 tokens in its {width} pages")


def _check_starts(starts: Tensor, tokens: int) -> None:
    entries = starts.tolist()
    if entries[0] != 0 or entries[-1] > tokens or entries != sorted(entries):
        raise ValueError(
            "cu_seqlens_q must start at 0, never fall, and end within the tokens, of which there"
            f" are {tokens}"
        )


def _check_table(batch: Batch) -> None:
    (pages, page_size), table, lengths = batch.k.shape[:2], batch.table, batch.lengths
    room = table.shape[1] * page_size
    for (row,) in ((lengths < 0) | (lengths > room)).nonzero().tolist():
        raise ValueError(
            f"kv_lengths must lie within [0, {room}], the tokens that block_table has room for,"
            f" but holds {lengths[row]}"
        )
    is_read = torch.arange(0, room, page_size, device="cpu") < lengths[:, None]
    for row, column in (is_read & ((table < 0) | (table >= pages))).nonzero().tolist():
        raise ValueError(
            f"block_table[{row}, {column}] is {table[row, column]}, but request {row} has a token"
            f" there, and the pools have {pages} pages"
        )


def run(
    tensors: Sequence[Tensor],
    options: str,
    mesh: str = "",
    wrt: tuple[str, ...] = (),
    _: object = None,
) -> list[Tensor]:
    """As `_passes.run`. Values are checked on the CPU, where that costs no wait."""
    if wrt:
        raise NotImplementedError("paged_attention has no gradient")
    others = dict(zip(Options.decode(options).names, tensors, strict=True))
    batch = Batch._make([others.pop(name, None) for name in _OPERANDS])
    key = options, torch.get_num_threads(), tuning_stamp(), _kind(batch, others)
    if (found := _passes.find(key)) is None:
        _passes.put(key, found := _Pass(batch, others, options))
    _check_sizes(batch)
    if batch.starts is not None and batch.starts.is_cpu:
        _check_starts(batch.starts, batch.q.shape[1])
    out, lse = found.run(batch, others)
    # The program gives NaN for a request that is out of range, so only then is the table searched.
    if lse.is_cpu and np.isnan(lse.numpy(force=True)).any():
        _check_table(batch)
    return [out, lse]
