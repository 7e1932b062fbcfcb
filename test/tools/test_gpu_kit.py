"""The kit must work the first time it meets a GPU, so all of it runs here, in the emulator."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from devtool.bundle import needed_libraries
from devtool.environment import BUILD
from gpu_kit import assemble, cases
from harness.commands import Commands


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kit")
    assert assemble.assemble(folder, quick=True) < assemble.MOST_BYTES
    return folder


@pytest.fixture
def kit(original, tmp_path):
    return shutil.copytree(original, tmp_path / "moved kit")


def run(kit, *options, without=()):
    """Runs a kit on a host where the modules `without` cannot be imported."""
    host = kit.parent / "host"
    host.mkdir()
    for module in ("ml_dtypes", "safetensors", "meshattn", *without):
        (host / f"{module}.py").write_text(f"raise ImportError('no {module} here')")
    variables = os.environ | {
        "PYTHON": sys.executable,
        "PYTHONPATH": str(host),
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run([kit / "run", *options], cwd=host, env=variables, timeout=600)
    return done.returncode, json.loads((host / "meshattn-gpu-kit.json").read_text())


def failures(report):
    sections = ("checks", "timings", "peers")
    return {name: e for section in sections for name, e in report[section].items() if not e["ok"]}


def test_moved_kit_passes(kit):
    assert all(
        file.resolve().parent == kit / "lib" or "meshattn" not in name
        for name, file in needed_libraries(kit / "bin" / "meshattn-run").items()
    )
    status, report = run(kit, "--emulate")
    assert failures(report) == {}
    assert (status, report["ok"], report["emulated"]) == (0, True, True)
    assert report["checks"][f"nccl/cp{cases.EMULATED_RANKS}"]["collectives"] > 0
    shape, packed, training, packed_training, product = report["timings"]
    assert {"dq", "dk", "dv"} < set(report["timings"][packed_training])
    peers = {f"{peer}/{x}" for peer in ("cudnn", "flash", "flex") for x in (shape, training)}
    peers.add(f"cublas/{product}")
    assert set(report["peers"]) == {*peers, f"flex/{packed}", f"flex/{packed_training}"}


def test_failures_are_reported_and_the_rest_still_runs(kit):
    artifacts = kit / "artifacts" / "small"
    (artifacts / "cp2.mattn").write_bytes(b"damaged")
    # A program of the same signature that gives a wrong answer.
    source = artifacts / "bf16-d64.mlir"
    wrong = source.read_text().replace("{causal}", "")
    Commands(BUILD / "bin").compile(wrong, "sm_80", source.with_suffix(".mattn"))

    status, report = run(kit, "--emulate", without=["torch"])
    assert (status, report["ok"]) == (1, False)
    assert set(failures(report)) == {"kernels/bf16-d64", "nccl/cp2", *report["peers"]}
    assert all("no torch here" in peer["failure"] for peer in report["peers"].values())
    assert len(report["timings"]) == 5


def test_no_gpu_is_said_plainly(kit):
    status, report = run(kit)
    assert (status, report["ok"]) == (1, False)
    assert "--emulate" in report["notes"][0]
