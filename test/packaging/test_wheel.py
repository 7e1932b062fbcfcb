"""The wheel, in a clean virtual environment outside the checkout.

Each route is one test, so that no two workers build in one folder.
"""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from devtool.environment import EXAMPLE, ROOT
from devtool.wheel import build_wheel
from harness.program import Attention, Program, sharded

# Written out here, so that the bundler's own list is not the judge of its work.
SYSTEM = {"ld-linux-x86-64", "libc", "libm", "libdl", "librt", "libpthread"}
SYSTEM |= {"libgcc_s", "libstdc++"}

SCRIPT = """
import sys
import numpy as np
import meshattn as ma

q, k, v = (np.load(name) for name in sys.argv[1:4])
spec = (None, "cp", None, None)
for name, where in zip(sys.argv[4:], [{"target": "cpu"}, {"target": "sm_80", "emulate": True}]):
    np.save(name, ma.attention(q, k, v, mesh=ma.Mesh(cp=4), q_spec=spec, causal=True, **where))
"""


def loaded_by(log):
    """The libraries that the loader started, from its LD_DEBUG=libs output."""
    return {Path(file) for file in re.findall(r"calling init: (/.*)", log)}


def check_installation(shell, folder, requirement):
    environment = folder / "environment"
    python, scripts = environment / "bin" / "python", environment / "bin"
    shell(sys.executable, "-m", "venv", "--without-pip", environment)
    pip = [sys.executable, "-m", "pip", "--python", python, "--disable-pip-version-check"]
    shell(*pip, "install", "--no-compile", requirement)
    (package,) = environment.glob("lib/*/site-packages/meshattn")

    def outside(libraries):
        return {
            file
            for file in libraries
            if not file.resolve().is_relative_to(package.resolve())
            and file.name.partition(".so")[0] not in SYSTEM
        }

    assert "tensor<1x2048x4x64xbf16>" in shell(
        scripts / "meshattn-opt", EXAMPLE, "--meshattn-partition"
    )
    assert "missing.mlir" in shell(scripts / "meshattn-opt", "missing.mlir", status=1)

    program = Program(
        [Attention(queries=26, causal=True, shardings=sharded(tokens="cp"))], {"cp": 4}
    )
    inputs = program.random_inputs()
    files = [folder / f"{name}.npy" for name in "qkv"]
    for file, tensor in zip(files, inputs, strict=True):
        np.save(file, tensor)
    source, artifact = folder / "model.mlir", folder / "model.mattn"
    source.write_text(str(program))
    out, lse, on_cpu, emulated = (folder / f"result{i}.npy" for i in range(4))
    tensors = [f"--input={file}" for file in files] + [f"--output={out}", f"--output={lse}"]
    shell(scripts / "meshattn-compile", source, "--target=sm_80", "-o", artifact)
    shell(scripts / "meshattn-run", artifact, "--emulate", *tensors)
    log = shell(python, "-c", SCRIPT, *files, on_cpu, emulated, LD_DEBUG="libs")
    for result in out, on_cpu, emulated:
        verdicts = program.verdicts(inputs, [np.load(result), np.load(lse)])
        assert all(verdict.holds for verdict in verdicts.values()), result

    # Python and NumPy load libraries of their own; so do the standard modules that we import.
    assert {"libLLVM-meshattn.so.22.1", "libmeshattn_emulator.so"} <= {
        file.name for file in loaded_by(log)
    }
    assert not [file for file in outside(loaded_by(log)) if re.search("LLVM|MLIR", file.name)]
    binaries = [*package.glob("bin/*"), *package.glob("lib/*"), *package.glob("*.so")]
    for binary in binaries:
        listing = shell("ldd", binary)
        assert "not found" not in listing
        assert not outside(map(Path, re.findall(r"=> (/.*) \(0x", listing))), binary

    (notices,) = package.parent.glob("meshattn-*.dist-info/licenses")
    bundled = [file.name.replace("-meshattn", "") for file in package.glob("lib/*-meshattn.so*")]
    for name in [*bundled, "CLI11", "FlatBuffers", "LLD", "nanobind", "nlohmann-json", "xxHash"]:
        assert "copyright" in (notices / f"{name}.txt").read_text().lower()


def test_built_wheel(shell, tmp_path):
    check_installation(shell, tmp_path, build_wheel(tmp_path))


@pytest.mark.long
def test_pip_install_from_git(shell, tmp_path):
    check_installation(shell, tmp_path, f"git+{ROOT.as_uri()}")
