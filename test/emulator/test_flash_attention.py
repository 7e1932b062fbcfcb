"""FlashAttention-4's Hopper kernels have run on hardware, so the emulator must run them too."""

import re
import struct
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
import torch
from emulated_gpu import DriverError, Structure, TensorMap, executed, launch

from harness import flash_attention
from harness.gradients import GradientOracle
from harness.reference import Meaning, Oracle

pytestmark = pytest.mark.long

TORCH_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
NUMPY_TYPES = {torch.float16: np.float16, torch.bfloat16: ml_dtypes.bfloat16, torch.float32: "f4"}


@dataclass(frozen=True)
class Case:
    head_size: int
    causal: bool
    heads: int = 2
    kv_heads: int = 2
    queries: int = 333
    keys: int = 461
    dtype: str = "bf16"

    def __str__(self):
        return "-".join(f"{name}={value}" for name, value in vars(self).items())


CASES = [
    *(Case(size, causal) for size in (64, 128) for causal in (False, True)),
    Case(64, False, heads=4, dtype="f16"),
    Case(128, True, heads=4, queries=397, keys=397),
    # A group that does not divide the tile's rows is gathered by cp.async, not by TMA.
    Case(64, True, heads=5, kv_heads=1),
    Case(128, False, heads=3, kv_heads=1, queries=461, keys=333, dtype="f16"),
    # Most of a tile is out of bounds, and the first queries see no key.
    Case(64, False, queries=1, keys=7),
    Case(128, True, queries=300, keys=41),
    # Other tiles and swizzles, and weights that pass through shared memory.
    *(Case(size, True) for size in (96, 192, 256)),
]


@pytest.fixture(autouse=True)
def new_tensors_hold_nan():
    """Or a result that no kernel wrote could be an earlier run's."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def array_of(tensor):
    return tensor.view(torch.uint8).numpy().view(NUMPY_TYPES[tensor.dtype])


def tensor_map(value, array):
    """CuTe's host code writes the hardware's own form of a map, without asking the driver."""
    flags, *fields = struct.unpack_from("<I4I4x5I3x5B", value, 8)
    rank, swizzle = (flags >> 4 & 7) + 1, flags >> 13 & 3
    strides = [array.itemsize, *(16 * stride for stride in fields[:4])][:rank]
    sizes, box = ([n + 1 for n in fields[first : first + rank]] for first in (4, 9))
    view = np.ndarray(sizes[::-1], array.dtype, array.view(np.uint8), strides=strides[::-1])
    return TensorMap(view, box[::-1], 16 << swizzle)


def emulate(made, edit):
    arrays = {tensor.data_ptr(): array_of(tensor) for tensor in made.tensors}

    def argument(value):
        array = arrays.get(int.from_bytes(value[:8], "little"))
        if array is None:
            return value
        return tensor_map(value, array) if len(value) == 128 else Structure(array, value[8:])

    [name] = re.findall(r"\.entry (\w+)", made.ptx)
    arguments = list(map(argument, made.parameters))
    launch(edit(made.ptx), name, arguments, made.grid, made.threads, made.shared)


def run(case, edit=str):
    """Returns the results that are out of tolerance, and how many wgmmas each kernel ran."""
    generator = torch.Generator().manual_seed(0)
    by_query, by_key = (case.queries, case.heads), (case.keys, case.kv_heads)
    inputs = [
        torch.randn(2, *shape, case.head_size, generator=generator).to(TORCH_TYPES[case.dtype])
        for shape in (by_query, by_key, by_key, by_query)
    ]
    products = []

    def both_passes(interface, q, k, v, dout):
        out, lse, *_ = interface._flash_attn_fwd(q, k, v, causal=case.causal, return_lse=True)
        return out, lse, *interface._flash_attn_bwd(q, k, v, out, dout, lse, causal=case.causal)

    def on_launch(made):
        emulate(made, edit)
        products.append(executed("wgmma.mma_async"))

    results = flash_attention.run(both_passes, on_launch, *inputs)
    q, k, v, dout, out, lse, *gradients = (x.float().numpy() for x in (*inputs, *results[:5]))
    meaning = Meaning(causal=case.causal)
    forward = Oracle(q, k, v, meaning, case.dtype)
    backward = GradientOracle(q, k, v, meaning, case.dtype, dout)
    verdicts = {"out": forward.out(out), "lse": forward.lse(lse)}
    for name, gradient in zip("qkv", gradients, strict=True):
        verdicts[f"d{name}"] = backward.gradient(name, gradient)
    return {name: str(verdict) for name, verdict in verdicts.items() if not verdict.holds}, products


@pytest.mark.parametrize("case", CASES, ids=str)
def test_results_and_gradients(case, monkeypatch):
    for seed in range(4):
        monkeypatch.setenv("MESHATTN_EMULATOR_SEED", str(seed))
        wrong, (forward, before, backward, *after) = run(case)
        assert not wrong
        assert forward and backward and not before
        # dq is rounded by a kernel of its own, and so are a group's dk and dv.
        assert after == [0] * (1 if case.heads == case.kv_heads else 3)


def replacing(kernel, pattern, mistake=""):
    return lambda ptx: re.sub(pattern, mistake, ptx) if kernel in ptx else ptx


@pytest.mark.parametrize("kernel", ["ForwardSm90", "BackwardSm90"])
@pytest.mark.parametrize(
    ("dropped", "error"),
    [
        (r"wgmma\.fence", "no wgmma.fence"),
        (r"wgmma\.wait_group", "wgmma at PTX line"),
        (r"fence\.proxy\.async", "no fence.proxy.async"),
        (r"mbarrier\.arrive\.shared", "deadlock"),
        (r"bar\.arrive", "deadlock|race|arrives again"),
        (r"cp\.async\.bulk\.wait_group", "bulk store at PTX line"),
    ],
)
def test_missing_synchronisation_is_an_error(kernel, dropped, error):
    with pytest.raises(DriverError, match=error):
        run(Case(128, True), replacing(kernel, dropped + "[^;]*;"))


def test_a_planted_mistake_changes_the_gradients():
    wrong, _ = run(Case(128, True), replacing("BackwardSm90", r"(stmatrix\S*)\.trans", r"\1"))
    assert set(wrong) == {"dq"}
