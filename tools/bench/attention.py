"""A case of attention or of a cache: its inputs, its reference, and each side's forms."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import ml_dtypes
import numpy as np
import torch

import meshattn as ma
import meshattn.jax
import meshattn.torch as mt
from bench import sides
from bench.cases import CACHES, MOST_ELEMENTS, MOST_SCORES, Case
from bench.session import Session
from bench.sides import OURS, PYTORCH, Form, Problem, aligned, normal, tensor
from harness import operands
from harness.floats import Array, round_to_e4m3
from harness.gradients import GradientOracle
from harness.program import Attention
from harness.reference import Meaning, Oracle, Verdict, spread_rows
from harness.timed import CacheRead

CHECKED_ROWS, SOFTCAP = 16, 30.0
_sdpa = torch.nn.functional.scaled_dot_product_attention


def _keywords(case: Case, random: np.random.Generator) -> dict[str, Any]:
    b, q, k, n = (case.sizes.get(letter, 0) for letter in "bqkn")
    heads = case.sizes["h"] * case.sizes["g"]
    match case.feature:
        case "dense":
            return {}
        case "window":
            return {"causal": True, "window": (n - 1, 0)}
        case "documents":
            ids = operands.documents(b, k, n, spread=0.75)
            return {"causal": True, "q_segments": ids, "kv_segments": ids}
        case "mask":
            # Half of the blocks are hidden, and a fifth of the other pairs. All see key 0.
            blocks = random.random((b, 1, q // 128 + 1, k // 128 + 1)) < 0.5
            blocks[..., 0] = True
            mask = blocks.repeat(128, 2).repeat(128, 3)[:, :, :q, :k]
            return {"mask": mask & (normal(random, "f32", b, 1, q, k) < 0.84) | (np.arange(k) == 0)}
        case "bias":
            return {"bias": normal(random, case.dtype, 1, heads, q, k)}
        case "alibi":
            # Powers of two, as the peers' masks have the tensors' type.
            return {"causal": True, "alibi_slopes": np.exp2(-1 - np.arange(heads, dtype="f") % 8)}
        case "softcap":
            return {"causal": True, "softcap": SOFTCAP}
        case "function":
            return {
                "score_mod": lambda s, b, h, pq, pk: np.where(abs(pq - pk) < 32, s + 1, s),
                "mask_mod": lambda b, h, pq, pk: (pk <= pq) | (pk < 16),
            }
        case "dropout":
            return {"causal": True, "dropout": 0.1, "seed": 1}
        case "listed":
            lists = (random.permutation(k)[:n] + random.integers(0, k, (b, q, 1))) % k
            return {"key_indices": lists.astype(np.int32)}
    return {"causal": True}


def _cached(case: Case, random: np.random.Generator, *shape: int) -> Array:
    """Values that quantising leaves as they are, so that one reference serves every side."""
    if not case.feature.endswith("8"):
        return normal(random, case.dtype, *shape)
    steps = random.standard_normal((min(math.prod(shape[:3]), 4099), shape[3]), np.float32)
    most, fit = (448, round_to_e4m3) if "fp8" in case.feature else (127, np.rint)
    steps = fit(steps / abs(steps).max(1, keepdims=True) * most)
    scales = np.exp2(random.integers(-1, 1, (len(steps), 1)) - (7 if most == 448 else 5))
    return aligned((steps * scales).astype(sides.DTYPES[case.dtype]), shape)


def _heads_first(x: Array) -> Array:
    return aligned(x.swapaxes(1, 2))


def _own_pages(session: Session, case: Case, q: Array, k: Array, v: Array) -> Form:
    """The caller holds the cache. Pages lie in random order, and one is spare."""
    s, fp8, is_quantized = case.sizes, "fp8" in case.feature, case.feature.endswith("8")
    stored, table, lengths = [k, v], [], np.full(s["b"], s["k"], np.int32)
    if slots := s.get("n"):
        width = -(-s["k"] // slots)
        pages = np.random.default_rng(0).permutation(s["b"] * width).astype(np.int32)
        order, table = np.append(np.argsort(pages), 0), [pages.reshape(-1, width)]
        tokens = (np.arange(s["b"])[:, None] * s["k"] + np.arange(width * slots)) % k[
            ..., 0, 0
        ].size
        stored = [x.reshape(-1, *x.shape[2:])[tokens.reshape(-1, slots)[order]] for x in stored]
    if is_quantized:
        wide = [tensor(x).float() for x in stored]
        scales = [x.abs().amax(-1) / (448 if fp8 else 127) for x in wide]
        element = ml_dtypes.float8_e4m3fn if fp8 else np.int8
        stored = [
            (x / y[..., None]).numpy().astype(element) for x, y in zip(wide, scales, strict=True)
        ]
        stored += [x.numpy() for x in scales]
    stored = [_heads_first(x) if s["t"] else aligned(x) for x in stored]
    if case.interface == "torch":
        views = [tensor(x).transpose(1, 2) if s["t"] else tensor(x) for x in stored]
        given = [tensor(q), *views[:2], *map(tensor, [*table, lengths])]
        named: Any = dict(zip(("k_scales", "v_scales"), views[2:], strict=False))
        return Form(OURS, lambda: [mt.paged_attention(*given, causal=True, **named)])
    op = Attention(queries=s["q"], keys=width * slots if slots else s["k"], batch=s["b"])
    op = replace(op, heads=q.shape[2], kv_heads=s["h"], head_size=s["d"], dtype=case.dtype)
    program = CacheRead(op, is_quantized, slots, (0, 2, 1, 3) if s["t"] else (0, 1, 2, 3), fp8)
    stored = [x[None] if slots else x for x in stored]
    artifact = session.commands.compile(program, "cpu", session.folder / "case.mattn")
    return sides.by_command(session, artifact, [q, *stored[:2], lengths, *stored[2:], *table], 1)


def _kv_cache(case: Case, q: Array, k: Array, v: Array) -> Form:
    s, storage = case.sizes, case.feature.partition("-")[2] or None
    keywords: Any = {
        "dtype": q.dtype,
        "quantize": storage,
        "page_size": s.get("n"),
        "target": "cpu",
    }
    cache = ma.KVCache(*k.shape, axis_order=(0, 2, 1, 3) if s["t"] else (0, 1, 2, 3), **keywords)
    cache.prefill(k, v)

    def attend(cache: ma.KVCache, q: Any) -> Any:
        return [cache.attend(q, causal=True)]

    if case.interface == "jit":
        placed = ma.device_put(q, target="cpu")
        return Form(OURS, functools.partial(ma.jit(attend, target="cpu"), cache, placed))
    return Form(OURS, functools.partial(attend, cache, q))


def _ours(session: Session, case: Case, inputs: list[Array], keywords: dict[str, Any]) -> Form:
    """`inputs` are q, k, v and any cotangent."""
    if case.feature in CACHES and (case.feature, case.interface) != ("cache", "torch"):
        is_held = case.interface in ("numpy", "jit")
        return _kv_cache(case, *inputs) if is_held else _own_pages(session, case, *inputs)
    arrays = {name: x for name, x in keywords.items() if isinstance(x, np.ndarray)}
    plain = {name: x for name, x in keywords.items() if name not in arrays}
    if case.interface in ("jit", "c"):
        return sides.jitted(
            session, case, functools.partial(ma.attention, **plain), *inputs, **arrays
        )
    if case.interface == "torch":
        t = case.sizes["t"]
        given = [tensor(_heads_first(x)).transpose(1, 2) if t else tensor(x) for x in inputs]
        attend = functools.partial(
            mt.attention, **plain, **{n: tensor(x) for n, x in arrays.items()}
        )
        return Form(OURS, sides.in_torch(attend, given[:3], given[3] if case.grad else None))
    if case.interface == "jax":

        @jax.jit
        def program(inputs: Any, arrays: Any) -> Any:
            attend = functools.partial(meshattn.jax.attention, **plain, **arrays)
            if not case.grad:
                return [attend(*inputs)]
            out, pull_back = jax.vjp(attend, *inputs[:3])
            return [out, *pull_back(inputs[3])]

        placed = jax.device_put((inputs, arrays))
        return Form(OURS, lambda: [x.block_until_ready() for x in program(*placed)])
    q, k, v = inputs[:3]
    named: Any = keywords | {"target": "cpu"}

    def both_passes() -> list[Any]:
        out, lse = ma.attention(q, k, v, return_lse=True, **named)
        return [out, *ma.attention_grad(inputs[3], q, k, v, out=out, lse=lse, **named)]

    return Form(OURS, both_passes if case.grad else lambda: [ma.attention(q, k, v, **named)])


def _additive(case: Case, meaning: Meaning) -> tuple[Array | None, float]:
    """The mask for the peers, if `is_causal` will not do, and the share that is visible."""
    b, q, k, h, g = (case.sizes[letter] for letter in "bqkhg")
    if case.feature in ("dense", "causal", "wide", "dropout", *CACHES) and (
        not meaning.causal or q in (1, k)
    ):
        return None, 1 - meaning.causal * (q - 1) / (2 * k)
    is_by_head = case.feature in ("bias", "alibi")
    rows = b if case.feature in ("mask", "listed") else 1
    pairs = meaning.pairs(
        shape := (rows, h * g if is_by_head else 1, q, k), *map(np.arange, (q, k))
    )
    visible = meaning.visible(pairs, k)
    terms = meaning.bias
    if terms is None:
        terms = replace(meaning, softcap=None).scores(np.zeros(shape, np.float32), 1, pairs)
    mask = np.where(visible, terms, terms.dtype.type(-np.inf)).astype(sides.DTYPES[case.dtype])
    return aligned(mask), float(visible.mean())


def _peers(
    session: Session, case: Case, inputs: list[Array], meaning: Meaning, mask: Array | None
) -> Iterator[Form]:
    b, q, k, h, g, d, v = (case.sizes[letter] for letter in "bqkhgdv")
    causal, by_head = meaning.causal and mask is None and q > 1, list(map(_heads_first, inputs))

    def unpack(results: Any) -> list[Any]:
        shapes = (b, h * g, q, -1), (b, h * g, q, -1), (b, h, k, -1), (b, h, k, -1)
        found = zip(results, shapes, (v, d, d, v), strict=False)
        return [x.reshape(shape)[..., :size].swapaxes(1, 2) for x, shape, size in found]

    def pytorch(function: Any, arrays: list[Array], **keywords: Any) -> Form:
        given, bound = list(map(tensor, arrays)), functools.partial(function, **keywords)
        return Form(
            PYTORCH, sides.in_torch(bound, given[:3], given[3] if case.grad else None), unpack
        )

    def fused(arrays: list[Array], mask: Array | None) -> Form:
        keywords = {"is_causal": causal, "dropout_p": meaning.dropout, "scale": d**-0.5}
        keywords |= {"enable_gqa": arrays[0].shape[1] != h}
        return pytorch(_sdpa, arrays, attn_mask=None if mask is None else tensor(mask), **keywords)

    def capped(queries: Any, keys: Any, values: Any, terms: Any) -> Any:
        scores = ((queries * (d**-0.5 / SOFTCAP)) @ keys.mT).tanh()
        return torch.add(terms, scores, alpha=SOFTCAP).softmax(-1) @ values

    def gathered(queries: Any, keys: Any, values: Any, rows: Any) -> Any:
        own = (
            x.flatten(0, 2).index_select(0, rows).unflatten(0, (b * h, q, -1))
            for x in (keys, values)
        )
        return (
            _sdpa(queries.view(b * h, g, q, d).transpose(1, 2), *own)
            .transpose(1, 2)
            .reshape(b, -1, q, v)
        )

    # A KV head's query heads go as more rows of one head, which then share their reads of it.
    folded, folded_mask = [x.reshape(b, h, -1, x.shape[3]) for x in by_head], mask
    if mask is not None and g > 1:
        whole = mask if mask.shape[1] > 1 else mask.repeat(g, 1)
        folded_mask = aligned(whole).reshape(len(mask), -1, g * q, k)
    if meaning.softcap and folded_mask is not None:
        yield pytorch(capped, folded, terms=tensor(folded_mask))
    else:
        yield fused(by_head, mask)
        yield fused([x.swapaxes(1, 2) for x in inputs], mask)
        if g > 1 and not causal:
            yield fused(folded, folded_mask)
        if v < d:
            # Its fused kernel takes only values as wide as the keys.
            padded = [np.pad(x, [(0, 0)] * 3 + [(0, d - x.shape[3])]) for x in by_head]
            rows = [x if causal else x.reshape(b, h, -1, d) for x in padded]
            yield fused(rows, folded_mask)
    if (lists := meaning.key_indices) is not None and lists.size * h * d <= 2 * MOST_ELEMENTS:
        index = lists[:, None] + k * np.arange(b * h).reshape(b, h, 1, 1)
        yield pytorch(gathered, by_head, rows=tensor(index.ravel()))
    if case.grad or meaning.dropout:
        return

    if causal:
        folded = [by_head[0], *(aligned(x.repeat(g, 1)) for x in by_head[1:])]
    if not meaning.softcap:
        given: list[Any] = folded if folded_mask is None else [*folded, folded_mask]
        if causal:
            # Its own flag makes the same constant, at great length.
            edge = np.repeat([0, -np.inf], [k, k - 1]).astype(inputs[0].dtype)
            given = [
                *folded,
                aligned(np.lib.stride_tricks.sliding_window_view(edge, k)[::-1])[None, None],
            ]
        yield sides.in_openvino(session, case.dtype, None, given, unpack)

    def onnx(op: str, given: list[Any], unpack: Any, **options: Any) -> list[Form]:
        named = {f"input{i}": x for i, x in enumerate(given)}
        return sides.in_onnx_runtime(
            session, sides.onnx_model(op, named, (), **options), named, unpack
        )

    cap = {"softcap": SOFTCAP} if meaning.softcap else {}
    # This one stores the scores, which for a long sequence is slower than the two below.
    if q != k or b * h * g * q * k <= 4 * MOST_SCORES:
        yield from onnx("Attention", [*folded, folded_mask], unpack, is_causal=int(causal), **cap)
    flat = [x.reshape(*x.shape[:2], -1) for x in inputs]
    own: Any = {"domain": "com.microsoft", "num_heads": h * g}
    own["unpack"] = lambda results: [results[0].reshape(b, q, h * g, v)]
    if q == k and d == v and (causal or case.feature in ("window", "softcap")):
        given = [*flat, None, None, np.full(b, k - 1, np.int32), np.array([k], np.int32)]
        window = meaning.window[0] + 1 if meaning.window else -1
        yield from onnx(
            "GroupQueryAttention", given, kv_num_heads=h, local_window_size=window, **own, **cap
        )
    elif g == 1 and not (causal or cap):
        yield from onnx("MultiHeadAttention", [*flat, None, None, mask], **own)


def problem(session: Session, case: Case) -> Problem:
    b, q, k, h, g, d, v = (case.sizes[letter] for letter in "bqkhgdv")
    random = np.random.default_rng(0)
    # Many even weights would average V to less than the tolerance.
    inputs = [normal(random, case.dtype, b, q, h * g, d, deviation=4 if k > 16 * q else 1)]
    inputs += [_cached(case, random, b, k, h, size) for size in (d, v)]
    meaning = Meaning(**(keywords := _keywords(case, random)))

    # The last batch row's last KV head is checked, or the first under dropout, where indices count.
    row, head = (0, 0) if meaning.dropout else (b - 1, h - 1)
    own, group = slice(row, row + 1), slice(head * g, head * g + g)
    corners = [np.s_[own, :, group], *[np.s_[own, :, head : head + 1]] * 2]
    cuts: Any = {"bias": np.s_[:, group], "alibi_slopes": group}
    cut = {n: x[cuts.get(n, own)] for n, x in keywords.items() if isinstance(x, np.ndarray)}
    corner: Any = [x[at].astype(np.float32) for x, at in zip(inputs, corners, strict=True)]
    corner += [replace(meaning, **cut), case.dtype]
    oracle = Oracle(*corner, sample=CHECKED_ROWS)  # type: ignore[misc]
    if case.grad:
        # Zeros save no side any work, and let the reference afford all of that head's gradients.
        inputs.append(dout := normal(random, case.dtype, b, q, h * g, v, deviation=16))
        dout[row, np.setdiff1d(np.arange(q), spread_rows(q, CHECKED_ROWS)), group] = 0
        backward = GradientOracle(*corner, dout=dout[corners[0]].astype(np.float32))  # type: ignore[misc]

    def check(side: str, results: list[Array]) -> list[Verdict]:
        if meaning.dropout and side != OURS:
            return [Verdict(float((~np.isfinite(x)).sum()), 0) for x in results]
        found = zip("qkv", results[1:], corners, strict=case.grad)
        return [
            oracle.out(results[0][corners[0]]),
            *(backward.gradient(n, x[at]) for n, x, at in found),
        ]

    mask, share = _additive(case, meaning)
    flops = 2 * b * h * g * q * k * share * (d + v + case.grad * (3 * d + 2 * v))
    size = inputs[0].itemsize
    token = d + v + 8 if case.feature.endswith("8") else (d + v) * size
    traffic = (
        b * h * (g * q * (d + v) * size + k * min(1, q * share) * token) * (3 if case.grad else 1)
    )
    traffic += sum(x.nbytes for x in keywords.values() if isinstance(x, np.ndarray))
    forms = [_ours(session, case, inputs, keywords), *_peers(session, case, inputs, meaning, mask)]
    return Problem(flops, traffic, forms, check)
