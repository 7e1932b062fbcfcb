"""An artifact of every format version still runs, and gives the right result."""

import re
from pathlib import Path

import pytest

from devtool.environment import BUILD, ROOT
from harness.commands import Commands
from harness.program import Attention, Program

FOLDER = Path(__file__).parent / "Inputs" / "artifacts"
NEWEST = re.search(r"kVersion = (\d+)", (ROOT / "runtime/format/Container.h").read_text())[1]


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
@pytest.mark.parametrize("version", range(1, int(NEWEST) + 1))
def test_runs(version, target):
    artifact = FOLDER / f"v{version}-{target}.mattn"
    assert int.from_bytes(artifact.read_bytes()[8:12], "little") == version
    program = Program([Attention(queries=50, head_size=8, causal=True)])
    inputs = program.random_inputs()
    run = Commands(BUILD / "bin").run(artifact, inputs, 2, "--poison", emulate=target != "cpu")
    assert all(verdict.holds for verdict in program.verdicts(inputs, run.results).values())
