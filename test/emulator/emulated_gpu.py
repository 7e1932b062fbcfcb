"""Runs PTX on NumPy arrays through the emulator's driver API."""

import ctypes
import functools
import hashlib
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

BUILD = Path(os.environ.get("MESHATTN_BUILD_DIR", Path(__file__).parents[2] / "build"))


class DriverError(Exception):
    pass


@functools.cache
def library():
    """A copy of our own. A fault lasts until its context's last user has released it, and the
    package's sessions in this process never do."""
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        emulator = ctypes.CDLL(shutil.copy(BUILD / "lib" / "libmeshattn_emulator.so", folder))
    emulator.meshattnEmulatorInstructionCount.restype = ctypes.c_uint64
    return emulator


def call(name, *arguments):
    if status := getattr(library(), name)(*arguments):
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, ctypes.byref(text))
        raise DriverError(text.value.decode())


def create(name, *arguments):
    handle = ctypes.c_void_p()
    call(name, ctypes.byref(handle), *arguments)
    return handle


def executed(prefix):
    """How often the last launch ran opcodes that start with `prefix`."""
    return library().meshattnEmulatorInstructionCount(prefix.encode())


@dataclass
class TensorMap:
    """An array with no gaps, passed as a map. The box is in NumPy's order."""

    array: np.ndarray
    box: tuple
    swizzle_bytes: int  # 16 for none.

    def encode(self, address):
        storage = (ctypes.c_char * 256)()
        encoded = (ctypes.c_char * 128).from_buffer(storage, -ctypes.addressof(storage) % 128)
        array, rank = self.array, self.array.ndim
        call(
            "cuTensorMapEncodeTiled",
            encoded,
            {"float16": 6, "float32": 7, "bfloat16": 9}[array.dtype.name],
            rank,
            address,
            (ctypes.c_uint64 * rank)(*array.shape[::-1]),
            (ctypes.c_uint64 * rank)(*array.strides[-2::-1]),
            (ctypes.c_uint32 * rank)(*self.box[::-1]),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            0,
            (16, 32, 64, 128).index(self.swizzle_bytes),
            0,
            0,
        )
        return encoded


@dataclass
class Structure:
    """A parameter that starts with an array's address."""

    array: np.ndarray
    rest: bytes

    def encode(self, address):
        return ctypes.create_string_buffer(bytes(address) + self.rest)


def launch(ptx, name, arguments, grid=1, threads=32, shared=0):
    """Arrays are copied in and back out. Integers and bytes are passed by value."""
    grid = (grid, 1, 1) if isinstance(grid, int) else grid
    library().meshattnEmulatorResetCounts()
    call("cuInit", 0)
    call("cuCtxSetCurrent", create("cuDevicePrimaryCtxRetain", 0))
    try:
        module = create("cuModuleLoadDataEx", ptx.encode(), 0, None, None)
        function = create("cuModuleGetFunction", module, name.encode())
        call("cuFuncSetAttribute", function, 8, shared)
        buffers = {}

        def upload(array):
            if (start := array.ctypes.data) not in buffers:
                host, size = ctypes.c_void_p(start), ctypes.c_size_t(array.nbytes)
                address = create("cuMemAlloc_v2", size)
                call("cuMemcpyHtoDAsync_v2", address, host, size, None)
                buffers[start] = (host, address, size)
            return buffers[start][1]

        def encode(argument):
            if isinstance(argument, int):
                return ctypes.c_int64(argument)
            if isinstance(argument, bytes):
                return ctypes.create_string_buffer(argument)
            if isinstance(argument, np.ndarray):
                return upload(argument)
            return argument.encode(upload(argument.array))

        values = list(map(encode, arguments))
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        call("cuLaunchKernel", function, *grid, threads, 1, 1, shared, None, pointers, None)
        for buffer in buffers.values():
            call("cuMemcpyDtoHAsync_v2", *buffer, None)
        call("cuStreamSynchronize", None)
    finally:
        call("cuDevicePrimaryCtxRelease_v2", 0)


def cached(key, produce):
    """The text that `produce` returns, kept in the build folder under a hash of `key`."""
    path = BUILD / "ptx-cache" / hashlib.sha256(repr(key).encode()).hexdigest()
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_text(produce())
        partial.replace(path)
    return path.read_text()
