"""`score_mod` and `mask_mod` as they are written for FlexAttention, against dense PyTorch."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import and_masks, create_block_mask, noop_mask
from torch.utils.checkpoint import checkpoint

import meshattn as ma
import meshattn.torch as mt
from harness.flex_functions import KINDS, causal, dense, make
from meshattn.torch import _passes

B, S, H = 2, 80, 2
Q, K, V, DOUT = torch.randn(4, B, S, H, 16, generator=torch.Generator().manual_seed(0))
long = pytest.mark.long


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


def assert_near(actual, expected, tolerance=2e-5):
    for one, other in zip(actual, expected, strict=True):
        scale = float(other.detach().abs().max())
        torch.testing.assert_close(one.double(), other.double(), rtol=0, atol=tolerance * scale)


def both_passes(attend, learned=(), dtype=torch.float32, **keywords):
    qkv = [x.to(dtype, copy=True).requires_grad_() for x in (Q, K, V)]
    wanted = [*qkv, *(x.requires_grad_() for x in learned)]
    out = attend(*qkv, **keywords)
    return out, *torch.autograd.grad(out, wanted, DOUT.to(dtype).to(out.dtype))


def cases(targets):
    quick = [("block_lists", "cpu")]
    return [
        pytest.param(kind, target, marks=[] if (kind, target) in quick else long)
        for kind in KINDS
        for target in targets
    ]


@pytest.mark.parametrize(("kind", "target"), cases(["cpu", "sm_80", "sm_90"]))
def test_each_kind(kind, target):
    functions, is_gpu = make(kind, B, H, S), target != "cpu"
    how = {"learned": functions.learned, "dtype": torch.float16 if is_gpu else torch.float32}
    actual = both_passes(mt.attention, target=target, emulate=is_gpu, **how, **functions.keywords)
    assert_near(actual, both_passes(dense, **how, **functions.keywords), 4e-3 if is_gpu else 2e-5)


@long
@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_on_a_mesh(kind, target):
    """Through NumPy's interface, which alone emulates a mesh of GPUs."""
    functions, is_gpu = make(kind, B, H, S), target != "cpu"
    dtype = torch.float16 if is_gpu else torch.float32
    dout, *qkv = (x.to(dtype).numpy() for x in (DOUT, Q, K, V))
    keywords = functions.keywords | {"target": target, "emulate": is_gpu, "mesh": ma.Mesh(cp=2)}
    keywords |= {"q_spec": (None, "cp", None, None)}
    actual = ma.attention(*qkv, **keywords), *ma.attention_grad(dout, *qkv, **keywords)
    expected = both_passes(dense, dtype=dtype, **functions.keywords)
    assert_near(map(torch.from_numpy, actual), expected, 4e-3 if is_gpu else 2e-5)


@long
def test_each_kind_on_two_ranks(torchrun):
    assert torchrun(2, Path(__file__).with_name("torch_function_ranks.py")).count("passed") == 2


POSITIONS = torch.tensor([-(2**30), -46341, -7, -3, -1, 0, 1, 2, 5, 31, 64, 2**24 + 1])
GRID = torch.arange(60).view(5, 3, 4) ** 2 % 17
INTEGERS = [
    lambda x, y: torch.div(x, y | 1, rounding_mode="trunc") + torch.fmod(x, 7) + x // 3 + x % -5,
    lambda x, y: torch.sub(x, y, alpha=3) + (2 - x).abs() + x.clamp_min(y) + x.sign() * (y << 2),
    lambda x, y: (x * y).to(torch.int32) + x.to(torch.uint8).long() + (y % 3) ** (x % 4),
    lambda x, y: torch.where(x.bool() & ~(y > 1.5), 3, x.new_full((), 4)) + torch.ones_like(x),
    lambda x, y: GRID[x % 5][y % 3, -1] + GRID[:, 1][x % 5][1:][y % 3] + GRID[-1 - x % 5, 0, 2],
    lambda x, y: GRID[x % 5].T[y % 4].sum() + GRID[x % 5, :, y % 4].amax(0) + GRID[x % 5].min(),
    lambda x, y: GRID[x % 5].flatten()[y % 12] + (GRID[x % 5] > y).any(1).sum(),
    lambda x, y: torch.stack([x, y, x - y])[y % 3] + torch.cat([GRID[0, x % 3], y[None]])[x % 5],
    lambda x, y: GRID[x % 5].gather(1, GRID[y % 5] % 4).sum() + GRID[y % 5, GRID[0, 0] % 3].sum(),
    lambda x, y: (GRID * 2).cumsum(0)[x % 5, 0, 0] + torch.isin(y, torch.tensor([1, 5])),
    lambda x, y: (
        torch.bucketize(x, POSITIONS[2:8])
        + 7 * torch.searchsorted(POSITIONS[2:8], y, right=True)
        + GRID[x % 5].flip(1).take(y % 12)
    ),
]
FLOATS = [
    lambda s, p: torch.sinh(s) + 2 * torch.cosh(s) + torch.tan(s) + torch.erfc(s),
    lambda s, p: F.gelu(s) + F.gelu(s, approximate="tanh") + F.silu(s) + F.relu(s) + F.softplus(s),
    lambda s, p: torch.sigmoid(60 * s) + F.logsigmoid(s) + F.leaky_relu(s) + F.elu(s),
    lambda s, p: p.rsqrt() + p.reciprocal() + 2**s + p**1.5 + s.square() + s.round() + s % 0.75,
    lambda s, p: s.clamp(-1, p) + s.masked_fill(p > 1, 2) + torch.lerp(s, p, 0.25) + s.expm1(),
    lambda s, p: torch.dot(GRID[0, 0] * s, GRID[1, 1] * p) + (GRID[0] * s).mean() + s.int(),
    lambda s, p: ((GRID[0] * s) @ (GRID[1, 0] * p)).softmax(0)[1] + torch.logaddexp(s, p),
    lambda s, p: torch.tanh(s) * np.log1p(p) + (1 if isinstance(s, torch.Tensor) else 0),
]


def check_values(functions, wrap):
    """With one key the log-sum-exp is the score. Head h computes function h."""
    count = len(POSITIONS)
    q = torch.zeros(count, count, len(functions), 16)
    _, actual = mt.attention(
        *(q, q[:, :1, :1], q[:, :1, :1]),
        score_mod=lambda s, b, h, pq, pk: wrap(functions[h], pq.long(), pk.long()),
        q_positions=POSITIONS,
        kv_positions=POSITIONS[:, None],
        return_lse=True,
    )
    for head, function in enumerate(functions):
        expected = [[float(wrap(function, x, y)) for x in POSITIONS] for y in POSITIONS]
        np.testing.assert_allclose(actual[:, head], expected, 1e-5, 1e-5, err_msg=f"row {head}")


@long
def test_integer_ops():
    check_values(INTEGERS, lambda function, x, y: function(x, y) % 8191)


@long
@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_float_ops():
    check_values(FLOATS, lambda function, x, y: function((x % 11 - 5) / 2, (y % 7 + 1) / 2))


def test_an_index_counts_from_the_end_and_is_then_clamped():
    table, bytes_ = torch.randn(3, 9), torch.arange(250, 255, dtype=torch.uint8)

    def inside(index, size):
        return torch.where(index < 0, index + size, index).clamp(0, size - 1)

    def wild(s, b, h, q, k):
        return s + table[(q - 40) * 2**33, q - k] + table[b][2:6][k - 9] + bytes_[k - q] / 50

    def tame(s, b, h, q, k):
        s = s + table[inside((q - 40) * 2**33, 3), inside(q - k, 9)]
        return s + table[b, 2 + inside(k - 9, 4)] + bytes_[inside(k - q, 5)] / 50

    actual = both_passes(mt.attention, [table], score_mod=wild)
    assert_near(actual, both_passes(dense, [table], score_mod=tame))


def test_a_new_value_or_length_compiles_nothing(monkeypatch):
    built, build, state = [], _passes.build_artifact, {}
    monkeypatch.setattr(_passes, "build_artifact", lambda *x: built.append(x) or build(*x))
    mask_mod = and_masks(noop_mask, lambda b, h, q, k: state["ids"][k // 8] <= state["limit"])
    for length in 10, 10, 13:
        state |= {"ids": torch.randint(5, (length,)), "limit": torch.tensor(length % 4)}
        for _ in range(2):
            assert_near(
                [mt.attention(Q, K, V, mask_mod=mask_mod)], [dense(Q, K, V, None, mask_mod)]
            )
            state["ids"].copy_(state["ids"].flip(0))
    assert len(built) == 1


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(32, H)
        self.register_buffer("ids", torch.arange(S) // 30)
        self.reach = 50

    def forward(self, q, k, v, attend=mt.attention):
        gates = q[..., 0].sigmoid()

        def score_mod(s, b, h, pq, pk):
            table = self.table.weight.tanh()
            return s * gates[b, pq, h] + table[(pq - pk).abs().clamp(max=31), h]

        def mask_mod(b, h, pq, pk):
            return (self.ids[pq] == self.ids[pk]) & (pq - pk < self.reach)

        return attend(q, k, v, score_mod=score_mod, mask_mod=and_masks(causal, mask_mod))


@pytest.mark.parametrize(
    "backend", ["eager", *(pytest.param(x, marks=long) for x in ("aot_eager", "inductor"))]
)
def test_compiled_functions_read_the_latest_values(backend):
    layer, counter = Layer(), CompileCounterWithBackend(backend)
    compiled, learned = torch.compile(layer, fullgraph=True, backend=counter), [layer.table.weight]
    for step, graphs in enumerate([1, 1, 2]):
        assert_near(
            both_passes(compiled, learned), both_passes(lambda *x: layer(*x, dense), learned)
        )
        assert counter.frame_count == graphs
        layer.ids = torch.arange(S) // (20 + step)
        layer.table.weight.detach().normal_()
        layer.reach = 9 if step else layer.reach


@long
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_compiled(kind):
    functions = make(kind, B, H, S)
    compiled = torch.compile(mt.attention, fullgraph=True, backend="aot_eager")
    actual = both_passes(compiled, functions.learned, **functions.keywords)
    assert_near(actual, both_passes(dense, functions.learned, **functions.keywords))


@long
def test_a_librarys_own_op_in_an_autograd_function():
    with torch.library._scoped_library("users", "FRAGMENT") as library:
        library.define("squash(Tensor x) -> Tensor")
        library.impl("squash", lambda x: x.tanh(), "CompositeExplicitAutograd")

        class Squash(torch.autograd.Function):
            @staticmethod
            def forward(x):
                return torch.ops.users.squash(x)

            @staticmethod
            def setup_context(ctx, inputs, output):
                pass

        expected = both_passes(dense, score_mod=lambda s, *_: s.tanh())
        for attend in mt.attention, torch.compile(mt.attention, fullgraph=True, backend="eager"):
            assert_near(both_passes(attend, score_mod=lambda s, *_: Squash.apply(s)), expected)


@long
def test_one_graph_serves_tables_of_any_length():
    def attend(q, ids):
        return mt.attention(q, q, q, mask_mod=lambda b, h, pq, pk: ids[pq] == ids[pk])

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=counter)
    for tokens in 40, 50, 70:
        q, ids = Q[:, :tokens].clone(), torch.randint(3, (tokens,))
        assert_near([compiled(q, ids)], [attend(q, ids)])
    assert counter.frame_count == 1


@long
def test_compiled_indexing_by_a_captured_number_and_of_numpys_arrays():
    tables, which, slopes = torch.randn(3, 4, S), torch.tensor(2), np.array([0.5, -1], np.float32)

    def reading(slopes):
        return lambda s, b, h, q, k: (
            s * slopes[h] + tables[:, which][h, k] + tables[..., which][b, h]
        )

    compiled = torch.compile(mt.attention, fullgraph=True, backend="aot_eager")
    expected = dense(Q, K, V, reading(torch.from_numpy(slopes)))
    assert_near(
        [f(Q, K, V, score_mod=reading(slopes)) for f in (mt.attention, compiled)], [expected] * 2
    )


@long
def test_what_dynamo_cannot_trace_runs_outside_the_graph():
    slopes, table = [0.5, -0.25], torch.randn(S)
    compiled = torch.compile(mt.attention, backend="aot_eager")
    actual = compiled(Q, K, V, score_mod=lambda s, b, h, q, k: s + slopes[h] * table[k])
    expected = dense(Q, K, V, lambda s, b, h, q, k: s + torch.tensor(slopes)[h] * table[k])
    assert_near([actual], [expected])


@long
@pytest.mark.parametrize("how", ["checkpoint", "compiled checkpoint", "func", "inference"])
def test_under_transforms(how):
    layer = Layer()
    expected = both_passes(lambda *x: layer(*x, dense))
    if how == "func":
        out, pull_back = torch.func.vjp(layer, Q, K, V)
        actual = out, *pull_back(DOUT)
    elif how == "inference":
        with torch.inference_mode():
            actual, expected = [layer(Q, K, V)], expected[:1]
    else:

        def again(*qkv):
            return checkpoint(layer, *qkv, use_reentrant=False)

        compiled = torch.compile(again, fullgraph=True, backend="aot_eager")
        actual = both_passes(again if how == "checkpoint" else compiled)
    assert_near(actual, expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s, b, h, q, k: torch.lgamma(s), r"aten\.lgamma cannot be traced"),
        (lambda s, b, h, q, k: s.clamp_(0), r"aten\.clamp_.* changes a tensor"),
        (lambda s, b, h, q, k: s.detach(), r"aten\.detach cannot"),
        (lambda s, b, h, q, k: s.abs() if q > k else s, "neither true nor false"),
        (lambda s, b, h, q, k: math.exp(s.abs()), "not a Python number"),
        (lambda s, b, h, q, k: GRID[0, 0][s], "index must be an integer"),
        (lambda s, b, h, q, k: s + GRID[h], r"one number, not an array of shape \(3, 4\)"),
        (lambda s, b, h, q, k: torch.ones(2, 5000)[h].sum(), "4096 terms"),
        (lambda s, b, h, q, k: s + torch.ones(2, dtype=torch.complex64)[h], "not complex64"),
    ],
)
def test_what_cannot_be_traced_says_why(function, message):
    with pytest.raises(TypeError, match=f"score_mod: .*{message}"):
        mt.attention(Q, K, V, score_mod=function)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=long)])
def test_float64_is_not_rounded(compiled):
    times = 1.7e9 + 0.3 * torch.arange(S).double()
    ticks = (times * 1e3).long()

    def mask(b, h, i, j):
        return (times[i] - times[j] <= 5.0) & (torch.add(times[j], ticks[i], alpha=-1e-3) < 0.1)

    def score(s, b, h, i, j):
        return s - (times[i] - times[j]) * 0.1 + torch.sin(ticks[j].double() / 7)

    def ours(*qkv):
        return mt.attention(*qkv, score_mod=score, mask_mod=mask)

    def theirs(*qkv):
        indices = 0, 0, torch.arange(S)[:, None], torch.arange(S)
        return mt.attention(*qkv, bias=score(0, *indices), mask=mask(*indices))

    found = both_passes(torch.compile(ours, fullgraph=True) if compiled else ours, [times])
    assert found[-1].dtype == torch.float64
    assert_near(found, both_passes(theirs, [times]))


def test_arguments_from_other_interfaces_are_explained():
    block_mask = create_block_mask(causal, None, None, S, S, device="cpu")
    with pytest.raises(TypeError, match=r"BlockMask; pass mask_mod=block_mask\.mask_mod"):
        mt.attention(Q, K, V, mask=block_mask)
    packed, lists = (Q[0], K[0], V[0], torch.tensor([0, S])), torch.arange(S)[:, None]
    with pytest.raises(ValueError, match=r"no batch dimension; pass key_indices\[None\]"):
        mt.varlen_attention(*packed, key_indices=lists)
    torch.testing.assert_close(mt.varlen_attention(*packed, key_indices=lists[None]), V[0])
