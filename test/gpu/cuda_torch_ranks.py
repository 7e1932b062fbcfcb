"""What each rank checks of `meshattn.torch`. test_cuda_processes.py launches them."""

import contextlib
import datetime
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch_ranks
from hardware import DEVICE, GPUS, RANK, RANKS, REHEARSAL, SECONDS, STRATEGIES
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import meshattn.torch as mt
from harness.floats import random_normal
from harness.gradients import GradientOracle
from harness.reference import Meaning, Oracle

LENGTH = 301
ARRAYS = [
    random_normal(np.random.default_rng(seed), "bf16", (2, LENGTH, heads, 64))
    for seed, heads in enumerate((4, 2, 2, 4))
]


@pytest.fixture(scope="module")
def mesh():
    """The ranks agree on each call over NCCL if there are two, and over gloo if more."""
    backend, gpu = "gloo", None
    if not REHEARSAL:
        backend = "nccl" if RANKS == 2 else "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(gpu := torch.device("cuda", RANK % GPUS))
    store = f"file://{os.environ['MESHATTN_TEST_FOLDER']}/store"
    timeout = datetime.timedelta(seconds=SECONDS)
    dist.init_process_group(backend, store, timeout, RANKS, RANK, device_id=gpu)
    override = {}
    if backend == "nccl":
        # As the manual advises.
        override["cp"] = options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options.config.max_ctas, options.config.cga_cluster_size = 16, 0
    yield init_device_mesh(DEVICE, (RANKS,), mesh_dim_names=("cp",), backend_override=override)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def check(mesh):
    """Results are put together on the CPU, so that NCCL carries only what is under test."""
    hosts = dist.new_group(backend="gloo")
    given = *ARRAYS[:3], Meaning(causal=True), "bf16"
    forward, backward = Oracle(*given), GradientOracle(*given, ARRAYS[3])

    def whole(shard, held):
        total = torch.zeros(2, LENGTH, *shard.shape[2:])
        total[:, held] = shard.detach().float().cpu()
        dist.all_reduce(total, group=hosts)
        return total.numpy()

    def check(strategy, order):
        held = mt.positions(LENGTH, mesh, order=order).cpu()
        *leaves, dout = (torch.from_numpy(x)[:, held].to(DEVICE, torch.bfloat16) for x in ARRAYS)
        leaves = [x.requires_grad_() for x in leaves]
        out = mt.attention(*leaves, causal=True, mesh=mesh, strategy=strategy, order=order)
        out, *gradients = [whole(x, held) for x in (out, *torch.autograd.grad(out, leaves, dout))]
        verdicts = [forward.out(out), *map(backward.gradient, "qkv", gradients)]
        assert all(verdict.holds for verdict in verdicts), verdicts

    return check


def test_nccl_alone(mesh):
    """If this fails, the fault is the host's."""
    assert torch_ranks.summed(torch.ones(1, device=DEVICE), mesh).item() == RANKS


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strategy(check, strategy):
    check(strategy, STRATEGIES[strategy])


def test_a_repeated_call_on_a_side_stream(check):
    with contextlib.nullcontext() if REHEARSAL else torch.cuda.stream(torch.cuda.Stream()):
        check("ring", STRATEGIES["ring"])


def test_ranks_that_disagree_all_raise(mesh):
    x = torch.zeros(1, 8, 2, 64, dtype=torch.bfloat16, device=DEVICE)
    with pytest.raises(ValueError, match="disagree on causal"):
        mt.attention(x, x, x, mesh=mesh, causal=RANK == 1)


def test_a_layer_and_dtensors(mesh, monkeypatch):
    def check(case, results, expected, check=torch_ranks.check):
        check(case, [x.cpu() for x in results], [[x.cpu() for x in pair] for pair in expected])

    monkeypatch.setattr(torch_ranks, "check", check)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        if RANKS == 2:
            torch_ranks.check_layer(mesh, [("ring", "zigzag", 29)])
        else:
            torch_ranks.check_dtensors(mesh, [Shard(1)], [Shard(1)])
