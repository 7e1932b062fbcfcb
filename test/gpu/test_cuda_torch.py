"""`meshattn.torch` on CUDA tensors, in one process."""

import contextlib
import functools
import gc

import pytest
import test_torch_views as views
import torch
import torch.nn.functional as F
from hardware import DEVICE, REHEARSAL, targets
from test_torch import check, check_against, check_integers_out_of_range, normal
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch_ranks import recorded_runs

import meshattn.torch as mt
from meshattn.torch import _passes, _shortcut

LENGTH = 301
sdpa = mt.scaled_dot_product_attention


def tokens(dtype=torch.bfloat16):
    return normal((2, LENGTH, 4, 64), (2, LENGTH, 2, 64), (2, LENGTH, 2, 64), dtype=dtype)


def moved(tree, device):
    return tree_map_only(torch.Tensor, lambda x: x.to(device), tree)


def on_gpu(function):
    """Takes and gives the CPU's tensors, as the references do."""

    def run(*arguments, **keywords):
        return moved(function(*moved(arguments, DEVICE), **moved(keywords, DEVICE)), "cpu")

    return run


def side_stream():
    return contextlib.nullcontext() if REHEARSAL else torch.cuda.stream(torch.cuda.Stream())


@pytest.mark.parametrize("target", [None, *targets()[1:]])
def test_eager(target):
    attend = functools.partial(mt.attention, target=target, emulate=REHEARSAL and bool(target))
    check(*tokens(), on_gpu(attend), causal=True)


def test_integers_out_of_range_give_nan(monkeypatch):
    check_integers_out_of_range(on_gpu(mt.attention), monkeypatch)


def test_every_kind_of_tensor():
    bias, slopes, sinks = normal((4, 1, LENGTH), (4,), (4,))
    ids = (torch.arange(LENGTH) // 130).expand(2, -1)
    check(
        *tokens(torch.float16),
        on_gpu(mt.attention),
        causal=True,
        kv_positions=torch.arange(LENGTH).expand(2, -1) - 1,
        q_segments=ids,
        kv_segments=ids,
        kv_lengths=torch.tensor([LENGTH, 280]),
        mask=(torch.arange(LENGTH) != 5).expand(2, 4, LENGTH, -1),
        bias=bias,
        alibi_slopes=slopes,
        sinks=sinks,
        dropout=0.25,
        seed=2**64 - 3,
    )


def test_strided_unaligned_and_empty_tensors():
    def attend(q, k, v, **keywords):
        q = q.transpose(1, 2).contiguous().transpose(1, 2)
        k = torch.stack([k, k + 1], 4).flatten(3)[..., ::2]
        v = F.pad(v.flatten(), (1, 0))[1:].view(v.shape)
        return mt.attention(q, k, v, **keywords)

    check(*tokens(), on_gpu(attend), causal=True)
    q, k, v = tokens()
    out = on_gpu(mt.attention)(q, k[:, :0], v[:, :0], causal=True)
    assert not out.any() and not torch.autograd.grad(out.sum(), q)[0].any()
    assert on_gpu(mt.attention)(q[:0], k[:0], v[:0], causal=True).shape == (0, *q.shape[1:])


def test_autocast_and_checkpointing():
    def attend(*arguments, **keywords):
        with torch.autocast(DEVICE, torch.bfloat16):
            out, lse = checkpoint(mt.attention, *arguments, use_reentrant=False, **keywords)
        assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
        return out, lse

    check(*tokens(torch.float32), on_gpu(attend), causal=True)


def test_a_side_stream():
    def attend(*tensors, **keywords):
        late = [torch.full_like(x, torch.nan) for x in tensors]
        if not REHEARSAL:
            # Work on any other stream would not wait for this, and so read the NaNs.
            torch.cuda._sleep(10**8)
        return mt.attention(*map(torch.Tensor.copy_, late, tensors), **keywords)

    # The second turn has no code to load.
    for _ in range(2):
        with side_stream():
            check(*tokens(), on_gpu(attend), causal=True)


@pytest.mark.parametrize(
    ("queries", "kv_heads", "keywords"),
    [(150, 4, {"is_causal": True}), (77, 2, {"is_causal": True, "enable_gqa": True})],
)
def test_scaled_dot_product_attention_is_torchs(queries, kv_heads, keywords):
    check_against(
        functools.partial(on_gpu(sdpa), **keywords),
        functools.partial(F.scaled_dot_product_attention, **keywords),
        normal((2, 4, queries, 64), *[(2, kv_heads, 150, 64)] * 2),
    )


@pytest.mark.parametrize("layout", [views.fused, views.cache, views.expanded])
def test_views_are_read_in_place(layout):
    def same_view(x):
        whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(DEVICE)
        return whole.as_strided(x.shape, x.stride(), x.storage_offset())

    inputs, (dout,) = list(map(same_view, layout())), normal((views.B, views.H, views.S, views.D))
    dout = dout.detach().to(inputs[0])
    with recorded_runs() as runs:
        actual = views.results(sdpa, inputs, dout, is_causal=True)
    assert [run.addresses[:3] for run in runs] == [[x.data_ptr() for x in inputs]] * 2
    dense = views.results(sdpa, [x.contiguous() for x in inputs], dout, is_causal=True)
    torch.testing.assert_close(actual, dense, rtol=2**-7, atol=2**-10)


def test_packed_sequences():
    starts = torch.tensor([0, 130, 130, 131, LENGTH], dtype=torch.int32)

    def attend(q, k, v, q_segments, kv_segments, **keywords):
        out, lse = mt.varlen_attention(q[0], k[0], v[0], starts.to(DEVICE), **keywords)
        return out[None], lse[None]

    ids = torch.bucketize(torch.arange(LENGTH), starts, right=True)[None]
    check(*(x[:1] for x in tokens()), on_gpu(attend), causal=True, q_segments=ids, kv_segments=ids)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor(mode):
    def model(q, k, v, **keywords):
        out, lse = mt.attention(-q, -k, -v, **keywords)
        return -out, lse

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, mode=mode)
    # That mode warms up, captures, and then replays, here on other values.
    for turn in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        check(*(x.roll(turn, 1) for x in tokens()), on_gpu(compiled), causal=True)


def captured(step):
    """A function that replays `step`, and gives its results."""
    if REHEARSAL:
        return step
    torch.cuda.synchronize()
    with side_stream():
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    return lambda: (graph.replay(), results)[1]


def heads_first(q, k, v):
    tensors = (x.transpose(1, 2) for x in (q[:, :77], k, v))
    return sdpa(*tensors, is_causal=True, enable_gqa=True)


# Some need a tensor that the adapter makes: positions, or the seed.
CALLS = {
    "causal": functools.partial(mt.attention, causal=True),
    "dropout": functools.partial(mt.attention, dropout=0.25, seed=3),
    "top_left": heads_first,
}


def test_each_replay_of_a_graph_drops_other_weights():
    q, k, v = (x.detach().to(DEVICE) for x in tokens())
    replay = captured(lambda: mt.attention(q, k, v, dropout=0.5))
    assert not torch.equal(replay().clone(), replay())


def test_a_graph_outlives_the_adapters_cache():
    q, k, v = (x.detach().to(DEVICE) for x in tokens())
    replay = captured(lambda: mt.attention(q, k, v, softcap=7.0))
    first = replay().clone()
    for cache in _passes._passes, _passes._programs, _passes._bound, _shortcut._kinds:
        cache.clear()
    gc.collect()
    assert torch.equal(replay(), first)


@pytest.mark.parametrize("call", CALLS)
def test_a_graph_replays_both_passes_on_new_values(call):
    leaves = [x.detach().to(DEVICE).requires_grad_() for x in tokens()]

    def step():
        out = CALLS[call](*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, out.detach())

    replay = captured(step)
    for _ in range(2):
        for x in leaves:
            x.data.copy_(x.data.roll(1, 1))
        torch.testing.assert_close(replay(), step(), rtol=2**-7, atol=2**-10)
