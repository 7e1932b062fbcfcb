"""The kit must work the first time it meets a GPU, so all of it runs here, in the emulator."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from functools import partial

import pytest

from devtool.bundle import needed_libraries
from devtool.environment import BUILD, ROOT
from gpu_kit import assemble, bench, cases, rates, tuning
from gpu_kit.steps import Steps
from harness.commands import Commands


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kit")
    assert assemble.assemble(folder, "sm_90", quick=True) < assemble.MOST_BYTES
    return folder


@pytest.fixture
def kit(original, tmp_path):
    return shutil.copytree(original, tmp_path / "moved kit")


def run(kit, *options, without=()):
    """Runs a kit on a host where the modules `without` cannot be imported."""
    host = kit.parent / "host"
    host.mkdir(exist_ok=True)
    for module in ("ml_dtypes", "safetensors", "meshattn", *without):
        (host / f"{module}.py").write_text(f"raise ImportError('no {module} here')")
    variables = os.environ | {
        "PYTHON": sys.executable,
        "PYTHONPATH": str(host),
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run([kit / "run", *options], cwd=host, env=variables, timeout=600)
    return done.returncode, json.loads((host / "meshattn-gpu-kit.json").read_text())


def sanitizer(folder, status):
    """Stands in for compute-sanitizer: it runs the program, and racecheck ends with `status`."""
    script = folder / "sanitizer"
    script.write_text(
        '#!/bin/sh\ntool=$1\nshift 2\n"$@" || exit\necho "findings of $tool"\n'
        f'[ "$tool" != --tool=racecheck ] || exit {status}\n'
    )
    script.chmod(0o755)
    return f"--sanitizer={script}"


def failures(report):
    sections = ("checks", "sanitizer", "timings", "tuning", "peers")
    return {name: e for section in sections for name, e in report[section].items() if not e["ok"]}


def test_moved_kit_passes(kit):
    assert all(
        file.resolve().parent == kit / "lib" or "meshattn" not in name
        for name, file in needed_libraries(kit / "bin" / "meshattn-run").items()
    )
    status, report = run(kit, "--emulate", sanitizer(kit, 0))
    assert failures(report) == {}
    assert (status, report["ok"], report["emulated"]) == (0, True, True)
    assert report["checks"][f"nccl/cp{cases.EMULATED_RANKS}"]["collectives"] > 0
    assert {"ring/dk", "eager/out", "compiled/dq"} < set(report["checks"]["torch"]["results"])
    shape, training, packed, packed_training, product, experts, decode, int8 = report["timings"]
    assert {"dq", "dk", "dv"} < set(report["timings"][packed_training])
    peers = {f"{peer}/{x}" for peer in ("cudnn", "flash", "flex") for x in (shape, training)}
    peers |= {f"cublas/{product}", f"loop/{experts}", f"cudnn/{decode}", f"flash/{decode}"}
    sides = {name: set(row) for name, row in report["gbps"].items()}
    assert sides == {decode: {"meshattn", "cudnn", "flash"}, int8: {"meshattn"}}
    assert set(report["peers"]) == {*peers, f"flex/{packed}", f"flex/{packed_training}"}
    assert len(report["sanitizer"]) == 3

    # Each variant ran a kernel of its own, and the compiler takes the table.
    checks = [report["tuning"][f"forward-d64-causal/{number}/check"] for number in range(3)]
    assert len({str(check["kernels"]) for check in checks}) == 3
    table = kit.parent / "host" / report["table"]
    assert len(json.loads(table.read_text())["entries"]) == len(tuning.LENGTHS)
    Commands(BUILD / "bin").plan(ROOT / "examples/causal_gqa.mlir", "sm_90", f"--tuning={table}")


def test_failures_are_reported_and_the_rest_still_runs(kit):
    with tarfile.open(kit / cases.ARCHIVE) as archive:
        archive.extractall(kit)
    artifacts = kit / "artifacts" / "small"
    (artifacts / "cp2.mattn").write_bytes(b"damaged")
    # A program of the same signature that gives a wrong answer.
    source = artifacts / "bf16-d64.mlir"
    wrong = source.read_text().replace("{causal}", "")
    Commands(BUILD / "bin").compile(wrong, "sm_90", source.with_suffix(".mattn"))
    (artifacts / "tuning/forward-d64-causal/1-check.mattn").write_bytes(b"damaged")
    with tarfile.open(kit / cases.ARCHIVE, "w") as archive:
        archive.add(kit / "artifacts", "artifacts")

    steps = "--filter=(bf16-d64|cp2|x2)$|s128|product-|forward-"
    status, report = run(kit, "--emulate", steps, sanitizer(kit, 1), without=["torch"])
    assert (status, report["ok"]) == (1, False)
    assert set(failures(report)) == {
        "kernels/bf16-d64",
        "nccl/cp2",
        "racecheck/bf16-d64",
        "forward-d64-causal/1/check",
        *report["peers"],
        *report["timings"],
        *(f"forward-d64-causal/{number}/s{n}" for number in (0, 2) for n in tuning.LENGTHS),
    }
    assert "findings of --tool=racecheck" in report["sanitizer"]["racecheck/bf16-d64"]["failure"]
    assert "forward-d64-causal/1/s1024" not in report["tuning"], "a wrong variant was timed"
    assert all("no torch here" in peer["failure"] for peer in report["peers"].values())
    assert len(report["timings"]) == 5


def test_picked_steps_that_time_left_are_resumed(kit, capfd):
    picked = ("--emulate", "--only", "timings", "--peers", "--filter=causal$")
    name = "bf16-d64-s128-causal"
    status, report = run(kit, *picked, "--seconds=0")
    assert (status, report["ok"], report["left"]) == (3, False, [f"timings {name}"])
    status, first = run(kit, *picked, "--resume")
    assert (status, first["left"], first["checks"], list(first["timings"])) == (0, [], {}, [name])
    assert run(kit, *picked, "--resume") == (0, first)
    assert run(kit, "--resume") == (2, first)
    assert "differs in --emulate" in capfd.readouterr().err


def test_a_hang_is_a_failure_unless_the_kit_ran_out_of_time(tmp_path):
    report = {"left": [], "checks": {}}
    steps = Steps(report, tmp_path / "report", 0.5, re.compile(""))

    def hang(limit):
        subprocess.run(["sleep", "60"], timeout=limit())

    limits = {"hung": lambda: 0.01, "cut": steps.seconds_left, "late": None}
    steps.run("checks", {name: partial(hang, limit) for name, limit in limits.items()})
    assert list(report["checks"]) == ["hung"] and not report["checks"]["hung"]["ok"]
    assert report["left"] == ["checks cut", "checks late"]


class Fatal:
    """Ends the worker that unpickles it."""

    def __reduce__(self):
        return os._exit, (9,)


def test_a_side_that_ends_its_worker_takes_no_other_with_it():
    program = cases.Catalogue(small=True, quick=True).timed()["bf16-d64-s128-causal"]
    with contextlib.closing(bench.Bench("cpu", {}, 1, lambda: 300)) as workers:
        results = workers.run({"job": bench.Job(program, {"flash": "flash", "fatal": Fatal()})})
    assert results["job"]["flash"]["ok"]
    assert results["job"]["fatal"] == {"ok": False, "failure": "the worker ended with status 9"}


def test_times_outlast_a_profiler_that_fails(monkeypatch):
    from gpu_kit import timer

    def refuse(**_):
        raise RuntimeError("no CUPTI")

    program = cases.Catalogue(small=True, quick=True).timed()["bf16-d64-s128-causal"]
    timed = timer.Timer(program, {"flash": "flash"}, "cpu")
    timed.device = "cuda"
    monkeypatch.setattr(timed, "_time", lambda call, count: [0.01] * count)
    monkeypatch.setattr(timer, "profile", refuse)
    monkeypatch.setattr(timer.torch.cuda, "synchronize", lambda: None)
    entry = timed.measure()["flash"]
    assert entry["ok"] and entry["seconds"] == [0.01] * timer.TURNS
    assert "no CUPTI" in entry["profiler"]


def test_the_table_takes_only_a_clear_and_correct_winner():
    listed = [{"kernel": "forward_bf16_d64", "tuning": {"keys": keys}} for keys in (1, 2, 3)]
    results = {
        f"a/{number}/s{length}": {"ok": number != 2, "seconds": [seconds]}
        for number, pair in enumerate([(1, 1), (0.99, 0.5), (0.1, 0.1)])
        for length, seconds in zip(tuning.LENGTHS, pair, strict=True)
    }
    entries = tuning.table({"a": listed, "untimed": listed}, results, "")["entries"]
    assert [(e["kernel"], e["sizes"]["keys"][0], e["tuning"]["keys"]) for e in entries] == [
        ("forward_*f16_d64", 1, 1),
        ("forward_*f16_d64", 4097, 2),
    ]


def test_the_backward_rate_leaves_out_the_forward_pass():
    forward = {"ok": True, "seconds": [1], "tflops": 2}
    both = {"ok": True, "seconds": [7], "tflops": 1}
    rows = rates.gather(
        {"x": forward, "x-train": both}, {"flex/x": forward, "cudnn/x": {"ok": False}}
    )
    assert rows["x-backward"] == {"meshattn": 5 / 6}
    assert rows["x"] == {"meshattn": 2, "flex": 2}


def test_no_gpu_is_said_plainly(kit):
    status, report = run(kit)
    assert (status, report["ok"]) == (1, False)
    assert "--emulate" in report["notes"][0]
