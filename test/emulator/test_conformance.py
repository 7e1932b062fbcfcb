"""PTX from other people's compilers, so the emulator cannot share our misreadings of the ISA."""

import re

import numpy as np
import pytest
from emulated_gpu import DriverError, executed, launch
from peer_compilers import HALVES, cute_ptx, integers, run_triton, triton_kernel


@pytest.fixture(autouse=True, params=[0, 7])
def seed(request, monkeypatch):
    monkeypatch.setenv("MESHATTN_EMULATOR_SEED", str(request.param))


def run_cute(ptx):
    a, b = integers(np.float16, 2, 64, 64)
    c = np.zeros((64, 64), np.float32)
    launch(ptx, "matmul", [a, b, c], threads=128)
    return c, a.astype(np.float64) @ b.astype(np.float64)


@pytest.mark.parametrize("half", HALVES)
def test_triton_pipelined_matmul(half):
    a, b = integers(HALVES[half], 128, 176), integers(HALVES[half], 176, 64)
    c = np.zeros((128, 64), np.float32)
    kernel = triton_kernel("matmul", [f"*{half}", f"*{half}", "*fp32", "i32"], 80)
    run_triton(kernel, [a, b, c, 176], grid=2)
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64))
    assert executed("mma.sync.aligned.m16n8k16") == (128 // 16) * (64 // 8) * (192 // 16)
    assert executed("cp.async.cg") > 0


def test_triton_attention():
    inputs = np.random.default_rng(0).standard_normal((3, 256, 64)).astype(np.float16)
    out = np.zeros((256, 64), np.float32)
    kernel = triton_kernel("attention", ["*fp16"] * 3 + ["*fp32"], 80)
    run_triton(kernel, [*inputs, out], grid=4)
    q, k, v = inputs.astype(np.float64)
    weights = np.tril(np.exp(q @ k.T / 8))
    np.testing.assert_allclose(out, weights @ v / weights.sum(1, keepdims=True), atol=2e-3)


def test_triton_reductions():
    x = integers(np.float32, 5, 512)
    running, best, total = np.zeros_like(x), np.zeros(5, np.int32), np.zeros(1, np.float32)
    kernel = triton_kernel("reductions", ["*fp32", "*fp32", "*i32", "*fp32"], 80)
    run_triton(kernel, [x, running, best, total], grid=5)
    np.testing.assert_array_equal(running, x.cumsum(1))
    np.testing.assert_array_equal(best, x.argmax(1))
    assert total[0] == x.sum()


def test_cute_matmul():
    np.testing.assert_array_equal(*run_cute(cute_ptx()))
    assert executed("ldmatrix.sync.aligned.x4.trans") > 0


@pytest.mark.parametrize(
    ("pattern", "mistake"),
    [(r"\.trans", ""), (r"(mma\.sync[^}]*\},\s*\{[^,]*),([^,]*),([^,]*),", r"\1,\3,\2,")],
    ids=["transpose", "fragment order"],
)
def test_a_planted_mistake_changes_the_result(pattern, mistake):
    assert not np.array_equal(*run_cute(re.sub(pattern, mistake, cute_ptx())))


@pytest.mark.parametrize(
    ("dropped", "error"),
    [
        (r"cp\.async\.wait_\w+[^;]*;", "has not been waited for"),
        (r"bar(rier)?\.sync[^;]*;", "shared-memory race"),
    ],
)
def test_missing_synchronisation_is_an_error(dropped, error):
    with pytest.raises(DriverError, match=rf"kernel 'matmul', PTX line \d+.*{error}"):
        run_cute(re.sub(dropped, "", cute_ptx()))
