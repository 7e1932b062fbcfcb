"""meshattn.torch in one process. torch_ranks.py has what takes several."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch_ranks import manual_examples, recorded_runs

import meshattn.torch as mt
from harness.gradients import GradientOracle
from harness.reference import Meaning, Oracle, judge
from meshattn._attention import _operands, _ranks
from meshattn.torch._groups import Ranks

TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


def normal(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator).to(dtype).requires_grad_() for s in shapes]


def tokens(dtype=torch.float32):
    return normal((2, 19, 4, 16), (2, 23, 2, 16), (2, 23, 2, 16), dtype=dtype)


def array(x):
    if not isinstance(x, torch.Tensor):
        return x
    return (x.detach().float() if x.is_floating_point() else x).numpy()


def check(q, k, v, function=mt.attention, **keywords):
    """The results and every gradient, against the f64 reference."""
    out, lse = function(q, k, v, return_lse=True, **keywords)
    dout, dlse = normal(out.shape, dtype=out.dtype) + normal(lse.shape)
    inputs = {"q": q, "k": k, "v": v} | keywords
    inputs = {name: x for name, x in inputs.items() if getattr(x, "requires_grad", False)}
    gradients = torch.autograd.grad((out, lse), list(inputs.values()), (dout, dlse))
    meaning = Meaning(**{name: array(x) for name, x in keywords.items() if name != "emulate"})
    given = *(array(x.to(out.dtype)) for x in (q, k, v)), meaning, TYPES[out.dtype]
    oracle, backward = Oracle(*given), GradientOracle(*given, array(dout), array(dlse))
    verdicts = {"out": oracle.out(array(out)), "lse": oracle.lse(array(lse))}
    for name, gradient in zip(inputs, gradients, strict=True):
        verdicts[name] = backward.gradient(name, array(gradient))
    assert all(verdict.holds for verdict in verdicts.values()), verdicts


def check_against(ours, theirs, inputs):
    """`theirs` is unfused, and runs in f64 and in f32."""

    def results(function, dtype):
        out = function(*(x.to(dtype) for x in inputs))
        dout = normal(out.shape)[0].to(dtype)
        return [x.detach().numpy() for x in (out, *torch.autograd.grad(out, inputs, dout))]

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = results(theirs, torch.float64), results(theirs, torch.float32)
    for n, each in enumerate(zip(results(ours, torch.float32), *expected, strict=True)):
        assert judge(*each, "f32", 3 if n else 2).holds


def test_every_kind_of_tensor_and_its_gradient():
    bias, slopes, sinks = normal((4, 1, 23), (4,), (4,))
    check(
        *tokens(),
        causal=True,
        window=(9, -1),
        kv_positions=torch.arange(23).expand(2, -1) - 1,
        q_segments=(torch.arange(19) // 12).expand(2, -1),
        kv_segments=(torch.arange(23) // 12).expand(2, -1),
        kv_lengths=torch.tensor([23, 20]),
        mask=(torch.arange(23) != 5).expand(2, 4, 19, 23),
        bias=bias,
        alibi_slopes=slopes,
        sinks=sinks,
        dropout=0.25,
        seed=2**64 - 3,
    )


def test_the_emulator_takes_cpu_tensors():
    check(*tokens(torch.bfloat16), causal=True, emulate=True)


def test_autocast():
    def function(*arguments, **keywords):
        with torch.autocast("cpu", torch.bfloat16):
            out, lse = mt.attention(*arguments, **keywords)
        assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
        return out, lse

    q, k, v = tokens()
    check(q, k, v.detach().bfloat16(), function, causal=True)


def test_dense_tensors_are_not_copied():
    inputs = tokens()
    with recorded_runs() as runs:
        out, lse = mt.attention(*inputs, causal=True, return_lse=True)
        cotangents = torch.ones_like(out), torch.ones_like(lse)
        gradients = torch.autograd.grad((out, lse), inputs, cotangents)
    forward = [*inputs, out, lse]
    passes = forward, [*forward, *cotangents, *gradients]
    assert [run.addresses for run in runs] == [[x.data_ptr() for x in each] for each in passes]


def check_integers_out_of_range(attend, monkeypatch):
    """With no check on the host, as on a GPU. Narrowed to 32 bits, some would be in range."""
    monkeypatch.setattr(_operands, "narrow", lambda *_: {})
    q, k, v = (x.detach() for x in tokens())
    good = {"kv_lengths": torch.tensor([20, 20]), "kv_positions": torch.arange(23).repeat(2, 1)}
    expected = attend(q, k, v, causal=True, **good)
    assert expected.isfinite().all()
    for name, values in ("kv_lengths", [24, -1, 2**32 + 5]), ("kv_positions", [2**31 - 1, 2**32]):
        for value in values:
            bad = good[name].clone()
            bad[1] = value
            out = attend(q, k, v, causal=True, **good | {name: bad})
            assert torch.equal(out[0], expected[0]) and out[1].isnan().all(), (name, value)


def test_integers_out_of_range_give_nan(monkeypatch):
    check_integers_out_of_range(mt.attention, monkeypatch)


def test_empty_tensors():
    q, k, v = tokens()
    out = mt.attention(q, k[:, :0], v[:, :0], causal=True)
    assert not out.any() and not torch.autograd.grad(out.sum(), q)[0].any()
    assert mt.attention(q[:0], k[:0], v[:0], causal=True).shape == (0, 19, 4, 16)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_weights_again(reentrant):
    def layer(x):
        return mt.scaled_dot_product_attention(x, x * 2, x + 1, dropout_p=0.25).square()

    def gradient(function, seed):
        (x,) = normal((2, 4, 19, 16))
        torch.manual_seed(seed)
        function(x).sum().backward()
        return x.grad

    again = gradient(lambda x: checkpoint(layer, x, use_reentrant=reentrant), 1)
    torch.testing.assert_close(again, gradient(layer, 1))
    assert not torch.allclose(again, gradient(layer, 2))


@pytest.mark.parametrize(
    ("backend", "calls"), [("aot_eager", 1), pytest.param("inductor", 2, marks=pytest.mark.long)]
)
def test_compile(backend, calls):
    def model(q, k, v, scale, seed):
        first = mt.attention(q * 2, k, v, causal=True, scale=scale)
        heads_first = (x.transpose(1, 2) for x in (first, k, v))
        second = mt.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        third = mt.attention(q, k, v, dropout=0.25, seed=seed)
        starts = torch.tensor([0, 7, 15])
        return second.transpose(1, 2) + third + mt.varlen_attention(q[0], k[0], v[0], starts)

    compiled = torch.compile(model, fullgraph=True, backend=backend)
    # The second call makes the length, the scale and the seed symbolic.
    for length, *numbers in [(19, 0.5, 1), (17, 0.25, 2)][:calls]:
        inputs = normal((2, length, 4, 16), (2, 23, 2, 16), (2, 23, 2, 16))
        actual, expected = (
            (out := each(*inputs, *numbers), *torch.autograd.grad(out.square().sum(), inputs))
            for each in (compiled, model)
        )
        torch.testing.assert_close(actual, expected)


AHEAD, ONES = 0, np.ones(4, int)


def test_compile_follows_what_a_function_captures(monkeypatch):
    def within(reach):
        return lambda b, h, pq, pk: (pq - pk < reach * ONES[h]) & np.less_equal(pk, pq + AHEAD)

    compiled = torch.compile(mt.attention, fullgraph=True, backend="eager")
    for reach, ahead in (3, 0), (5, 0), (5, 2):
        monkeypatch.setitem(globals(), "AHEAD", ahead)
        inputs = [x.detach() for x in tokens()]
        out = compiled(*inputs, mask_mod=within(reach))
        meaning = Meaning(window=(reach - 1, ahead))
        assert Oracle(*map(array, inputs), meaning, "f32").out(array(out)).holds


@pytest.mark.parametrize(
    ("q", "kv", "keywords"),
    [
        ((2, 4, 19, 16), (2, 4, 23, 16), {"is_causal": True}),
        ((2, 4, 23, 16), (2, 2, 19, 16), {"is_causal": True, "enable_gqa": True}),
        ((2, 3, 4, 19, 16), (1, 1, 23, 16), {"attn_mask": normal((3, 1, 19, 23))[0] > -1}),
        ((4, 19, 16), (4, 23, 16), {"attn_mask": normal((19, 23))[0].detach(), "scale": 0.1}),
        ((19, 16), (23, 16), {}),
    ],
)
def test_scaled_dot_product_attention_is_torchs(q, kv, keywords):
    check_against(
        lambda *inputs: mt.scaled_dot_product_attention(*inputs, **keywords),
        lambda *inputs: F.scaled_dot_product_attention(*inputs, **keywords),
        normal(q, kv, kv),
    )


@pytest.mark.parametrize(("of_key", "of_value"), [(2, 3), (6, 2), (1, 3)])
def test_key_and_value_with_unlike_heads(of_key, of_value):
    check_against(
        lambda *inputs: mt.scaled_dot_product_attention(*inputs, enable_gqa=True),
        lambda *inputs: F.scaled_dot_product_attention(*inputs, enable_gqa=True),
        normal((2, 6, 19, 16), (2, of_key, 23, 16), (2, of_value, 23, 16)),
    )


def test_dropping_every_weight():
    inputs = normal((2, 4, 19, 16), (2, 4, 23, 16), (2, 4, 23, 16))
    actual, expected = (
        (out := each(*inputs, dropout_p=1.0), *torch.autograd.grad(out.sum(), inputs))
        for each in (mt.scaled_dot_product_attention, F.scaled_dot_product_attention)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("backend", [None, pytest.param("inductor", marks=pytest.mark.long)])
def test_torch_func(backend):
    def transformed(attend, q, k, v, bias):
        def loss(q, k, bias):
            return attend(q, k, v, bias).square().sum()

        # k and the bias are not mapped, and yet have a gradient for each item.
        each = torch.func.vmap(torch.func.grad(loss, (0, 1, 2)), (1, None, None))(q, k, bias)
        return torch.func.vmap(attend, (1, None, None, None))(q, k, v, bias), each

    def results(function, attend):
        inputs = normal((2, 3, 4, 19, 16), (2, 4, 23, 16), (2, 4, 23, 16), (1, 23))
        with torch.set_grad_enabled(not backend):
            out, each = function(attend, *inputs[:3], inputs[3].expand(19, 23))
        return out, each, () if backend else torch.autograd.grad(out.square().sum(), inputs)

    ours = torch.compile(transformed, fullgraph=True, backend=backend) if backend else transformed
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = results(transformed, F.scaled_dot_product_attention)
    torch.testing.assert_close(results(ours, mt.scaled_dot_product_attention), expected)


def test_a_gradient_from_the_log_sum_exp_alone():
    q, k, v = normal(*[(2, 19, 4, 16)] * 3)
    lse = mt.attention(q, k, v, return_lse=True)[1]
    unfused = (torch.einsum("bqhd,bkhd->bhqk", q, k) / 4).logsumexp(3)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), (q, k)) for x in (lse, unfused)))


def test_a_second_derivative_is_refused():
    q, k, v = tokens()
    (dq,) = torch.autograd.grad(mt.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dq.sum().backward()
    slope = torch.func.grad(lambda q: mt.attention(q, k, v).sum())
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.func.grad(lambda q: slope(q).sum())(q)


def test_packed_sequences():
    q_starts, k_starts = [0, 5, 5, 17], [0, 9, 11, 23]

    def one_by_one(q, k, v):
        parts = []
        for i in range(3):
            rows, keys = slice(*q_starts[i : i + 2]), slice(*k_starts[i : i + 2])
            each = [x.transpose(0, 1) for x in (q[rows], k[keys], v[keys])]
            queries, length = each[0].shape[1], each[1].shape[1]
            mask = torch.ones(queries, length, dtype=torch.bool).tril(length - queries)
            parts.append(F.scaled_dot_product_attention(*each, mask, enable_gqa=True))
        return F.pad(torch.cat(parts, 1), (0, 0, 0, 2)).transpose(0, 1)

    starts = [torch.tensor(x, dtype=torch.int32) for x in (q_starts, k_starts)]
    check_against(
        lambda *inputs: mt.varlen_attention(*inputs, *starts, causal=True),
        one_by_one,
        normal((19, 4, 16), (24, 2, 16), (24, 2, 16)),
    )


X = torch.zeros(1, 8, 2, 16)
STARTS = torch.tensor([0, 8])
sdpa, varlen = mt.scaled_dot_product_attention, mt.varlen_attention


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: mt.attention(X.numpy(), X, X), TypeError, "q must be a torch.Tensor"),
        (lambda: mt.attention(X, X[0], X), ValueError, r"k must be \[batch, tokens"),
        (lambda: mt.attention(X, X, X.half()), TypeError, "v must be of q's type"),
        (lambda: mt.attention(*[X.double()] * 3), TypeError, "not float64"),
        (lambda: mt.attention(*[X[..., :0]] * 3), ValueError, "head size of at least 1"),
        (lambda: mt.attention(X, X, X, casual=True), TypeError, "unexpected keyword.*casual"),
        (lambda: mt.attention(X, X, X, scale=X), TypeError, "scale cannot be"),
        (lambda: mt.attention(X, X, X, mesh="cp"), TypeError, "mesh must be a DeviceMesh"),
        (lambda: mt.attention(X, X, X, q_spec=("a", None, None, None)), ValueError, "no mesh"),
        (lambda: mt.attention(X, X, X, target="sm_80"), ValueError, "cannot take tensors on cpu"),
        (lambda: mt.attention(X, X, X, kv_lengths=[9]), ValueError, r"within \[0, 8\]"),
        (lambda: mt.attention(X, X, X, q_positions=[2**40] * 8), ValueError, "q_positions must"),
        (lambda: mt.attention(X, X, X, seed=-1), ValueError, "seed must be from 0"),
        (lambda: mt.attention(X, X, X, seed=X), TypeError, "int64 tensor"),
        (lambda: mt.attention(X, X, X, mask_mod=3), TypeError, "mask_mod must be a function"),
        (lambda: sdpa(X, X[:, :2], X[:, :2]), ValueError, "enable_gqa"),
        (lambda: sdpa(X, X, X[:, :3], enable_gqa=True), ValueError, "no multiple of value's 3"),
        (lambda: sdpa(X, X, X, dropout_p=1.5), ValueError, "dropout must be"),
        (lambda: torch.vmap(sdpa)(X[:0], X[:0], X[:0]), ValueError, "dimension of size 0"),
        (lambda: sdpa(X, X, X, STARTS), TypeError, "attn_mask must be of bool or a float"),
        (lambda: sdpa(X, X, X, causal=True), TypeError, "does not take causal"),
        (lambda: sdpa(STARTS, X, X), ValueError, r"query must be \[\.\.\., tokens"),
        (lambda: sdpa(X.expand(2, 8, 2, 16), X.expand(3, 8, 2, 16), X), ValueError, "broadcast"),
        (lambda: varlen(X, X, X, STARTS), ValueError, r"q must be \[tokens"),
        (lambda: varlen(*[X[0]] * 3, STARTS + 1), ValueError, "must start at 0"),
        (lambda: varlen(*[X[0]] * 3, STARTS * 1.0), TypeError, "int32 or int64"),
        (lambda: varlen(*[X[0]] * 3, STARTS, STARTS[:1]), ValueError, "has 2 entries"),
        (lambda: varlen(*[X[0]] * 3, STARTS, kv_lengths=3), TypeError, "does not take kv_lengths"),
    ],
)
def test_errors(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_tangent_is_refused_and_not_dropped():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="as k needs"):
        mt.attention(X, forward_ad.make_dual(X, X + 1), X)
    with pytest.raises(NotImplementedError, match="as v needs"):
        torch.func.jvp(lambda v: mt.attention(X, X, v), (X,), (X,))


def test_the_orders():
    def held(size, order):
        return [_ranks.indices(size, 4, rank, order).tolist() for rank in range(4)]

    assert held(16, "zigzag")[:2] == [[0, 1, 14, 15], [2, 3, 12, 13]]
    assert held(13, "zigzag") == [[0, 1], [2, 3, 12], [4, 5, 10, 11], [6, 7, 8, 9]]
    assert held(6, "striped") == [[0, 4], [1, 5], [2], [3]]
    assert held(5, "contiguous") == [[0, 1], [2, 3], [4], []]


def test_the_manuals_examples():
    names = {}
    for example in manual_examples():
        if "init_process_group" not in example:
            exec(example, names)
    assert names["out"].shape == (1001, 8, 64)


def test_torch_is_optional(python):
    script = """
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        try:
            import meshattn.torch
        except ImportError as error:
            print(error)
    """
    assert "meshattn[torch]" in python(script)


@pytest.mark.parametrize(("limits", "blocks"), [([None], 0), ([16], 16), ([12, None, 4], 16)])
def test_kernels_leave_what_the_groups_give_nccl(limits, blocks):
    def group(limit):
        options = torch.distributed.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        if limit:
            options.config.max_ctas, options.config.cga_cluster_size = limit, 0
        return SimpleNamespace(_get_backend=lambda device: SimpleNamespace(options=options))

    ranks = Ranks("[]")
    ranks.groups = [group(limit) for limit in limits]
    assert ranks.transfer_blocks(torch.device("cuda")) == blocks


def test_four_ranks_under_torchrun(request, torchrun):
    script = [Path(__file__).with_name("torch_ranks.py"), *["--long"] * request.config.option.long]
    assert torchrun(4, *script).count("passed") == 4
