"""The kit must work the first time it meets a GPU, so all of it runs here, in the emulator."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from devtool.environment import BUILD, ROOT, group_pins
from devtool.wheel import interpreter
from gpu_kit import assemble, bench, cases, rates, suite, tuning, workloads
from gpu_kit.compiler import Compiler
from gpu_kit.main import SECTIONS
from gpu_kit.steps import Steps
from harness.commands import Commands


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kit")
    assemble.assemble(folder, "sm_90", quick=True, python=None)
    return folder


@pytest.fixture
def kit(original, tmp_path):
    return shutil.copytree(original, tmp_path / "moved kit")


def run(kit, *options, without=(), python=sys.executable):
    """Runs a kit on a host that cannot import the modules `without`, nor what the kit carries."""
    host = kit.parent / "host"
    host.mkdir(exist_ok=True)
    for module in ("ml_dtypes", "safetensors", "meshattn", "pytest", "pluggy", "pip", *without):
        (host / f"{module}.py").write_text(f"raise ImportError('no {module} here')")
    variables = os.environ | {
        "PYTHON": str(python),
        "PYTHONPATH": str(host),
        "CUDA_VISIBLE_DEVICES": "",
        "MESHATTN_CACHE_DIR": str(BUILD / "kernel-cache"),
        "MESHATTN_TUNING": "no such table",
    }
    done = subprocess.run([kit / "run", *options], cwd=host, env=variables)
    report = host / "meshattn-gpu-kit.json"
    return done.returncode, json.loads(report.read_text()) if report.exists() else None


def sanitizer(folder, status, findings="findings of $tool"):
    """Stands in for compute-sanitizer: it runs the program, and racecheck ends with `status`."""
    script = folder / "sanitizer"
    script.write_text(
        f'#!/bin/sh\ntool=$1\nshift 2\n"$@" || exit\necho "{findings}"\n'
        f'[ "$tool" != --tool=racecheck ] || exit {status}\n'
    )
    script.chmod(0o755)
    return f"--sanitizer={script}"


def failures(report):
    return {name: e for section in SECTIONS for name, e in report[section].items() if not e["ok"]}


def append(file, text):
    file.write_text(file.read_text() + text)


@pytest.mark.long
def test_the_whole_kit_is_small_and_passes_in_a_clean_python_3_12(tmp_path):
    kit, environment = tmp_path / "kit", BUILD / "gpu-kit-host"
    assert assemble.main([str(kit)]) == 0
    assert sum(file.stat().st_size for file in kit.rglob("*")) < 56_000_000
    python = environment / "bin" / "python"
    if not python.with_name("pip").exists():
        subprocess.run([interpreter("3.12"), "-m", "venv", environment], check=True)
    frameworks = [x for x in group_pins("torch") + group_pins("jax") if "nanobind" not in x]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *frameworks], check=True)

    status, report = run(kit, "--emulate", python=python)
    assert failures(report) == {}
    assert (status, report["kit"]["python"]) == (0, "3.12")
    listed = report["tests"]["collection"]["tests"]
    needing_more = [name for name in listed if re.search("transformers|is_served", name)]
    assert set(report["tests"]) == {"collection", *listed} - set(needing_more)
    assert "test_cuda_transformers did not run: the host lacks transformers." in report["notes"]


@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_the_programs_compile_at_a_gpus_sizes(target):
    """The emulator gets smaller ones, so a GPU host would be the first to try."""
    full = cases.Catalogue(small=False, quick=False)
    groups = [full.kernels(), full.features(), full.caches(), full.around_attention()]
    groups += [full.on_one_gpu(), full.all_timed()]
    groups += map(full.over_nccl, range(1, cases.MOST_NCCL_RANKS + 1))
    for program in (program for group in groups for program in group.values()):
        with Compiler(Commands(BUILD / "bin"), target).artifact(program) as artifact:
            assert artifact.stat().st_size


def test_moved_kit_passes(kit, capfd):
    status, report = run(kit, "--emulate", sanitizer(kit, 0))
    assert failures(report) == {}
    assert (status, report["ok"], report["emulated"]) == (0, True, True)
    order = re.findall(r"^(\w+ \S+): ok", capfd.readouterr().out, re.MULTILINE)
    assert set(order[:2]) == {"checks kernels/bf16-d64", "checks kernels/bf16-d64-train"}
    assert set(order[2:8]) == {
        f"{side}bf16-d64-s128-causal{suffix}"
        for side in ("timings ", "peers cudnn/", "peers flash/")
        for suffix in ("", "-train")
    }
    assert report["tests"]["test_cuda_arrays.py::test_a_ring_in_a_graph"]["ok"]
    assert {name.partition("::")[0] for name in report["tests"]["collection"]["tests"]} == {
        file.name for file in ROOT.glob("test/gpu/test_*.py")
    }
    assert report["checks"][f"nccl/cp{cases.EMULATED_RANKS}"]["collectives"] > 0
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


# One program gives a wrong answer, and two artifacts are damaged.
FAULTS = """
def faulty(self, program, target, artifact, option, compile=Commands.compile):
    from gpu_kit.cases import Catalogue
    catalogue = Catalogue(small=True, quick=True)
    if program == catalogue.kernels()["bf16-d64"]:
        program = str(program).replace("{causal}", "")
    compile(self, program, target, artifact, option)
    is_plain = '"tuning": null' in Path(option.removeprefix("--tuning=")).read_text()
    if is_plain or program == catalogue.over_nccl(2)["cp2"]:
        artifact.write_bytes(b"damaged")
    return artifact

Commands.compile = faulty
"""


def test_failures_are_reported_and_the_rest_still_runs(kit):
    append(kit / "tools/harness/commands.py", FAULTS)
    for file in kit.glob("test/gpu/test_*.py"):
        file.write_text("")
    (kit / "test/gpu/test_broken.py").write_text("import torch")
    (kit / "test/gpu/test_wrong.py").write_text("def test_a_ring_in_a_graph(): assert 2 + 2 == 5")
    shutil.copy(kit / "test/gpu/test_wrong.py", kit / "test/gpu/test_needy.py")
    needs = 'NEEDS["test_needy"] = ["numpy", "no_module"], ["sh", "no-command"]'
    append(kit / "tools/gpu_kit/suite.py", needs)

    steps = "--filter=(bf16-d64|cp2|x2)$|s128|product-|forward-|graph"
    status, report = run(kit, "--emulate", steps, sanitizer(kit, 1), without=["torch"])
    assert (status, report["ok"]) == (1, False)
    assert set(failures(report)) == {
        "kernels/bf16-d64",
        "nccl/cp2",
        "racecheck/bf16-d64",
        "collection",
        "test_wrong.py::test_a_ring_in_a_graph",
        "forward-d64-causal/2/check",
        *report["peers"],
        *report["timings"],
        *(f"forward-d64-causal/{number}/s{n}" for number in (0, 1) for n in tuning.LENGTHS),
    }
    assert "findings of --tool=racecheck" in report["sanitizer"]["racecheck/bf16-d64"]["failure"]
    assert "(2 + 2) == 5" in report["tests"]["test_wrong.py::test_a_ring_in_a_graph"]["failure"]
    assert "test_needy did not run: the host lacks no_module, no-command." in report["notes"]
    assert "forward-d64-causal/2/s1024" not in report["tuning"], "a wrong variant was timed"
    assert all("no torch here" in peer["failure"] for peer in report["peers"].values())
    assert len(report["timings"]) == 5


def test_a_sanitizer_that_refuses_the_device_is_a_note(kit):
    refusing = sanitizer(kit, 1, "========= Error: Device not supported.")
    steps = "--only", "checks", "sanitizer", "--filter=nccl/x2|racecheck"
    status, report = run(kit, "--emulate", *steps, refusing)
    assert (status, report["sanitizer"]) == (0, {})
    assert report["notes"][-1] == "compute-sanitizer did not run: it does not support this device."


def test_a_kit_for_another_python_says_so(kit, capfd):
    manifest = json.loads((kit / "kit.json").read_text())
    (kit / "kit.json").write_text(json.dumps(manifest | {"python": "3.99"}))
    assert run(kit, "--emulate") == (2, None)
    assert "this kit is for Python 3.99" in capfd.readouterr().err


def test_a_test_that_hangs_leaves_no_rank_behind(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\nsleep 600 &\necho $! > '{tmp_path}/rank'\nwait\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    with pytest.raises(subprocess.TimeoutExpired):
        suite.Suite(True, 120).run("test", 1)
    status = Path("/proc", (tmp_path / "rank").read_text().strip(), "status")
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        deadline = time.monotonic() + 60
        while "zombie" not in status.read_text():
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.mark.parametrize("name", ["causal", "packed-train"])
def test_flash_attention_4_gets_its_own_layout_and_the_documents(name, monkeypatch):
    """Its two functions, as its interface states them, on the CPU."""
    import torch

    from gpu_kit import sides

    def dense(q, k, v, *, causal, softmax_scale):
        assert q.is_contiguous()
        out = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal, scale=softmax_scale
        )
        return out.transpose(1, 2).contiguous(), None

    def varied(*qkv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **keywords):
        lengths = cu_seqlens_q.diff().tolist()
        assert cu_seqlens_k.dtype == torch.int32 and max(lengths) == max_seqlen_q == max_seqlen_k
        sequences = zip(*(x[None].split(lengths, 1) for x in qkv), strict=True)
        return torch.cat([dense(*each, **keywords)[0][0] for each in sequences]), None

    interface = SimpleNamespace(flash_attn_func=dense, flash_attn_varlen_func=varied)
    monkeypatch.setitem(sys.modules, "flash_attn.cute.interface", interface)
    program = cases.Catalogue(small=True, quick=True).timed_by("fa4")[f"bf16-d64-s128-{name}"]
    work = workloads.work_for(replace(program, ops=[replace(program.ops[0], batch=2)]))
    (call,) = sides.theirs("fa4", "cpu", work)
    verdicts = work.verdicts(list(map(sides.peers.to_array, call())))
    assert all(verdict.holds for verdict in verdicts.values()), verdicts


def test_picked_steps_that_time_left_are_resumed(kit, capfd):
    picked = ("--emulate", "--only", "timings", "--peers", "--filter=causal$", "--jobs=1")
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
    steps = Steps(report, tmp_path / "report", 0.5, re.compile(""), 60)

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


def test_packed_heads_are_only_for_few_queries_and_come_first():
    listed = [{"kernel": "forward_bf16_d128", "tuning": {"heads": heads}} for heads in (1, 4)]
    results = {
        f"{name}/{number}/s1024": {"ok": True, "seconds": [2 - number]}
        for name, number in [("dense", 0), (tuning.GROUPED, 0), (tuning.GROUPED, 1)]
    }
    packed, dense = tuning.table({"dense": listed, tuning.GROUPED: listed}, results, "")["entries"]
    assert packed["tuning"] == {"heads": 4} and packed["sizes"]["queries"] == (1, 32)
    assert set(dense["sizes"]) == {"keys"}


def test_the_hardwares_tanh_is_not_extended_to_f16():
    listed = [{"kernel": "forward_bf16_d128", "tuning": {"tanh_cap": cap}} for cap in (0, 8)]
    results = {f"a/{number}/s1024": {"ok": True, "seconds": [2 - number]} for number in (0, 1)}
    [entry] = tuning.table({"a": listed}, results, "")["entries"]
    assert entry["kernel"] == "forward_bf16_d128"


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
