"""FlashAttention-4's Hopper kernels, and the launches that its own host code makes, with no GPU.

Its package compiles for PyTorch's fake tensors. Called again on CPU tensors, it finds those kernels
in its cache, allocates its workspaces and works out every parameter, as it would for a GPU.
"""

import ctypes
import functools
import importlib
import os
import re
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

T = TypeVar("T")
# Calls the package's `interface` module, which it is given first, on some tensors.
Call = Callable[..., T]

SETTINGS = {
    "CUTE_DSL_ARCH": "sm_90a",
    "CUTE_DSL_KEEP": "ptx",
    "FLASH_ATTENTION_ARCH": "sm_90",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "0",
    "FLASH_ATTENTION_FAKE_TENSOR": "1",
    "FLASH_ATTENTION_NUM_SMS": "132",
}
DLPACK_CUDA = 2
# Stands in for the CUDA runtime under the host code. It loads nothing, and hands on each launch.
RUNTIME = """
int (*launchHook)(void *configuration, void **parameters);
int _cudaLaunchKernelEx(void *configuration, void *kernel, void **parameters) {
  return launchHook(configuration, parameters);
}
int _cudaGetDevice(int *device) { return *device = 0; }
int cuda_dialect_init_library_once(void *state, void *start, void *load, void *fail) { return 0; }
void cuda_dialect_unload_library_once(void *state) {}
"""


@dataclass(frozen=True)
class Launch:
    ptx: str
    grid: tuple[int, ...]
    threads: int
    shared: int
    parameters: list[bytes]
    """They hold the host addresses of `tensors`."""
    tensors: list[torch.Tensor]


class _Configuration(ctypes.Structure):
    """The start of cudaLaunchConfig_t."""

    _fields_ = (
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("shared", ctypes.c_size_t),
    )


_Hook = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(_Configuration), ctypes.POINTER(ctypes.c_void_p)
)


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="meshattn-")


def _parameter_sizes(ptx: str) -> list[int]:
    declared = re.findall(r"(?m)^\s*\.param .*?\.[bfsu](\d+) .*?(?:\[(\d+)\])?,?$", ptx)
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]


def _as_if_on_gpu(tensor: torch.Tensor) -> Any:
    capsule = tensor.__dlpack__()
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    # A DLTensor's device follows its data pointer.
    ctypes.c_int32.from_address(pointer_in(capsule, b"dltensor") + 8).value = DLPACK_CUDA
    return importlib.import_module("tvm_ffi").from_dlpack(capsule)


class _Kernel:
    """Takes the place of a compiled function in the package's cache."""

    on_launch: Callable[[Launch], None]

    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self.ptx: str = compiled.__ptx__.rstrip("\0")

    @functools.cached_property
    def _library(self) -> str:
        folder = Path(tempfile.mkdtemp(dir=_folder().name))
        code, library = folder / "host.o", folder / "host.so"
        self._compiled.export_to_c(str(code), "run")
        flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic", str(code), "-o", str(library)]
        subprocess.run(["clang-22", *flags, "-xc", "-"], input=RUNTIME, text=True, check=True)
        return str(library)

    def __call__(self, *arguments: Any) -> None:
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        launches = []

        def record(configuration: Any, pointers: Any) -> int:
            sizes, made = _parameter_sizes(self.ptx), configuration.contents
            values = [ctypes.string_at(pointers[i], size) for i, size in enumerate(sizes)]
            grid, threads = tuple(made.grid), made.block[0]
            launches.append(Launch(self.ptx, grid, threads, made.shared, values, tensors))
            return 0

        module = importlib.import_module("tvm_ffi").load_module(self._library)
        hook = _Hook(record)
        slot = ctypes.c_void_p.in_dll(ctypes.CDLL(self._library), "launchHook")
        slot.value = ctypes.cast(hook, ctypes.c_void_p).value
        module.run(*(_as_if_on_gpu(x) if isinstance(x, torch.Tensor) else x for x in arguments))
        [launch] = launches
        _Kernel.on_launch(launch)


@contextmanager
def _package() -> Iterator[Any]:
    settings = SETTINGS | {"CUTE_DSL_DUMP_DIR": _folder().name}
    # The package warns of its own deprecated calls, whatever the filters say.
    with mock.patch.dict(os.environ, settings), warnings.catch_warnings(record=True):
        yield importlib.import_module("flash_attn.cute.interface")


def compile_kernels(call: Call[Any], *tensors: torch.Tensor) -> list[str]:
    """The PTX of the kernels that `call` needs and that this process has not yet compiled."""
    made = []
    with _package() as interface:
        compile_function = interface.cute.compile

        def compile_and_keep(*arguments: Any, **options: Any) -> _Kernel:
            made.append(_Kernel(compile_function(*arguments, **options)))
            return made[-1]

        with mock.patch.object(interface.cute, "compile", compile_and_keep), FakeTensorMode():
            call(interface, *(torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in tensors))
    return [kernel.ptx for kernel in made]


def run(call: Call[T], on_launch: Callable[[Launch], None], *tensors: torch.Tensor) -> T:
    """Makes `call` on CPU tensors. `on_launch` must do each kernel's work on them, in place."""
    compile_kernels(call, *tensors)
    with (
        _package() as interface,
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(_Kernel, "on_launch", on_launch, create=True),
    ):
        return call(interface, *tensors)
