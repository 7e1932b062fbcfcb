"""What NVIDIA's assembler makes of the forward kernel."""

import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from devtool.environment import BUILD
from harness.commands import Commands
from harness.program import Attention, Program

PTXAS = Path(sysconfig.get_path("purelib")) / "nvidia/cu13/bin/ptxas"


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
def test_forward_does_not_spill(tmp_path, dtype, head_size, causal):
    source, ptx = tmp_path / "program.mlir", tmp_path / "forward.ptx"
    op = Attention(queries=1024, head_size=head_size, dtype=dtype, causal=causal)
    source.write_text(str(Program([op])))
    text = Commands(BUILD / "bin").call("meshattn-compile", source, "--target=sm_80", "--emit=ptx")
    [module] = [m for m in re.split(r"(?m)^(?=\.version)", text) if ".entry forward" in m]
    assert ("mma.sync" in module) == (dtype != "f32")
    ptx.write_text(module)

    for architecture in ("sm_80", "sm_90"):
        command = [PTXAS, "-v", f"-arch={architecture}", ptx, "-o", tmp_path / "forward.cubin"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report
