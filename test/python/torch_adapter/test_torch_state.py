"""What meshattn.torch reads besides its arguments: the generator, settings and captured values."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter
from torch._functorch import config
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import meshattn.torch as mt

N = 16
Q, K, DOUT = torch.randn(3, 1, 2, N, N, generator=torch.Generator().manual_seed(0))
sdpa = mt.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def no_compiled_graphs():
    torch.compiler.reset()


def dropped(v, **keywords):
    return sdpa(Q, K, v, dropout_p=0.5, **keywords)


def check_dropout(function):
    """With V = I the output is the weights that are left, so dV is its transpose times dout."""
    outputs = []
    for seed in 1, 2, 1:
        torch.manual_seed(seed)
        v = torch.eye(N).repeat(1, 2, 1, 1).requires_grad_()
        out = function(v)
        state = torch.get_rng_state()
        (dv,) = torch.autograd.grad(out, v, DOUT)
        assert torch.equal(state, torch.get_rng_state())
        torch.testing.assert_close(dv, out.mT @ DOUT)
        assert 0.4 < (out == 0).float().mean() < 0.6
        outputs.append(out)
    assert torch.equal(outputs[0], outputs[2]) and not torch.equal(*outputs[:2])


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_each_call_draws_a_seed(backend):
    def twice(x):
        return [mt.attention(x, x, x, dropout=0.5), mt.attention(x, x, x, dropout=0.5, seed=None)]

    def draw(function):
        torch.manual_seed(0)
        return function(Q) + function(Q)

    results = draw(torch.compile(twice, fullgraph=True, backend=backend) if backend else twice)
    assert len({x.numpy().tobytes() for x in results}) == 4
    torch.testing.assert_close(results, draw(twice))


def test_vmap_obeys_its_randomness():
    values = K.expand(2, *K.shape)
    assert torch.equal(*torch.vmap(dropped, randomness="same")(values))
    assert not torch.equal(*torch.vmap(dropped, randomness="different")(values))


def between_layers(v, attend=dropped):
    """With activations that a budget gains by recomputing."""
    return attend(v @ torch.eye(N)) @ torch.eye(N)


def own_seed(v):
    return between_layers(v, functools.partial(dropped, seed=torch.randint(2**62, (3,))[1]))


def checkpointed(v):
    return checkpoint(between_layers, v, use_reentrant=False)


@pytest.mark.parametrize(
    "backend", ["aot_eager_decomp_partition", pytest.param("inductor", marks=pytest.mark.long)]
)
@pytest.mark.parametrize(
    ("function", "budget"),
    [(dropped, 0.3), (between_layers, 0), (own_seed, 0.1), (checkpointed, 1), (checkpointed, 0)],
)
def test_a_memory_budget_does_not_draw_again(function, budget, backend):
    with config.patch(activation_memory_budget=budget):
        check_dropout(torch.compile(function, fullgraph=True, backend=backend))


def test_the_default_partitioner():
    check_dropout(torch.compile(between_layers, fullgraph=True, backend="aot_eager"))


def test_a_call_with_no_gradient_is_not_drawn_again():
    def model(weight):
        return weight * dropped(K)

    weight = torch.ones_like(K).requires_grad_()
    with config.patch(activation_memory_budget=0):
        out = torch.compile(model, fullgraph=True, backend="aot_eager_decomp_partition")(weight)
        torch.testing.assert_close(torch.autograd.grad(out.sum(), weight)[0], out)


def test_a_draw_that_cannot_be_kept_is_refused():
    compiled = torch.compile(own_seed, fullgraph=True, backend="aot_eager")
    with (
        config.patch(activation_memory_budget=0),
        pytest.raises(Exception, match="draw seed again"),
    ):
        compiled(K.clone().requires_grad_())


@pytest.mark.parametrize(
    ("saved", "preserve", "backend"),
    [(True, False, None), (False, True, None), (True, True, "aot_eager_decomp_partition")],
)
def test_selective_checkpointing(saved, preserve, backend):
    ops = [torch.ops.meshattn.attention.default] * saved
    contexts = functools.partial(create_selective_checkpoint_contexts, ops)

    def function(v):
        how = {"use_reentrant": False, "preserve_rng_state": preserve, "context_fn": contexts}
        out = checkpoint(between_layers, v, **how)
        if not preserve:
            # The recomputation moves the generator on, as it does for PyTorch's own ops.
            state = torch.get_rng_state()
            v.register_hook(lambda _: torch.set_rng_state(state))
        return out

    check_dropout(torch.compile(function, fullgraph=True, backend=backend) if backend else function)


def test_deterministic_algorithms(monkeypatch):
    asked, run = [], mt.pack

    def pack(*arguments, **keywords):
        packed = run(*arguments, **keywords)
        asked.append('"deterministic": true' in packed.options)
        return packed

    monkeypatch.setattr(mt._shortcut, "pack", pack)
    monkeypatch.setattr(mt._shortcut, "_kinds", type(mt._shortcut._kinds)())
    try:
        for mode in True, False:
            torch.use_deterministic_algorithms(mode)
            sdpa(Q, K, K)
    finally:
        torch.use_deterministic_algorithms(False)
    assert asked == [True, False]


REACH = 0


def global_reach():
    return REACH


def reads_through_a_call(b, h, pq, pk):
    return abs(pq - pk) <= global_reach()


class Local(torch.nn.Module):
    def mask_mod(self, b, h, pq, pk):
        return abs(pq - pk) <= self.reach


class Buffered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("reach", torch.zeros(()))

    def forward(self, b, h, pq, pk):
        return abs(pq - pk) <= self.reach.item()


def within(reaches, b, h, pq, pk):
    return abs(pq - pk) <= reaches[h]


def captured(kind):
    """A mask function, and a function that sets its reach."""
    array, tensor, items = np.zeros(2, int), torch.zeros(()), [0, 0]
    options, module, buffered, cell = SimpleNamespace(reach=0), Local(), Buffered(), 0

    def change(reach):
        nonlocal cell
        global REACH
        if kind == "array":
            array[:] = reach
        elif kind == "tensor":
            tensor.fill_(reach)
        elif kind == "partial":
            items[:] = reach, reach
        elif kind == "attribute":
            options.reach = reach
        elif kind == "method":
            module.reach = reach
        elif kind == "module":
            buffered.reach = torch.tensor(reach)
        elif kind == "cell":
            cell = reach
        else:
            REACH = reach

    return {
        "array": lambda b, h, pq, pk: abs(pq - pk) <= array[h],
        "tensor": lambda b, h, pq, pk: abs(pq - pk) <= tensor.item(),
        "partial": functools.partial(within, items),
        "attribute": lambda b, h, pq, pk: abs(pq - pk) <= options.reach,
        "method": module.mask_mod,
        "module": buffered,
        "cell": lambda b, h, pq, pk: abs(pq - pk) <= cell,
        "global": reads_through_a_call,
    }[kind], change


def check_reach(out, reach):
    mask = abs(torch.arange(N)[:, None] - torch.arange(N)) <= reach
    torch.testing.assert_close(out, F.scaled_dot_product_attention(Q, K, DOUT, mask))


KINDS = ["array", "tensor", "partial", "attribute", "method", "module", "cell", "global"]


@pytest.mark.parametrize("kind", KINDS)
def test_compile_follows_what_a_function_reads(kind):
    mask_mod, change = captured(kind)
    counter = CompileCounter()
    compiled = torch.compile(sdpa, fullgraph=True, backend=counter)
    for reach in 2, 5, 2:
        change(reach)
        check_reach(compiled(Q, K, DOUT, mask_mod=mask_mod), reach)
    assert counter.frame_count == 2


@pytest.mark.parametrize("kind", KINDS)
def test_compile_follows_a_change_inside_the_graph(kind):
    mask_mod, change = captured(kind)

    @torch.compile(backend="eager")
    def model():
        change(5)
        return sdpa(Q, K, DOUT, mask_mod=mask_mod)

    change(2)
    check_reach(model(), 5)


@pytest.mark.parametrize("changed", ["tensor", "array"])
def test_compile_follows_a_change_to_memory_that_an_array_and_a_tensor_share(changed):
    tensor = torch.zeros(3, dtype=torch.int64)
    array = tensor.numpy()[1:]
    written, read = (tensor, array) if changed == "tensor" else (array, tensor)

    def mask_mod(b, h, pq, pk):
        return abs(pq - pk) <= read[1].item()

    @torch.compile(backend="eager")
    def model():
        written[:] = 5
        return sdpa(Q, K, DOUT, mask_mod=mask_mod)

    check_reach(model(), 5)


def test_a_function_that_is_defined_in_the_compiled_one():
    class Layer(Local):
        def forward(self, q, more):
            self.calls = 1
            extra = q.shape[2] - N + more
            inner = functools.partial(self.mask_mod, 0)
            return sdpa(
                q, K, DOUT, mask_mod=lambda b, h, pq, pk: inner(h, pq, pk) | (abs(pq - pk) <= extra)
            )

    layer = Layer()
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    for layer.reach, more in (2, 0), (5, 0), (2, 5):
        check_reach(compiled(Q, more), max(layer.reach, more))


def test_compiled_offsets_are_checked():
    compiled = torch.compile(mt.varlen_attention, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="cu_seqlens_q must start at 0"):
        compiled(Q[0], K[0], K[0], torch.tensor([0, 3]))


def test_kernels_run_on_pytorchs_threads_but_not_in_a_forks_child(python):
    python("""
        import os, signal, warnings, torch
        import meshattn.torch as mt

        torch.set_num_threads(2)
        x = torch.randn(1, 4, 512, 32)
        expected = torch.nn.functional.scaled_dot_product_attention(x, x, x).numpy()
        mt.scaled_dot_product_attention(x[:, :1, :1], x[:, :1, :1], x[:, :1, :1])
        threads = set(os.listdir("/proc/self/task"))
        assert np.allclose(mt.scaled_dot_product_attention(x, x, x), expected, atol=1e-5)
        assert set(os.listdir("/proc/self/task")) <= threads
        warnings.simplefilter("ignore")
        if not (child := os.fork()):
            signal.alarm(60)
            out = mt.scaled_dot_product_attention(x, x, x).numpy()
            os._exit(not np.allclose(out, expected, atol=1e-5))
        assert os.waitpid(child, 0)[1] == 0
    """)
