"""Where a GPU's block owns its keys, it writes their gradients once, and nothing zeros them."""

import math

import numpy as np
import pytest

from harness.program import Attention, Program, sharded

# Each layout of dK and dV in the registers.
SIZES = [(40, 64), (200, 256), pytest.param((192, 128), marks=pytest.mark.long)]
SIZES += [pytest.param(sizes, marks=pytest.mark.long) for sizes in [(128, 128), (8, 256)]]


@pytest.fixture(params=["sm_80", "sm_90"])
def gpu(request):
    return request.getfixturevalue(request.param)


def launches(run, *words):
    counts = run.emulator["launches"]
    return sum(counts[name] for name in counts if all(word in name for word in words))


def attention(sizes, **options):
    return Attention(dtype="f16", head_size=sizes[0], value_size=sizes[1], **options)


@pytest.mark.parametrize("sizes", SIZES)
def test_they_leave_rounded_and_unseen_keys_get_zeros(gpu, sizes):
    op = attention(sizes, batch=2, queries=70, keys=300, heads=1, kv_lengths=True)
    program = Program([op], grad=True, lse=False)
    random = np.random.default_rng(0)
    inputs = [*(random.standard_normal(op.shape(x)).astype(np.float16) for x in "qkv")]
    inputs = op.padded_with([*(x.astype(np.float32) for x in inputs), np.int32([140, 0])], np.nan)
    run = gpu.check(program, inputs + program.random_cotangents(random, inputs), schedule_seed=2)
    assert launches(run, "backward", "_rounded") == 1
    # Those zero dQ and round it, and clear the marks of large rows.
    assert launches(run, "map") == 3


@pytest.mark.parametrize("sizes", SIZES)
def test_a_ring_writes_each_step_in_f32_though_a_head_is_padding(gpu, sizes):
    layout = sharded(tokens="cp", heads="tp")
    op = attention(sizes, queries=90, heads=3, causal=True, strategy="ring", shardings=layout)
    run = gpu.check(Program([op], {"cp": 2, "tp": 2}, grad=True), schedule_seed=1)
    assert launches(run, "backward", "_written") == launches(run, "backward") == 8


@pytest.mark.parametrize(
    ("batch", "rounded"), [(3, 0), pytest.param(512, 1, marks=pytest.mark.long)]
)
def test_blocks_share_a_group_unless_there_are_many(gpu, batch, rounded):
    op = attention((8, 8), batch=batch, queries=3, keys=5, heads=2, kv_heads=1)
    run = gpu.check(Program([op], grad=True))
    assert (launches(run, "backward"), launches(run, "backward", "_rounded")) == (1, rounded)


def test_the_planner_knows_that_they_need_no_workspace(gpu):
    op = attention((64, 64), batch=8, queries=4096, heads=16)
    source = gpu.folder / "budget.mlir"
    source.write_text(str(Program([op], lse=False)))
    # Room for dQ in f32, and not for a second such tensor.
    budget = 6 * math.prod(op.shape("q"))
    gpu.commands.plan(source, gpu.target, "--grad", f"--memory-budget={budget}")
