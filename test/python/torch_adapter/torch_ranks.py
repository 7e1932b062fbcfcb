"""What each of four processes checks under torchrun. test_torch.py launches them."""

import contextlib
import copy
import datetime
import itertools
import re
import sys
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch_layouts
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import meshattn.torch as mt
from devtool.environment import ROOT
from harness.manual import run_examples
from harness.reference import judge
from meshattn._runtime import _rank
from meshattn.torch import _passes, _shortcut

STRATEGIES = ("auto", "all_gather", "ring", "ulysses", "hybrid", "split_kv", "fetch")
ORDERS = ("zigzag", "striped", "contiguous")
MANUAL = ROOT / "docs/pytorch.md"


def manual_examples():
    return re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)


class Run(NamedTuple):
    # Of the arguments, then the results.
    addresses: list[int]
    artifact: bytes
    # How many more kernels move a tensor than if all were dense.
    copies: int


@contextlib.contextmanager
def recorded_runs():
    runs, copies, build, program = [], {}, _passes.build_artifact, _rank.Program

    def build_both(source, *others):
        artifact = build(source, *others)
        dense = build(
            re.sub(rb"(, )?exec.strides = (affine_map<.*?\)>|#spmd.sizes<.*?>)", b"", source),
            *others,
        )
        copies[artifact] = sum(
            artifact.count(x) - dense.count(x) for x in (b"linalg.generic", b"exec.view")
        )
        return artifact

    class Recording:
        def __init__(self, session, data):
            self.program, self.data = program(session, data), data
            self.size_names, self.artifact = self.program.size_names, self.program.artifact

        def run(self, sizes, shards, *others):
            runs.append(Run(list(shards), self.data, copies[self.data]))
            self.program.run(sizes, shards, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_rank, "Program", Recording)
        patch.setattr(_passes, "build_artifact", build_both)
        for cache in "_passes", "_programs":
            patch.setattr(_passes, cache, type(_passes._passes)(max_count=256))
        for module, cache in (_shortcut, "_kinds"), (_passes, "_bound"):
            patch.setattr(module, cache, type(_shortcut._kinds)())
        yield runs


def normal(*shape):
    """The same on every rank, as all draw alike."""
    return torch.randn(shape)


def unfused(q, k, v, causal=True, bias=0, sinks=None):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[3] ** 0.5 + bias
    seen = torch.ones(scores.shape[2:], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    scores = scores.masked_fill(~seen, -torch.inf) if causal else scores
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3)[..., : k.shape[1]], v)


def expect(function, inputs, dout):
    """The output and the inputs' gradients, in f64 and in f32."""

    def results(dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = function(*leaves)
        return [out, *torch.autograd.grad(out, leaves, dout.to(dtype))]

    return list(zip(results(torch.float64), results(torch.float32), strict=True))


def check(case, results, expected):
    for n, (actual, references) in enumerate(zip(results, expected, strict=True)):
        verdict = judge(*(x.detach().numpy() for x in (actual, *references)), "f32", 3 if n else 2)
        assert verdict.holds, f"{case}, result {n}: {verdict}"


def summed(tensor, mesh):
    dist.all_reduce(tensor, group=mesh.get_group())
    return tensor


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (torch.nn.Linear(64, n) for n in (64, 32, 32, 64))

    def forward(self, x, attend=mt.attention, **keywords):
        q, k, v = (each(x).unflatten(2, (-1, 16)) for each in (self.q, self.k, self.v))
        return self.o(attend(q, k, v, causal=True, **keywords).flatten(2))


def check_layer(mesh, cases, prepare=copy.copy):
    layer = Layer()
    weights = dict(layer.named_parameters())

    def whole(x, *values):
        replaced = dict(zip(weights, values, strict=True))
        return torch.func.functional_call(layer, replaced, (x, unfused))

    run = prepare(layer)
    for strategy, order, length in cases:
        x, dout = normal(2, length, 64).requires_grad_(), normal(2, length, 64)
        expected = expect(whole, [x, *weights.values()], dout)
        out = layer(x)
        check("one", [out, *torch.autograd.grad(out, [x, *weights.values()], dout)], expected)
        own, own_dout = (mt.shard(each, mesh, order=order) for each in (x, dout))
        out = run(own, mesh=mesh, strategy=strategy, order=order)
        dx, *dweights = torch.autograd.grad(out, [own, *weights.values()], own_dout)
        results = [mt.unshard(each, mesh, order=order) for each in (out, dx)]
        check((strategy, order, length), results + [summed(w, mesh) for w in dweights], expected)


def check_other_tensors(mesh):
    """A bias of this rank's queries, sinks that all hold, and a function of the positions."""
    inputs = [normal(2, 13, 4, 16), normal(2, 21, 2, 16), normal(2, 21, 2, 16)]
    inputs += [normal(4, 13, 21), normal(4)]
    dout = normal(2, 13, 4, 16)
    visible = (torch.arange(13)[:, None] + 8 >= torch.arange(21)) & (torch.arange(21) != 3)
    hidden = torch.where(visible, 0, -torch.inf)
    expected = expect(lambda q, k, v, b, s: unfused(q, k, v, False, b + hidden, s), inputs, dout)
    how = {"mesh": mesh, "order": "zigzag"}
    own = [mt.shard(x, **how).requires_grad_() for x in inputs[:4]] + [inputs[4].requires_grad_()]
    out = mt.attention(
        *own[:3],
        bias=own[3],
        sinks=own[4],
        q_segments=torch.zeros(13, dtype=torch.int64),
        kv_segments=torch.where(mt.positions(21, **how) == 3, -1, 0),
        kv_positions=mt.positions(21, **how),
        mask_mod=lambda b, h, pq, pk: pk <= pq,
        strategy="ring",
        **how,
    )
    *split, dsinks = torch.autograd.grad(out, own, mt.shard(dout, **how))
    results = [mt.unshard(x, **how) for x in (out, *split)]
    check("other tensors", [*results, summed(dsinks, mesh)], expected)

    # A mask of this rank's keys, for all queries.
    kept = torch.arange(21) % 3 > 0
    out = mt.attention(*own[:3], mask=mt.shard(kept, dim=0, **how), **how)
    alone = unfused(*inputs[:3], False, torch.where(kept, 0, -torch.inf))
    torch.testing.assert_close(mt.unshard(out, **how), alone)

    heads_first = [x.transpose(1, 2) for x in inputs[:3]]
    options = {"is_causal": True, "enable_gqa": True}
    own = (mt.shard(x, mesh, dim=2) for x in heads_first)
    out = mt.scaled_dot_product_attention(*own, mesh=mesh, **options)
    theirs = torch.nn.functional.scaled_dot_product_attention(*heads_first, **options)
    torch.testing.assert_close(mt.unshard(out, mesh, dim=2), theirs)


def check_views(mesh, strategies):
    """Each rank's shards lie in a way of their own. Only what is sent is copied."""
    rank = mesh.get_local_rank()
    inputs = [normal(2, 32, 4, 16) for _ in range(4)]
    expected = expect(unfused, inputs[:3], inputs[3])
    dense = [mt.shard(x, mesh, order="zigzag") for x in inputs]
    *own, dout = [
        torch.stack(dense, 2).unbind(2),
        dense,
        [x.transpose(1, 2).contiguous().transpose(1, 2) for x in dense],
        [torch.cat([x, x * torch.nan], 1)[:, :8] for x in dense],
    ][rank]
    own = [x.detach().requires_grad_() for x in own]
    for strategy in strategies:
        with recorded_runs() as runs:
            out = mt.attention(*own, causal=True, mesh=mesh, order="zigzag", strategy=strategy)
            results = [out, *torch.autograd.grad(out, own, dout)]
        assert all(run.addresses[:3] == [x.data_ptr() for x in own] for run in runs)
        if strategy in ("ring", "all_gather"):
            assert runs[0].copies == (0 if rank == 1 else 2)
        check(strategy, [mt.unshard(x, mesh, order="zigzag") for x in results], expected)


def check_lengths_compile_once(mesh):
    for strategy, lengths in ("ring", (3, 32, 70)), ("auto", (64, 131)):
        with recorded_runs() as runs:
            check_layer(mesh, [(strategy, "zigzag", length) for length in lengths])
        # Each pass, on one device and on the mesh.
        assert len({id(run.artifact) for run in runs}) == 4


def check_a_ring_step_is_one_batch(mesh):
    """NCCL makes each batch one kernel, and only a step's first could overlap its compute."""
    own = [mt.shard(normal(1, 32, 2, 16), mesh).requires_grad_() for _ in range(3)]
    sizes, send = [], dist.batch_isend_irecv
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "batch_isend_irecv", lambda ops: sizes.append(len(ops)) or send(ops))
        out = mt.attention(*own, mesh=mesh, strategy="ring")
        assert sizes == [4, 4, 4]
        out.sum().backward()
    out_for_totals, back_with_gradients = [4, 4, 4], [4, 8, 4, 4]
    assert sizes[3:] == out_for_totals + back_with_gradients


def check_tables_on_uneven_shards(grid):
    q, k, v = (normal(3, 9, 3, 16) for _ in range(3))
    by_row, by_head = [0.5, -1.0, 2.0], [0.25, 1.0, -0.5]
    rows, heads = (slice(2 * n, 2 * n + 2) for n in grid.get_coordinate())

    def attend(by_head):
        return mt.attention(
            *(x[rows, :, heads] for x in (q, k, v)),
            score_mod=lambda score, b, h, pq, pk: score + by_row[b] * by_head[h] * pk,
            mesh=grid,
            q_spec=("dp", None, "cp", None),
        )

    bias = torch.outer(*map(torch.tensor, (by_row, by_head)))[..., None, None] * torch.arange(9)
    torch.testing.assert_close(attend(by_head), unfused(q, k, v, False, bias)[rows, :, heads])
    with pytest.raises(ValueError, match="score_mod"):
        attend(by_head[:2])
    with pytest.raises(ValueError, match="disagree on score_mod"):
        attend([0.0, 0.0, 0.0] if dist.get_rank() == 3 else by_head)


def check_dtensors(mesh, q_placements, kv_placements, attend=mt.attention, **keywords):
    inputs = [normal(2, 23, 4, 16), normal(2, 23, 2, 16), normal(2, 23, 2, 16)]
    dout = normal(2, 23, 4, 16)
    placements = q_placements, kv_placements, kv_placements
    leaves = [
        distribute_tensor(x, mesh, each).requires_grad_()
        for x, each in zip(inputs, placements, strict=True)
    ]
    out, lse = attend(*leaves, causal=True, return_lse=True, **keywords)
    assert out.placements == tuple(q_placements)
    gradients = torch.autograd.grad(out, leaves, distribute_tensor(dout, mesh, q_placements))
    results = [x.full_tensor() for x in (out, *gradients)]
    check((placements, keywords), results, expect(unfused, inputs, dout))
    alone = mt.attention(*inputs, causal=True, return_lse=True)[1]
    torch.testing.assert_close(lse.full_tensor(), alone)


def check_drawn_seeds(mesh):
    """The generators differ, and the first rank's decides in both passes."""
    *inputs, dout = (normal(2, 32, 2, 16).requires_grad_() for _ in range(4))
    own = [mt.shard(x, mesh) for x in inputs]
    with torch.random.fork_rng():
        for step in 0, 100:
            torch.manual_seed(step)
            whole = mt.attention(*inputs, dropout=0.5)
            expected = [
                mt.shard(x, mesh) for x in (whole, *torch.autograd.grad(whole, inputs, dout))
            ]
            torch.manual_seed(step + dist.get_rank())
            out = mt.attention(*own, dropout=0.5, mesh=mesh, strategy="ring")
            gradients = torch.autograd.grad(out, own, mt.shard(dout, mesh))
            torch.testing.assert_close([out, *gradients], expected)


def check_helpers(mesh):
    rank = mesh.get_local_rank()
    chunks = [2 * rank, 2 * rank + 1, 14 - 2 * rank, 15 - 2 * rank]
    assert mt.positions(16, mesh, order="zigzag").tolist() == chunks
    for order, length in itertools.product(ORDERS, (2, 13)):
        x = normal(3, length, 2).requires_grad_()
        whole = mt.unshard(mt.shard(x, mesh, order=order), mesh, order=order)
        assert torch.equal(whole, x)
        assert torch.equal(summed(torch.autograd.grad(whole, x, whole)[0], mesh), x)


def check_errors(line, grid):
    """Rank 2 is the odd one. After each error the ranks are still in step."""
    x, odd = normal(1, 8, 2, 16), dist.get_rank() == 2
    usual = {"q": x, "k": x, "v": x, "mesh": line, "dropout": 0.25, "kv_lengths": [32], "seed": 0}
    first = mt.attention(**usual)
    for change, kind, message in [
        ({"q": normal(1, 9, 2, 16)}, ValueError, r"dimension 1 of q.*\[8, 8, 9, 8\]"),
        ({"v": normal(1, 8, 2, 8)}, ValueError, "dimension 3 of v"),
        (
            {"k": x.half()},
            ValueError,
            "the type of k: it is float32 on rank 0 and float16 on rank 2",
        ),
        ({"causal": True}, ValueError, "disagree on causal"),
        ({"strategy": "rung"}, ValueError, "disagree on strategy"),
        ({"seed": 1}, ValueError, "disagree on seed"),
        ({"seed": None}, ValueError, "disagree on seed being left out"),
        ({"sinks": [0, 0]}, ValueError, "the tensors given"),
        ({"mask_mod": lambda b, h, pq, pk: pk > 0}, ValueError, "disagree on mask_mod"),
        ({"v": x.clone().requires_grad_()}, ValueError, "need gradients"),
        ({"q": None}, TypeError, "q must be a torch.Tensor"),
        ({"q": x[0]}, ValueError, "q must be .batch"),
        ({"scale": object()}, TypeError, "scale cannot be"),
        ({"target": "sm_80"}, ValueError, "cannot take tensors on cpu"),
        ({"kv_lengths": [33]}, ValueError, r"within \[0, 32\]"),
    ]:
        with pytest.raises(kind, match=message):
            mt.attention(**(usual | change if odd else usual))
        assert torch.equal(mt.attention(**usual), first)

    with pytest.raises(ValueError, match="enable_gqa"):
        mt.scaled_dot_product_attention(x, x[:, : 2 if odd else 8], x, mesh=line)
    with pytest.raises(ValueError, match="disagree on order"):
        mt.unshard(x, line, order="zigzag" if odd else "striped")
    with pytest.raises(ValueError, match="dim is 7"):
        mt.unshard(x, line, dim=7 if odd else 1)
    with pytest.raises(ValueError, match="disagree on which function"):
        mt.unshard(x, line) if odd else mt.attention(**usual)
    partial, split = (DTensor.from_local(x, line, [each]) for each in (Partial(), Shard(1)))
    for call, kind, message in [
        (lambda: mt.attention(x, x, x, mesh=grid), ValueError, "q_spec must say"),
        (lambda: mt.attention(x, x, x, mesh=line, emulate=True), ValueError, "no DeviceMesh"),
        (lambda: mt.attention(x, x, x, mesh=line, bias=x[0, :, 0, :8]), ValueError, "all 32 keys"),
        (lambda: mt.attention(split, x, x), TypeError, "all be DTensors"),
        (lambda: mt.attention(partial, split, split), ValueError, "Shard or Replicate"),
        (lambda: mt.attention(split, split, split, mesh=grid), ValueError, "not the one"),
        (lambda: mt.shard(x, grid), ValueError, "one axis"),
    ]:
        with pytest.raises(kind, match=message):
            call()


def check_migrated_ulysses(mesh):
    names = run_examples("migrating.md", "From a hand-written Ulysses layer")
    q, k, v, dout = (mt.shard(normal(2, 20, n, 16), mesh).requires_grad_() for n in (8, 4, 4, 8))
    outputs = [names[layer](q, k, v, mesh) for layer in ("from_ulysses", "by_hand")]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(out, (q, k, v), dout) for out in outputs))


def main(long):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=240))
    torch.manual_seed(0)
    line = init_device_mesh("cpu", (4,), mesh_dim_names=("cp",))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
    (example,) = (text for text in manual_examples() if "init_process_group" in text)
    packed = re.findall(r"```py\n(import meshattn as ma.*?)```", MANUAL.read_text(), re.DOTALL)[0]
    exec(re.sub(r"dist.\w+_process_group.*", "", example) + packed, {})
    check_helpers(line)
    with torch.random.fork_rng():
        check_errors(line, grid)
    cases = zip(STRATEGIES, itertools.cycle(ORDERS), itertools.cycle((32, 29)))
    check_layer(line, itertools.product(STRATEGIES, ORDERS, (3, 29, 256)) if long else cases)
    check_other_tensors(line)
    check_lengths_compile_once(line)
    check_drawn_seeds(line)
    check_views(line, STRATEGIES if long else ("ring", "ulysses"))
    check_a_ring_step_is_one_batch(line)
    check_tables_on_uneven_shards(grid)
    check_migrated_ulysses(line)
    check_dtensors(grid, [Shard(0), Shard(1)], [Shard(0), Shard(1)], strategy="ulysses")
    check_dtensors(grid, [Shard(2), Replicate()], [Shard(2), Shard(1)])
    check_dtensors(grid, [Shard(1), Shard(1)], [Replicate(), Replicate()])

    # Two sub-meshes make different calls, and then the ranks of one make them alone.
    row = grid["cp"]
    check_layer(row, [("ring", "zigzag", 32 + 3 * grid.get_local_rank("dp"))])
    torch.manual_seed(1)
    single = init_device_mesh("cpu", (4, 1), mesh_dim_names=("dp", "cp"))["cp"]
    check_layer(single, [("ring", "zigzag", 29)])
    pair = DeviceMesh("cpu", [3, 1])
    if pair.get_coordinate() is None:
        with pytest.raises(ValueError, match="not a rank of the mesh"):
            mt.attention(*[normal(1, 8, 2, 16)] * 3, mesh=pair)
    else:
        check_layer(pair, [("all_gather", "striped", 29)])
    torch.manual_seed(2)
    torch_layouts.check_all(line, grid, single, long)

    def compiled(function):
        return torch.compile(function, fullgraph=True, backend="inductor" if long else "eager")

    check_layer(line, [("ring", "zigzag", 32)], compiled)
    if long:

        def attend(*arguments, **keywords):
            # A compiled graph needs a cotangent for each DTensor result that has a gradient.
            out, lse = mt.attention(*arguments, **keywords)
            return out, lse.detach()

        check_dtensors(line, [Shard(1)], [Shard(1)], compiled(attend))
        x, odd = normal(1, 8, 2, 16), dist.get_rank() == 2
        with pytest.raises(ValueError, match="disagree on causal"):
            compiled(mt.attention)(x, x, x, mesh=line, causal=odd)
        for fullgraph in True, False:
            torch.compiler.reset()
            with pytest.raises(Exception, match="q must be" if odd else "on rank 2"):
                torch.compile(mt.attention, fullgraph=fullgraph)(
                    x[0] if odd else x, x, x, mesh=line
                )
            mt.attention(x, x, x, mesh=line)
    dist.barrier()
    dist.destroy_process_group()
    print("passed")


if __name__ == "__main__":
    main("--long" in sys.argv)
