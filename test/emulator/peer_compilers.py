"""PTX that Triton and CuTe make from the kernels in this folder."""

import json
import re
import subprocess
import sys
import tempfile
from importlib.metadata import distribution, version
from pathlib import Path

import ml_dtypes
import numpy as np
from emulated_gpu import cached, launch

HERE = Path(__file__).parent
HALVES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}


def integers(dtype, *shape):
    """Small enough that products and sums are exact."""
    return np.random.default_rng(shape).integers(-8, 9, shape).astype(dtype)


def compile_once(sources, packages, command):
    """Returns what the command writes to a file, whose name it is given last."""

    def compile_now():
        with tempfile.NamedTemporaryFile(suffix=".ptx") as output:
            subprocess.run([*command, output.name], check=True)
            return Path(output.name).read_text()

    key = ([source.read_text() for source in sources], list(map(version, packages)), command)
    return cached(key, compile_now)


def triton_kernel(name, types, arch):
    source = HERE / "triton_kernels.py"
    command = [sys.executable, source, name, str(arch), *types]
    return json.loads(compile_once([source], ["triton"], command))


def run_triton(kernel, arguments, grid):
    # Triton appends pointers to scratch space, which these kernels do not use.
    scratch = len(re.findall(r"^\s*\.param ", kernel["ptx"], re.MULTILINE)) - len(arguments)
    arguments = arguments + [0] * scratch
    launch(kernel["ptx"], kernel["name"], arguments, grid, kernel["threads"], kernel["shared"])


def cute_ptx():
    """One module for both files, because CuTe's headers take most of the time."""
    ampere, hopper = HERE / "cute_matmul.cu", HERE / "cute_hopper.cu"
    nvcc = distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13/bin/nvcc")
    cute = distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    flags = ["-ptx", "-arch=sm_90a", "-std=c++17", "-DNDEBUG", "--expt-relaxed-constexpr", "-w"]
    command = [nvcc, *flags, f"-I{cute}", "-include", ampere, hopper, "-o"]
    return compile_once([ampere, hopper], ["nvidia-cuda-nvcc", "nvidia-cutlass"], command)
