"""Hopper PTX from Triton and CuTe. They choose the layouts, descriptors and synchronisation."""

import re

import numpy as np
import pytest
from emulated_gpu import DriverError, TensorMap, executed, launch
from peer_compilers import HALVES, cute_ptx, integers, run_triton, triton_kernel

CUTE_KERNELS = [
    *(f"F16_{width}_SS_{majors}" for width in (16, 32, 64) for majors in ("K_MN", "MN_K")),
    "F16_128_SS_K_MN",
    "BF16_128_SS_MN_K",
    "BF16_128_RS_K_MN",
]


@pytest.fixture(autouse=True, params=[0, 7])
def seed(request, monkeypatch):
    monkeypatch.setenv("MESHATTN_EMULATOR_SEED", str(request.param))


def run_cute(name, pattern=None, mistake=""):
    """The matrices are smaller than the tile, so loads are filled and the store is clipped."""
    ptx = cute_ptx()
    if pattern:
        ptx, count = re.subn(pattern, mistake, ptx)
        assert count
    element, width, _, a_major, b_major = name.split("_")
    dtype, width = HALVES["fp16" if element == "F16" else "bf16"], int(width)

    def mapped(matrix, major, tile, width=width):
        order = 1 if major == "K" else -1
        stored = np.ascontiguousarray(matrix.transpose((0, 1)[::order]))
        return TensorMap(stored, (tile[::order][0], width // 2), width)

    a, b = integers(dtype, 56, 264), integers(dtype, 120, 264)
    c = mapped(np.zeros((56, 120), np.float16), a_major, (64, 128), 128)
    arguments = [mapped(a, a_major, (64, 64)), mapped(b, b_major, (128, 64)), c, 264]
    launch(ptx, f"matmul_{name}", arguments, threads=256, shared=65 * 1024)
    expected = (a.astype(np.float32) @ b.astype(np.float32).T).astype(np.float16)
    return c.array if a_major == "K" else c.array.T, expected


@pytest.mark.parametrize("name", CUTE_KERNELS)
def test_cute_matmul(name):
    np.testing.assert_array_equal(*run_cute(name))
    assert executed("wgmma.mma_async") == 4 * 5 * (64 // 16)
    assert executed("setmaxnreg") == 8
    assert executed("stmatrix") > 0


@pytest.mark.parametrize(
    ("pattern", "mistake"),
    [(r"(stmatrix\S*)\.trans", r"\1"), (r"(wgmma\.mma_async\S*)\.bf16\.bf16", r"\1.f16.f16")],
    ids=["transpose", "element type"],
)
def test_a_planted_mistake_changes_the_result(pattern, mistake):
    assert not np.array_equal(*run_cute("BF16_128_SS_MN_K", pattern, mistake))


@pytest.mark.parametrize(
    ("dropped", "error"),
    [
        (r"wgmma\.fence", "no wgmma.fence"),
        (r"wgmma\.commit_group", "wgmma at PTX line"),
        (r"wgmma\.wait_group", "wgmma at PTX line"),
        (r"fence\.proxy\.async", "no fence.proxy.async"),
        (r"mbarrier\.arrive\.shared", "deadlock.*lacks 128 arrivals"),
        (r"setmaxnreg\.dec", "deadlock.*registers from a pool of 0"),
        (r"cp\.async\.bulk\.wait_group", "bulk store at PTX line .* not been waited for"),
    ],
)
def test_missing_synchronisation_is_an_error(dropped, error):
    with pytest.raises(DriverError, match=rf"PTX line \d+.*{error}"):
        run_cute("BF16_128_RS_K_MN", dropped + "[^;]*;")


def test_triton_matmul_from_cp_async():
    a, b = integers(np.float16, 128, 176), integers(np.float16, 176, 64)
    c = np.zeros((128, 64), np.float32)
    run_triton(triton_kernel("matmul", ["*fp16", "*fp16", "*fp32", "i32"], 90), [a, b, c, 176], 2)
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64))
    assert executed("wgmma.mma_async") == (128 // 16) * (192 // 16)


def described(kernel, arrays):
    """Triton passes a tensor as its map, then its sizes and its strides."""
    arguments = []
    for array, layout in zip(arrays, kernel["maps"], strict=True):
        strides = [stride // array.itemsize for stride in array.strides]
        arguments += [TensorMap(array, layout["block_size"], 16 << layout["swizzle"])]
        arguments += [*array.shape, *strides]
    return arguments


def test_triton_matmul_split_along_depth():
    blocks = ["bf16[1, 16, 64]", "bf16[1, 16, 32]", "fp32[64, 32]"]
    kernel = triton_kernel("split_matmul", [f"tensordesc<{block}>" for block in blocks], 90)
    a, b = integers(HALVES["bf16"], 3, 100, 56), integers(HALVES["bf16"], 3, 100, 24)
    c = np.ones((56, 24), np.float32)
    run_triton(kernel, described(kernel, [a, b, c]), grid=3)
    np.testing.assert_array_equal(c, 1 + np.einsum("ikm,ikn", a.astype(float), b.astype(float)))
    assert executed("cp.reduce.async.bulk.tensor") == 3


def test_triton_attention():
    types = ["*fp16", *["tensordesc<fp16[64, 64]>"] * 2, "*fp32", "i32"]
    kernel = triton_kernel("mapped_attention", types, 90)
    q, k, v = np.random.default_rng(0).standard_normal((3, 512, 64)).astype(np.float16)
    q, out = q[:256], np.zeros((256, 64), np.float32)
    run_triton(kernel, [q, *described(kernel, [k, v]), out, 512], grid=2)
    weights = np.exp(q.astype(np.float64) @ k.T / 8)
    np.testing.assert_allclose(out, weights @ v / weights.sum(1, keepdims=True), atol=2e-3)
    assert re.search(r"wgmma\.mma_async[^;]*\},\s*\{", kernel["ptx"]), "A is never in registers"
    assert executed("wgmma.mma_async") == (256 // 16) * (512 // 64) * 2 * (64 // 16)


def test_triton_warp_specialisation():
    layout = "NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)"
    kernel = triton_kernel("specialised_gram", [f"tensordesc<fp16[64, 64],{layout}>", "*fp32"], 90)
    x, out = integers(np.float16, 300, 64), np.zeros((64, 64), np.float32)
    run_triton(kernel, [*described(kernel, [x]), out], grid=1)
    np.testing.assert_array_equal(out, x.astype(np.float64).T @ x.astype(np.float64))
    assert executed("setmaxnreg") > 0
