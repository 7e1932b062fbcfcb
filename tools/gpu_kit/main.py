"""Checks meshattn's GPU kernels against an f64 reference, runs sharded programs, times the kernels
beside PyTorch's, and writes one JSON file. The status is 0 if all of meshattn's own steps passed.
"""

import argparse
import json
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from gpu_kit import cases, host, timing
from harness.commands import Commands, Run
from harness.floats import Array

KIT = Path(__file__).resolve().parents[2]
PEERS = ("cudnn", "flash", "flex", "cublas")
STEP_SECONDS = 60
Entry = dict[str, Any]


class Kit:
    def __init__(self, emulate: bool, output: Path, seconds: float) -> None:
        self.emulate = emulate
        self.output = output
        self.deadline = time.monotonic() + seconds
        self.catalogue = cases.Catalogue.of_kit(KIT, small=emulate)
        self.kernels: set[str] = set()
        self.report: dict[str, Any] = {
            "kit": json.loads((KIT / cases.MANIFEST).read_text()),
            "emulated": emulate,
            "platform": platform.platform(),
            "ok": False,
            "notes": [],
            "checks": {},
            "timings": {},
            "peers": {},
        }

    def note(self, text: str) -> None:
        print(text, flush=True)
        self.report["notes"].append(text)

    def save(self) -> None:
        self.output.write_text(json.dumps(self.report, indent=1) + "\n")

    def seconds_left(self) -> float:
        return max(0, self.deadline - time.monotonic())

    def record(self, section: str, name: str, entry: Entry) -> None:
        """Saves at once, so that whatever ends the script leaves the results so far."""
        self.report[section][name] = entry
        outcome = "ok" if entry["ok"] else f"FAILED: {entry.get('failure', 'out of tolerance')}"
        print(f"{section} {name}: {outcome}", flush=True)
        self.save()

    def step(self, section: str, name: str, action: Callable[[], Entry]) -> None:
        try:
            entry = action() if self.seconds_left() else {"ok": False, "failure": "out of time"}
        except Exception as error:
            entry = {"ok": False, "failure": f"{type(error).__name__}: {error}"}
        self.record(section, name, entry)

    def run(self, name: str, inputs: list[Array], results: int, *options: str, **how: Any) -> Run:
        timeout = min(STEP_SECONDS, self.seconds_left())
        commands = Commands(KIT / "bin", host.runtime_variables(KIT), timeout)
        artifact = KIT / self.catalogue.artifact(name)
        return commands.run(artifact, inputs, results, *options, emulate=self.emulate, **how)

    def check(self, name: str, program: cases.Check, communicator: str) -> Entry:
        inputs = program.random_inputs()
        options = ("--poison", f"--communicator={communicator}")
        run = self.run(name, inputs, program.result_count, *options, trace=True)
        repeatable = not cases.is_repeatable(program) or run.equals(
            self.run(name, inputs, program.result_count, *options)
        )
        verdicts = program.verdicts(inputs, run.results)
        kernels = {event["args"]["kernel"] for event in run.spans("kernel")}
        collectives = [event["args"] for event in run.spans("collective")]
        # In-process reductions launch this kernel inside the collective's own event.
        if communicator == "in-process" and any("Reduce" in each["kind"] for each in collectives):
            kernels.add("combine")
        self.kernels |= kernels
        return {
            "ok": repeatable and all(verdict.holds for verdict in verdicts.values()),
            **({} if repeatable else {"failure": "two runs differ"}),
            "results": {result: str(verdict) for result, verdict in verdicts.items()},
            "kernels": sorted(kernels),
            "collectives": len(collectives),
        }

    def check_all(self, group: str, programs: Mapping[str, cases.Check], communicator: str) -> None:
        for name, program in programs.items():
            self.step("checks", f"{group}/{name}", partial(self.check, name, program, communicator))

    def coverage(self) -> Entry:
        def ran(kind: str) -> bool:
            return any(f"{kernel}_".startswith(f"{kind}_") for kernel in self.kernels)

        if missing := [kind for kind in cases.KERNEL_KINDS if not ran(kind)]:
            return {"ok": False, "failure": f"no check ran a kernel of kind {', '.join(missing)}"}
        return {"ok": True, "kernels": sorted(self.kernels)}

    def nccl_ranks(self) -> int:
        if self.emulate:
            self.note("Emulated: NCCL is a stand-in, the peers run on the CPU, and no time counts.")
            return cases.EMULATED_RANKS
        try:
            self.report["gpus"] = host.gpus()
        except OSError as error:
            self.report["gpus"] = []
            self.note(f"No GPU was found: {error}. Without one, pass --emulate.")
        if len(self.report["gpus"]) == 1:
            self.note("One GPU allows NCCL only one rank: no data passes between GPUs in this run.")
        return min(len(self.report["gpus"]), cases.MOST_NCCL_RANKS)

    def time_ours(
        self, name: str, results: int, work: timing.Work, warmup: int, repeat: int
    ) -> tuple[list[float], list[Array]]:
        run = self.run(name, work.arguments, results, f"--warmup={warmup}", repeat=repeat)
        return run.seconds, run.results

    def time_peer(self, peer: str, seconds: float) -> None:
        device = "cpu" if self.emulate else "cuda"
        command = [sys.executable, "-m", "gpu_kit.peer", str(KIT), peer, device]
        try:
            done = subprocess.run(command, capture_output=True, timeout=seconds, check=False)
            printed = done.stdout
            failure = f"status {done.returncode}: {done.stderr.decode(errors='replace')[-2000:]}"
        except subprocess.TimeoutExpired as error:
            printed, failure = error.stdout or b"", "out of time"
        lines = printed.splitlines()
        entries = [json.loads(x) for x in lines if x.startswith(b'{"name"') and x.endswith(b"}")]
        by_name = {entry.pop("name"): entry for entry in entries}
        for name in self.catalogue.timed_by(peer):
            entry = by_name.get(name, {"ok": False, "failure": failure})
            self.record("peers", f"{peer}/{name}", entry)

    def print_rates(self) -> None:
        print(f"\n{'TFLOP/s':28}" + "".join(f"{side:>10}" for side in ("meshattn", *PEERS)))
        for name, ours in self.report["timings"].items():
            entries = [ours, *(self.report["peers"].get(f"{peer}/{name}") for peer in PEERS)]
            rates = [
                "" if not entry else f"{entry['tflops']:.4g}" if entry["ok"] else "failed"
                for entry in entries
            ]
            print(f"{name:28}" + "".join(f"{rate:>10}" for rate in rates))

    def do_everything(self) -> None:
        ranks = self.report["nccl_ranks"] = self.nccl_ranks()
        if not ranks:
            return
        self.check_all("kernels", self.catalogue.kernels(), "in-process")
        self.check_all("kernels", self.catalogue.features(), "in-process")
        self.check_all("kernels", self.catalogue.around_attention(), "in-process")
        self.check_all("in-process", self.catalogue.on_one_gpu(), "in-process")
        self.step("checks", "coverage", self.coverage)
        self.check_all("nccl", self.catalogue.over_nccl(ranks), "nccl")
        for name, program in (self.catalogue.timed() | self.catalogue.timed_products()).items():
            timer = partial(self.time_ours, name, program.result_count)
            self.step("timings", name, partial(timing.measure, program, timer, self.emulate))
        ours = [*self.report["checks"].values(), *self.report["timings"].values()]
        self.report["ok"] = all(entry["ok"] for entry in ours)
        # A peer that hangs leaves the later ones their share of the time.
        for i, peer in enumerate(PEERS):
            self.time_peer(peer, self.seconds_left() / (len(PEERS) - i))
        self.print_rates()


def main() -> int:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("--emulate", action="store_true", help="run small sizes with no GPU")
    parser.add_argument("--output", type=Path, default=Path("meshattn-gpu-kit.json"))
    parser.add_argument("--seconds", type=float, default=450, help="stop after this long")
    options = parser.parse_args()

    kit = Kit(options.emulate, options.output, options.seconds)
    try:
        kit.save()
    except OSError as error:
        parser.error(f"cannot write the report: {error}")
    kit.do_everything()
    kit.save()
    print(f"\n{'Passed' if kit.report['ok'] else 'FAILED'}. The report is in {options.output}.")
    return 0 if kit.report["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
