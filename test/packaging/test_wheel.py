"""The wheel, in clean virtual environments outside the checkout."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from devtool.environment import EXAMPLE, ROOT
from devtool.wheel import build_wheel, interpreter
from harness.program import Attention, Program, sharded

# The GPU kit has room for this much.
LARGEST_WHEEL = 45_000_000
# The minor version of Ubuntu 22.04's.
NEWEST_GLIBC = 35

# Written out here, so that the bundler's own list is not the judge of its work.
SYSTEM = {"ld-linux-x86-64", "libc", "libm", "libdl", "librt", "libpthread"}
SYSTEM |= {"libgcc_s", "libstdc++"}
COMPILED_IN = ["CLI11", "FlatBuffers", "LLD", "LLVM", "MLIR", "nanobind", "nlohmann-json", "xxHash"]

PROGRAM = Program([Attention(queries=26, causal=True, shardings=sharded(tokens="cp"))], {"cp": 4})
INPUTS = PROGRAM.random_inputs()

ATTEND = """
import sys
import numpy as np
import meshattn as ma

q, k, v = (np.load(name) for name in sys.argv[1:4])
spec = (None, "cp", None, None)
for name, where in zip(sys.argv[4:], [{"target": "cpu"}, {"target": "sm_80", "emulate": True}]):
    np.save(name, ma.attention(q, k, v, mesh=ma.Mesh(cp=4), q_spec=spec, causal=True, **where))
"""

# Each has an LLVM of its own, which generates code here.
USE_JAX_AND_TRITON = """
import jax
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def store(place):
    tl.store(place, 1.0)

source = triton.compiler.ASTSource(store, {"place": "*fp32"})
assert "st.global" in triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["ptx"]
assert jax.jit(lambda x: x * 2 + 1)(3) == 7
"""


class Installation:
    def __init__(self, shell, folder, requirement, python=sys.executable):
        self.shell, self.folder = shell, folder
        self.scripts = folder / "environment" / "bin"
        shell(python, "-m", "venv", self.scripts.parent)
        shell(self.scripts / "pip", "install", "--no-compile", requirement)
        (self.package,) = folder.glob("environment/lib/*/site-packages/meshattn")
        self.inputs = [folder / f"{name}.npy" for name in "qkv"]
        for file, tensor in zip(self.inputs, INPUTS, strict=True):
            np.save(file, tensor)

    def attend(self, name, script=ATTEND, python=None, **variables):
        """Runs a script with no cached kernel, judges its results, and returns its output."""
        folder = self.folder / name
        folder.mkdir()
        (folder / "script.py").write_text(script)
        results = [folder / "cpu.npy", folder / "emulated.npy"]
        command = [python or self.scripts / "python", folder / "script.py", *self.inputs, *results]
        log = self.shell(*command, MESHATTN_CACHE_DIR=folder / "cache", **variables)
        for result in results:
            self.judge(result)
        return log

    def judge(self, result):
        verdicts = PROGRAM.verdicts(INPUTS, [np.load(result), np.load(self.folder / "lse.npy")])
        assert all(verdict.holds for verdict in verdicts.values()), result

    def outside(self, libraries):
        return {
            file
            for file in libraries
            if not file.resolve().is_relative_to(self.package.resolve())
            and file.name.partition(".so")[0] not in SYSTEM
        }

    def check_commands(self):
        shell, opt = self.shell, self.scripts / "meshattn-opt"
        assert "tensor<1x2048x4x64xbf16>" in shell(opt, EXAMPLE, "--meshattn-partition")
        assert "missing.mlir" in shell(opt, "missing.mlir", status=1)
        lowered = self.folder / "lowered.mlir"
        shell(opt, EXAMPLE, "--meshattn-partition", "--meshattn-lower", "-o", lowered)
        assert "memref<" in shell(opt, lowered, "--canonicalize", "--cse")
        assert "nvvm.mma.sync" in shell(opt, EXAMPLE, "--meshattn-pipeline=target=sm_80")
        assert "--lit-test" in shell(self.scripts / "meshattn-lsp-server", "--help")

        source, artifact = self.folder / "model.mlir", self.folder / "model.mattn"
        source.write_text(str(PROGRAM))
        tensors = [f"--input={file}" for file in self.inputs]
        tensors += [f"--output={self.folder / name}" for name in ("out.npy", "lse.npy")]
        shell(self.scripts / "meshattn-compile", source, "--target=sm_80", "-o", artifact)
        shell(self.scripts / "meshattn-run", artifact, "--emulate", *tensors)
        self.judge(self.folder / "out.npy")

    def check_libraries(self):
        log = self.attend("alone", LD_DEBUG="libs")
        loaded = {Path(file) for file in re.findall(r"calling init: (/.*)", log)}
        # Python and NumPy load libraries of their own; so do the standard modules that we import.
        assert {"libmeshattn_compiler.so", "libmeshattn_emulator.so"} <= {f.name for f in loaded}
        assert not [file for file in loaded if re.search("LLVM|MLIR", file.name)]
        for pattern in "bin/*", "lib/*", "*.so":
            for binary in self.package.glob(pattern):
                listing = self.shell("ldd", binary)
                assert "not found" not in listing
                assert not self.outside(map(Path, re.findall(r"=> (/.*) \(0x", listing))), binary
                symbols = self.shell("llvm-nm-22", "--dynamic", "--demangle", binary)
                assert not re.findall(r"llvm::|mlir::|lld::|\bLLVM[A-Z]", symbols), binary
                assert all(int(n) <= NEWEST_GLIBC for n in re.findall(r"GLIBC_2\.(\d+)", symbols))

    def check_notices(self):
        (notices,) = self.package.parent.glob("meshattn-*.dist-info/licenses")
        bundled = [f.name.replace("-meshattn", "") for f in self.package.glob("lib/*-meshattn.so*")]
        for name in [*bundled, *COMPILED_IN]:
            assert "copyright" in (notices / f"{name}.txt").read_text().lower()

    def check(self):
        self.check_commands()
        self.check_libraries()
        self.check_notices()


@pytest.mark.parametrize(
    "version", [None, *(pytest.param(v, marks=pytest.mark.long) for v in ("3.12", "3.13"))]
)
def test_built_wheel(shell, tmp_path, version):
    wheel = build_wheel(tmp_path, version)
    assert wheel.stat().st_size < LARGEST_WHEEL
    python = interpreter(version) if version else sys.executable
    installation = Installation(shell, tmp_path, wheel, python)
    installation.check()
    # The very MLIR that it was linked from, with every name in the process's global scope.
    mlir = Path(shell("llvm-config-22", "--libdir").strip(), "libMLIR.so")
    assert str(mlir) in installation.attend("preloaded", LD_PRELOAD=mlir, LD_DEBUG="libs")


@pytest.mark.long
def test_wheel_in_the_place_of_the_build(shell, tmp_path):
    installation = Installation(shell, tmp_path, build_wheel(tmp_path))
    installation.check_commands()
    (tmp_path / "bin").symlink_to(installation.package / "bin")
    lit = [Path(sys.executable).with_name("lit"), ROOT / "test", "--filter-out=plugin"]
    shell(*lit, MESHATTN_BUILD_DIR=tmp_path)

    (tmp_path / "only").mkdir()
    (tmp_path / "only" / "meshattn").symlink_to(installation.package)
    where = f"assert ma.__file__.startswith({str(tmp_path)!r})\n"
    for name, script in (
        ("after", USE_JAX_AND_TRITON + ATTEND),
        ("before", ATTEND + USE_JAX_AND_TRITON),
    ):
        variables = {
            "PYTHONPATH": tmp_path / "only",
            "TRITON_CACHE_DIR": tmp_path / name / "triton",
        }
        installation.attend(name, script + where, sys.executable, JAX_PLATFORMS="cpu", **variables)


@pytest.mark.long
def test_pip_install_from_git(shell, tmp_path):
    Installation(shell, tmp_path, f"git+{ROOT.as_uri()}").check()


@pytest.mark.parametrize(
    ("python", "message"),
    [("3.10", "from 3.11 on"), ("312", "neither a version"), ("/no/python", "nor a program")],
)
def test_unusable_python_is_refused(tmp_path, python, message):
    with pytest.raises(SystemExit, match=message):
        build_wheel(tmp_path, python)
