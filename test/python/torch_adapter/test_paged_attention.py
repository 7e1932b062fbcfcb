"""`paged_attention`, against the f64 reference on each request's keys, gathered."""

import itertools

import numpy as np
import pytest
import torch

import meshattn.torch as mt
from harness.reference import Meaning, Oracle
from meshattn import _native
from meshattn.torch import _pages_pass, _passes

PAGES, SLOTS, HEADS, KV_HEADS, SIZE = 40, 8, 4, 2, 16
TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
FP8 = torch.float8_e4m3fn
LONG = pytest.mark.long


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pools(dtype=torch.float32):
    return torch.randn(2, PAGES, SLOTS, KV_HEADS, SIZE).to(dtype)


def table_for(lengths, width=None, slots=SLOTS):
    """Entries that hold no token are out of range."""
    counts = [-(-n // slots) for n in lengths]
    table = torch.full((len(lengths), max(counts) if width is None else width), -1)
    for row, count in enumerate(counts):
        table[row, :count] = torch.randperm(PAGES)[:count]
    return table.int(), torch.tensor(lengths, dtype=torch.int32)


def starts_of(counts):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)


def check(q, k, v, table, lengths, function=mt.paged_attention, meant=None, **keywords):
    out, lse = function(q, k, v, table, lengths, return_lse=True, **keywords)
    assert out.dtype == q.dtype and out.shape == (*q.shape[:-1], v.shape[3])
    keywords = {n: x for n, x in keywords.items() if n not in ("target", "emulate")}
    keywords |= meant or {}
    keys = []
    for pool, name in (k, "k_scales"), (v, "v_scales"):
        scales = torch.as_tensor(keywords.pop(name, 1)).float()[..., None]
        keys.append((pool.float() * scales)[table.long().clamp(0, len(k) - 1)].flatten(1, 2))
    if (starts := keywords.pop("cu_seqlens_q", None)) is not None:
        # Each request's queries become the last of a row, and the others are not judged.
        assert not out[starts[-1] :].any()
        tokens = starts[1:, None].long() + torch.arange(-max(starts.diff()), 0)
        real, tokens = tokens >= starts[:-1, None], tokens.clamp(min=0)
        q, out = q[tokens], out[tokens] * real[..., None, None]
        lse = lse.T[tokens].where(real[..., None], -torch.inf).transpose(1, 2)
        keywords |= {"q_segments": real.int() - 1, "kv_segments": keys[0][..., 0, 0].int() * 0}
        if "sinks" in keywords:
            lse = lse.where(real[:, None], keywords["sinks"][:, None])
    arrays = {n: x.numpy() if torch.is_tensor(x) else x for n, x in keywords.items()}
    meaning = Meaning(kv_lengths=lengths.numpy(), **arrays)
    oracle = Oracle(*(x.float().numpy() for x in (q, *keys)), meaning, TYPES[q.dtype])
    for verdict in oracle.out(out.float().numpy()), oracle.lse(lse.numpy()):
        assert verdict.holds, str(verdict)


def ragged(counts, lengths, k, v, padding=0, dtype=None, **keywords):
    q = torch.randn(sum(counts) + padding, HEADS, k.shape[3]).to(dtype or k.dtype)
    table = table_for(lengths, slots=k.shape[1])
    check(q, k, v, *table, cu_seqlens_q=starts_of(counts), **keywords)


def test_other_batches_widths_and_lengths_compile_nothing(monkeypatch):
    k, v = pools()
    check(torch.randn(3, 1, HEADS, SIZE), k, v, *table_for([20, 0, 9]), causal=True)
    ragged([1, 5], [9, 5], k, v, causal=True)
    monkeypatch.setattr(_passes, "build_artifact", lambda *_: pytest.fail("it compiled"))
    for queries, lengths, width in (1, [1], 1), (3, [300, 3, 8, 17, 64], 50), (40, [40, 77], None):
        q, (table, held) = (
            torch.randn(len(lengths), queries, HEADS, SIZE),
            table_for(lengths, width),
        )
        check(q, k, v, table, held, causal=True)
        check(q, k, v, table.long(), held.long(), causal=True)
    ragged([1, 0, 70, 2, 1], [33, 5, 150, 2, 300], k, v, padding=3, causal=True)
    ragged([1], [1], k, v, causal=True)


def test_nothing_to_do():
    k, v = pools()
    for batch, queries, width in (0, 1, 2), (2, 0, 2), (2, 1, 0):
        table, lengths = torch.zeros(batch, width).int(), torch.zeros(batch).int()
        out = mt.paged_attention(torch.ones(batch, queries, HEADS, SIZE), k, v, table, lengths)
        assert out.shape == (batch, queries, HEADS, SIZE) and not out.any()


def latent():
    k = torch.randn(PAGES, SLOTS, 1, 576).bfloat16()
    return k, k[..., :512]


VIEWS = {
    "halves": lambda: torch.randn(PAGES, 2, SLOTS, KV_HEADS, SIZE).unbind(1),
    "heads first": lambda: torch.randn(2, PAGES, KV_HEADS, SLOTS, SIZE).half().transpose(2, 3),
    "latent": latent,
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_are_read_in_place(view):
    k, v = VIEWS[view]()
    ragged([1, 9], [30, 21], k, v, causal=True)
    stored = _pages_pass._stored(_pages_pass.Batch(k, k, v, *[None] * 5))
    assert [x.data_ptr() for x in stored] == [k.data_ptr(), v.data_ptr()]


def test_the_program_has_no_copy_of_a_view(monkeypatch):
    k, v = torch.zeros(4096, 2, SLOTS, KV_HEADS, SIZE).unbind(1)
    artifacts, build = [], _passes.build_artifact
    monkeypatch.setattr(
        _passes, "build_artifact", lambda *x: artifacts.append(build(*x)) or artifacts[0]
    )
    mt.paged_attention(torch.ones(1, 1, HEADS, SIZE), k, v, *table_for([5]))
    assert _native.Artifact(artifacts[0]).workspace_bytes < k.numel()


def test_views_that_are_not_aligned_are_copied():
    k, v = torch.randn(2, PAGES, SLOTS, KV_HEADS, SIZE + 1)[..., 1:]
    table, lengths = (x.repeat_interleave(2, -1)[..., 1::2] for x in table_for([30, 21]))
    check(torch.randn(2, HEADS, 3, SIZE).transpose(1, 2), k, v, table, lengths, causal=True)


SCALES = {
    "each": lambda: torch.rand(PAGES, 2, SLOTS, KV_HEADS).div(50).unbind(1),
    "one": lambda: (0.02, torch.tensor([1.0, 0.01])[1]),
    "unlike": lambda: (torch.rand(KV_HEADS) / 50, torch.rand(PAGES, SLOTS, 1).half() / 50),
}


@pytest.mark.parametrize(
    ("stored", "scales"),
    [
        (torch.int8, "one"),
        (FP8, "each"),
        *(pytest.param(torch.int8, name, marks=LONG) for name in ("each", "unlike")),
        *(pytest.param(FP8, name, marks=LONG) for name in ("one", "unlike")),
    ],
)
def test_quantised_pools(stored, scales):
    k, v = (pools() * 40).clamp(-127, 127).to(stored)
    k_scales, v_scales = SCALES[scales]()
    keywords = {"k_scales": k_scales, "v_scales": v_scales, "causal": True}
    ragged([1, 20], [30, 51], k, v, dtype=torch.bfloat16, **keywords)


@pytest.mark.parametrize("target", [None, "sm_80", pytest.param("sm_90", marks=LONG)])
def test_keywords(target):
    keywords = {"window": (11, 0), "scale": 0.4, "softcap": 3.0, "sinks": torch.randn(HEADS)}
    keywords |= {"alibi_slopes": torch.rand(HEADS), "target": target, "emulate": bool(target)}
    ragged([1, 20, 3], [30, 51, 3], *pools(torch.float16), padding=2, **keywords)


def test_functions_see_requests_and_positions():
    keywords = {
        "score_mod": lambda score, b, h, q, k: score + (b + 1) * 0.1 * (q - k) / (h + 1),
        "mask_mod": lambda b, h, q, k: (k + b) % 3 != q % 2,
    }
    ragged([1, 20, 3], [30, 51, 3], *pools(), **keywords)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=LONG)])
def test_one_compiled_graph_serves_any_batch(backend):
    torch.compiler.reset()
    compiled = torch.compile(mt.paged_attention, fullgraph=True, dynamic=True, backend=backend)
    k, v = VIEWS["halves"]()
    ragged([3, 9, 2, 1, 1, 7], [30, 21, 70, 1, 1, 7], k, v, function=compiled, causal=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        ragged([1, 2, 1, 5, 1], [30, 21, 5, 90, 1], k, v, function=compiled, causal=True)
    keywords = {"mask_mod": lambda b, h, q, k: k % 3 != 1, "k_scales": 0.02, "v_scales": 0.5}
    q, stored = torch.randn(2, 3, HEADS, SIZE), (pools() * 20).to(torch.int8)
    check(q, *stored, *table_for([30, 9]), function=compiled, **keywords)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=LONG)])
def test_functions_capture_tensors(compiles):
    function = mt.paged_attention
    if compiles:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    for lengths in [30, 51, 3], [9, 20, 3, 7]:
        prefixes, table = torch.tensor(lengths) // 2, torch.randn(HEADS, max(lengths))

        def functions(prefixes, table):
            return {
                "score_mod": lambda score, b, h, q, k: score + table[h, abs(q - k) % 9],
                "mask_mod": lambda b, h, q, k: (k < prefixes[b]) | (k == q),
            }

        keywords = functions(prefixes, table) | {
            "meant": functions(prefixes.numpy(), table.numpy())
        }
        ragged([1, 20, 3, 2][: len(lengths)], lengths, *pools(), function=function, **keywords)


def test_there_is_no_gradient():
    q = torch.ones(1, 1, HEADS, SIZE, requires_grad=True)
    out = mt.paged_attention(q, *pools(), *table_for([5]))
    with pytest.raises(NotImplementedError, match="paged_attention has no gradient"):
        out.sum().backward()


@LONG
@pytest.mark.parametrize("target", [None, "sm_80", "sm_90"])
@pytest.mark.parametrize("seed", range(6))
def test_random_batches(seed, target):
    random = np.random.default_rng(seed)
    dtype = [*TYPES][random.integers(3)]
    stored = [dtype, torch.int8, FP8][seed % 3]
    slots, heads, size = (random.choice(x) for x in ([1, 5, 16, 64], [1, 2, 4], [16, 20, 64]))
    k, v = (torch.randn(PAGES, 2, heads, slots, size) * 4).to(stored).transpose(2, 3).unbind(1)
    keywords = {"causal": bool(random.integers(4)), "target": target, "emulate": bool(target)}
    keywords |= {"window": (int(random.integers(40)), 2)} if random.integers(2) else {}
    if stored != dtype:
        keywords |= {f"{name}_scales": torch.rand(k.shape[:3]) / 4 for name in "kv"}
    for _ in range(4):
        lengths = random.integers(0, min(PAGES * slots, 300), random.integers(1, 7)) + 1
        counts = np.minimum(random.choice([0, 1, 1, 3, 70], len(lengths)), lengths)
        counts[0] = max(counts[0], 1)
        ragged(counts.tolist(), lengths.tolist(), k, v, random.integers(3), dtype, **keywords)


K = torch.zeros(PAGES, SLOTS, KV_HEADS, SIZE)
GOOD = {"q": torch.zeros(2, 1, HEADS, SIZE), "k_pages": K, "v_pages": K, "causal": True}
GOOD |= {"block_table": torch.tensor([[0, 1], [2, -1]]), "kv_lengths": torch.tensor([9, 8])}
INT8 = {"k_pages": K.to(torch.int8), "v_pages": K.to(torch.int8), "k_scales": 1}
PACKED = {"q": torch.zeros(2, HEADS, SIZE)}


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        (PACKED, ValueError, "as there is no cu_seqlens_q"),
        ({"k_pages": K[0]}, ValueError, r"k_pages must be \[pages, page_size"),
        ({"v_pages": K[1:]}, ValueError, "v_pages its pages, page size and heads"),
        ({"k_pages": K.half()}, TypeError, "k_pages must be of type float32, int8 or float8"),
        ({"v_pages": K.half()}, TypeError, "v_pages must be of type float32"),
        ({"q": torch.zeros(2, 1, 3, SIZE)}, ValueError, "3 heads, which is not a multiple"),
        ({"q": torch.zeros(3, 1, HEADS, SIZE)}, ValueError, "has 2 requests, .* q for 3"),
        ({"kv_lengths": [9, 8]}, TypeError, "kv_lengths must be a torch.Tensor"),
        ({"kv_lengths": torch.ones(2)}, TypeError, "kv_lengths must be of type int32 or int64"),
        ({"kv_lengths": torch.tensor([17, 0])}, ValueError, r"within \[0, 16\].* holds 17"),
        ({"kv_lengths": torch.tensor([2**32, 0])}, ValueError, "holds 4294967296"),
        ({"kv_lengths": torch.tensor([9, 9])}, ValueError, r"block_table\[1, 1\] is -1"),
        ({"block_table": torch.ones(2, 2, dtype=int, device="meta")}, ValueError, "is on meta"),
        ({"k_scales": 1.0}, ValueError, "k_scales is for pools of int8"),
        (INT8, ValueError, "pools of int8 need v_scales"),
        (INT8 | {"v_scales": torch.ones(3)}, ValueError, "v_scales must broadcast"),
        (PACKED | {"cu_seqlens_q": starts_of([1])}, ValueError, "cu_seqlens_q for 1"),
        (PACKED | {"cu_seqlens_q": starts_of([2, -1])}, ValueError, "never fall"),
        (PACKED | {"cu_seqlens_q": starts_of([2, 1])}, ValueError, "of which there are 2"),
        ({"dropout": 0.5}, TypeError, "does not take dropout"),
        ({"window": (1,)}, ValueError, "window must be a pair"),
        ({"sinks": torch.ones(3)}, ValueError, r"sinks must be \[heads\]"),
    ],
)
def test_bad_calls(changes, kind, message):
    with pytest.raises(kind, match=message):
        mt.paged_attention(**(GOOD | changes))
