"""Checks meshattn's GPU kernels against an f64 reference and under compute-sanitizer, runs sharded
programs, times the kernels beside PyTorch's, and tunes them. It writes a JSON report and a tuning
table. The status is 1 if one of meshattn's own steps failed, and else 3 if time ran out.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from gpu_kit import cases, host, precompiled, rates, torch_cases, tuning
from gpu_kit.bench import STEP_SECONDS, Bench, Job
from gpu_kit.steps import Entry, Steps
from harness.commands import Commands, Run, emulated_gpu
from harness.floats import Array

KIT = Path(__file__).resolve().parents[2]
# Each part, and its weight when the time is shared out.
PARTS = {"checks": 4, "sanitizer": 1, "timings": 4, "tuning": 2}
# The lists of steps in the report.
SECTIONS = (*PARTS, "peers")
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
PASSED, FAILED, UNFINISHED = 0, 1, 3
Place = tuple[str, str]


class Kit:
    def __init__(self, options: argparse.Namespace, unpacked: Path) -> None:
        self.options = options
        self.emulate: bool = options.emulate
        self.unpacked = unpacked
        self.catalogue = cases.Catalogue.of_kit(KIT, small=self.emulate)
        manifest = json.loads((KIT / cases.MANIFEST).read_text())
        self.target = manifest["target"]
        self.variants = manifest.pop("variants").get("small" if self.emulate else "full", {})
        self.report: Entry = {
            "kit": manifest,
            "emulated": self.emulate,
            "platform": platform.platform(),
            "ok": False,
            "notes": [],
            "left": [],
            **{part: {} for part in SECTIONS},
        }
        self.steps = Steps(self.report, options.output, options.seconds, options.filter)
        self.emulator = emulated_gpu(self.target) if self.emulate else {}
        device = "cpu" if self.emulate else "cuda"
        self.bench = Bench(device, self.emulator, options.jobs, self.steps.seconds_left)

    def artifact(self, name: str) -> Path:
        return self.unpacked / self.catalogue.artifact(name)

    def resume(self) -> None:
        earlier = json.loads(self.options.output.read_text())
        if not isinstance(earlier, dict) or any(
            earlier.get(key) != self.report[key] for key in ("kit", "emulated")
        ):
            raise ValueError("it is of another kit, or differs in --emulate")
        self.report |= {part: earlier.get(part, {}) for part in SECTIONS}

    def run(
        self,
        name: str,
        inputs: list[Array],
        results: int,
        *options: str,
        launcher: Sequence[str] = (),
        **how: Any,
    ) -> Run:
        timeout = min(STEP_SECONDS, self.steps.seconds_left())
        variables = host.runtime_variables(KIT) | self.emulator
        commands = Commands(KIT / "bin", variables, timeout, launcher)
        artifact = self.artifact(name)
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
        return {
            "ok": repeatable and all(verdict.holds for verdict in verdicts.values()),
            **({} if repeatable else {"failure": "two runs differ"}),
            "results": {result: str(verdict) for result, verdict in verdicts.items()},
            "kernels": sorted(kernels),
            "collectives": len(collectives),
        }

    def check_all(self, group: str, programs: Mapping[str, cases.Check]) -> None:
        communicator, jobs = ("nccl", 1) if group == "nccl" else ("in-process", self.options.jobs)
        actions = {
            f"{group}/{name}": partial(self.check, name, program, communicator)
            for name, program in programs.items()
        }
        self.steps.run("checks", actions, jobs)

    def check_torch(self) -> Entry:
        ranks = max(n for n in torch_cases.RANK_COUNTS if n <= self.report["nccl_ranks"])
        ranks = torch_cases.EMULATED_RANKS if self.emulate else ranks
        variables = {
            **os.environ,
            **self.emulator,
            precompiled.FOLDER_VARIABLE: str(self.unpacked / torch_cases.FOLDER),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
        script = [sys.executable, "-m", "gpu_kit.torch_rank", "cpu" if self.emulate else "cuda"]
        script += [self.target, str(self.unpacked / "store")]
        timeout = min(STEP_SECONDS, self.steps.seconds_left())
        run = partial(
            subprocess.run,
            cwd=KIT / "python",
            env=variables,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        with ThreadPoolExecutor(ranks) as pool:
            ended = list(pool.map(run, ([*script, str(n), str(ranks)] for n in range(ranks))))
        if failures := [
            f"status {x.returncode}: {x.stderr[-2000:]}" for x in ended if x.returncode
        ]:
            return {"ok": False, "failure": "\n".join(failures)}
        return dict(json.loads(re.findall(r'^{"ok".*', ended[0].stdout, re.MULTILINE)[-1]))

    def coverage(self) -> Entry:
        kernels = {k for entry in self.report["checks"].values() for k in entry.get("kernels", ())}

        def ran(kind: str, mark: str = "") -> bool:
            return any(f"{k}_".startswith(f"{kind}_") and mark in k for k in kernels)

        missing = [kind for kind in cases.KERNEL_KINDS if not ran(kind)]
        if self.target == "sm_90":
            missing += [
                f"{kind} for sm_90" for kind in cases.HOPPER_KINDS if not ran(kind, "_sm90")
            ]
        if missing:
            return {"ok": False, "failure": f"no check ran a kernel of kind {', '.join(missing)}"}
        return {"ok": True, "kernels": sorted(kernels)}

    def nccl_ranks(self) -> int:
        if self.emulate:
            self.steps.note(
                "Emulated: NCCL is a stand-in, peers run on the CPU, and no time counts."
            )
            return cases.EMULATED_RANKS
        try:
            self.report["gpus"] = host.gpus()
        except OSError as error:
            self.report["gpus"] = []
            self.steps.note(f"No GPU was found: {error}. Without one, pass --emulate.")
        if len(self.report["gpus"]) == 1:
            self.steps.note("One GPU allows NCCL only one rank: no data passes between GPUs.")
        return min(len(self.report["gpus"]), cases.MOST_NCCL_RANKS)

    def sanitize(self, name: str, program: cases.Check, launcher: Sequence[str]) -> Entry:
        self.run(name, program.random_inputs(), program.result_count, launcher=launcher)
        return {"ok": True}

    def time_all(self, jobs: Mapping[str, Job], place: Callable[[str, str], Place]) -> None:
        """`place` gives the part and the step that a side of a job has in the report."""
        pending = {}
        for name, (program, sides) in jobs.items():
            wanted = {
                x: side for x, side in sides.items() if self.steps.is_pending(*place(name, x))
            }
            if wanted:
                pending[name] = Job(program, wanted)
        for together in self.bench.rounds(pending):
            results = self.bench.run(together) if self.steps.seconds_allotted() else {}
            for name, job in together.items():
                for side in job.sides:
                    part, step = place(name, side)
                    if side in results.get(name, {}):
                        self.steps.record(part, step, results[name][side])
                    else:
                        self.steps.leave(part, [step])

    def do_checks(self) -> None:
        self.check_all("kernels", self.catalogue.kernels() | self.catalogue.features())
        self.check_all("kernels", self.catalogue.caches() | self.catalogue.around_attention())
        self.check_all("in-process", self.catalogue.on_one_gpu())
        if not self.options.filter.pattern:
            # It does not start unless there was time for all of the above.
            self.steps.run("checks", {"coverage": self.coverage})
        self.check_all("nccl", self.catalogue.over_nccl(self.report["nccl_ranks"]))
        self.steps.run("checks", {"torch": self.check_torch})

    def do_sanitizer(self) -> None:
        sanitizer = self.options.sanitizer or (None if self.emulate else host.sanitizer())
        if not sanitizer:
            self.steps.note("compute-sanitizer did not run. Name it with --sanitizer.")
            return
        actions = {
            f"{tool}/{name}": partial(
                self.sanitize, name, program, (sanitizer, f"--tool={tool}", "--error-exitcode=1")
            )
            for name, program in self.catalogue.sanitized().items()
            for tool in SANITIZER_TOOLS
        }
        self.steps.run("sanitizer", actions, self.options.jobs)

    def do_timings(self) -> None:
        timed = {peer: self.catalogue.timed_by(peer) for peer in self.options.peers}
        jobs = {
            name: Job(
                program,
                {"meshattn": self.artifact(name)} | {x: x for x in timed if name in timed[x]},
            )
            for name, program in self.catalogue.all_timed().items()
        }
        self.time_all(
            jobs,
            lambda name, side: ("peers", f"{side}/{name}") if side in timed else ("timings", name),
        )

    def do_tuning(self) -> None:
        subjects = tuning.subjects(self.catalogue)
        checks = {
            f"{name}/{n}/check": partial(
                self.check,
                tuning.program_name(name, n, "check"),
                subjects[name].check,
                "in-process",
            )
            for name, listed in self.variants.items()
            for n in range(len(listed))
        }
        self.steps.run("tuning", checks, self.options.jobs)
        jobs = {
            f"{name}/s{length}": Job(
                program,
                {
                    f"{name}/{n}/s{length}": self.artifact(
                        tuning.program_name(name, n, f"s{length}")
                    )
                    for n in range(len(listed))
                    if self.report["tuning"].get(f"{name}/{n}/check", {}).get("ok")
                },
            )
            for name, listed in self.variants.items()
            for length, program in subjects[name].timed.items()
        }
        self.time_all(jobs, lambda _, side: ("tuning", side))
        where = "the emulator, whose times mean nothing" if self.emulate else self.report["gpus"][0]
        table = tuning.table(self.variants, self.report["tuning"], f"Timed on {where}.")
        if table["entries"]:
            self.options.table.write_text(json.dumps(table, indent=1) + "\n")
            self.report["table"] = str(self.options.table)

    def do_everything(self) -> int:
        self.report["nccl_ranks"] = self.nccl_ranks()
        if not self.report["nccl_ranks"]:
            return FAILED
        with tarfile.open(KIT / cases.ARCHIVE) as archive:
            # The archive is the kit's own, and older Pythons have no filter to pass.
            archive.extraction_filter = lambda member, _: member
            archive.extractall(self.unpacked)
        parts = [part for part in PARTS if part in (self.options.only or PARTS)]
        # Each part has its share. Then whatever time they left goes to them in order.
        for is_shared in (True, False):
            self.report["left"] = []
            for i, part in enumerate(parts):
                self.steps.allot(PARTS[part] / sum(PARTS[p] for p in parts[i:]) if is_shared else 1)
                getattr(self, f"do_{part}")()
        return self.conclude()

    def conclude(self) -> int:
        for unit in rates.UNITS:
            self.report[unit] = rates.gather(self.report["timings"], self.report["peers"], unit)
            if self.report[unit]:
                print(f"\n{rates.render(self.report[unit], unit)}")
        if not any(self.report[part] for part in (*SECTIONS, "left")):
            self.steps.note("No step ran.")
            return FAILED
        ours = [entry for part in PARTS for entry in self.report[part].values()]
        if not all(entry["ok"] for entry in ours):
            return FAILED
        self.report["ok"] = not self.report["left"]
        return PASSED if self.report["ok"] else UNFINISHED


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def main() -> int:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("--emulate", action="store_true", help="run small sizes with no GPU")
    parser.add_argument("--only", choices=PARTS, nargs="+", help="run only these parts")
    parser.add_argument("--filter", type=pattern, default="", help="and only steps that match")
    parser.add_argument(
        "--peers", choices=rates.PEERS, nargs="*", default=rates.PEERS, help="time only these peers"
    )
    parser.add_argument("--output", type=Path, default=Path("meshattn-gpu-kit.json"))
    parser.add_argument("--table", type=Path, default=Path("meshattn-tuning.json"))
    parser.add_argument("--sanitizer", metavar="FILE", help="where compute-sanitizer is")
    parser.add_argument("--seconds", type=float, default=450, help="stop after this long")
    parser.add_argument("--resume", action="store_true", help="run the steps that the report lacks")
    jobs = min(len(os.sched_getaffinity(0)), 16)
    parser.add_argument("--jobs", type=int, default=jobs, help="untimed steps to run at once")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.table.is_dir() or not os.access(options.table.parent, os.W_OK):
        parser.error(f"cannot write the table {options.table}")

    with tempfile.TemporaryDirectory(prefix="meshattn-kit-") as unpacked:
        kit = Kit(options, Path(unpacked))
        try:
            if options.resume:
                kit.resume()
        except (OSError, ValueError) as error:
            parser.error(f"cannot resume from {options.output}: {error}")
        try:
            kit.steps.save()
        except OSError as error:
            parser.error(f"cannot write the report: {error}")
        with contextlib.closing(kit.bench):
            status = kit.do_everything()
    kit.steps.save()
    outcome = {PASSED: "Passed", FAILED: "FAILED", UNFINISHED: "Passed so far"}[status]
    print(f"\n{outcome}. The report is in {options.output}.")
    if left := kit.report["left"]:
        print(f"Time ran out with {len(left)} steps left. Run again with --resume.")
    if "table" in kit.report:
        print(f"To compile with the fastest variants, pass --tuning={options.table}.")
    return status


if __name__ == "__main__":
    sys.exit(main())
