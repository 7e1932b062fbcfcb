"""Other libraries' arrays come and go by DLPack."""

import gc

import ml_dtypes
import numpy as np
import pytest
import torch

import meshattn as ma
from meshattn._ir import _arguments


def as_numpy(tensor):
    if tensor.dtype in (torch.bfloat16, torch.float8_e4m3fn):
        name = str(tensor.dtype).removeprefix("torch.")
        return tensor.float().numpy().astype(getattr(ml_dtypes, name))
    return tensor.numpy()


@pytest.mark.parametrize("dtype", list(_arguments.TENSOR_TYPES))
@pytest.mark.parametrize("shape", [(), (0, 3), (4, 3)])
def test_every_type_goes_to_the_devices_and_back(dtype, shape):
    tensor = torch.randint(0, 100, shape).to(getattr(torch, dtype)).t()
    placed = ma.device_put(tensor, target="cpu")
    np.testing.assert_array_equal(np.asarray(placed), as_numpy(tensor), strict=True)
    back = torch.from_dlpack(placed)
    del placed
    torch.testing.assert_close(back, tensor, rtol=0, atol=0)


def test_a_view_is_not_copied_and_keeps_its_source():
    tensor = torch.arange(24.0).bfloat16().view(4, 6)[1:, ::2]
    view, expected = _arguments.array("x", tensor), as_numpy(tensor)
    assert (view.ctypes.data, view.strides) == (tensor.data_ptr(), (12, 4))
    del tensor
    gc.collect()
    np.testing.assert_array_equal(view, expected, strict=True)


def test_attention_and_quantize_take_them():
    q, bias = torch.randn(1, 5, 2, 16).bfloat16(), torch.randn(5, 5).bfloat16()
    found, expected = (
        ma.attention(x, x, x, bias=y, target="cpu")
        for x, y in ((q, bias), (as_numpy(q), as_numpy(bias)))
    )
    np.testing.assert_array_equal(found, expected, strict=True)
    np.testing.assert_array_equal(ma.quantize(bias).values, ma.quantize(as_numpy(bias)).values)


def test_an_export_outlives_a_donation():
    placed = ma.device_put(np.ones(4, np.float32), target="cpu")
    exported = np.from_dlpack(placed)
    with pytest.raises(BufferError, match="without a copy"):
        placed.__dlpack__(copy=False)
    ma.jit(lambda x: x + 1, donate="x", target="cpu")(placed)
    assert exported.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(2, requires_grad=True), "require gradient"),
        (torch.ones(2, device="meta"), "meta"),
        (torch.ones(2).to(torch.float8_e5m2), "type of element is not supported"),
    ],
)
def test_what_cannot_be_taken_is_named(tensor, message):
    with pytest.raises(TypeError, match=f"q cannot be taken by DLPack: .*{message}"):
        ma.attention(tensor, tensor, tensor)
