"""What the host has. Nothing here imports PyTorch, so the checks run even if it is broken."""

import ctypes
import os
import shutil
import sys
from pathlib import Path


def gpus() -> list[str]:
    """The names of the GPUs that the driver offers."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *arguments: object) -> None:
        if status := getattr(driver, function)(*arguments):
            raise OSError(f"{function} failed with CUDA error {status}")

    call("cuInit", 0)
    count, device, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    call("cuDeviceGetCount", ctypes.byref(count))
    names = []
    for ordinal in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), ordinal)
        call("cuDeviceGetName", name, len(name), device)
        names.append(name.value.decode())
    return names


def sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def runtime_variables(kit: Path) -> dict[str, str]:
    """meshattn-run's environment. The kit's libraries are kept out of PyTorch's."""
    folders = [str(kit / "lib"), os.environ.get("LD_LIBRARY_PATH")]
    # Every rank is on this host, so NCCL needs no network.
    variables = {"LD_LIBRARY_PATH": ":".join(filter(None, folders)), "NCCL_SOCKET_IFNAME": "lo"}
    wheels = (Path(folder, "nvidia/nccl/lib/libnccl.so.2") for folder in sys.path)
    if library := next(filter(Path.exists, wheels), None):
        variables["MESHATTN_NCCL_LIBRARY"] = os.environ.get("MESHATTN_NCCL_LIBRARY", str(library))
    return variables
