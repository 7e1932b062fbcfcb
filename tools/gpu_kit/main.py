"""Checks meshattn's GPU kernels against an f64 reference, and times them beside cuDNN. Then it runs
the other checks and the package's GPU tests, times other peers, runs compute-sanitizer and tunes.
It writes a JSON report and a tuning table. The status is 1 if one of meshattn's own steps failed,
and else 3 if time ran out.
"""

import argparse
import contextlib
import json
import math
import os
import platform
import re
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from gpu_kit import cases, host, rates, suite, tuning, wheels
from gpu_kit.bench import Bench, Job
from gpu_kit.compiler import Compiler
from gpu_kit.steps import Entry, Steps, Unavailable, save_json
from harness.commands import CommandError, Commands, emulated_gpu

# Each part, and its weight when the time that the first two answers leave is shared out.
PARTS = {"checks": 3, "tests": 4, "timings": 3, "sanitizer": 1, "tuning": 2}
# These compile nothing, so they do not hold up the first timings.
FIRST_PEERS = ("cudnn", "flash")
# For a call and for a step, on a GPU and in the emulator.
SECONDS = {False: (450, 120), True: (math.inf, 900)}
# The lists of steps in the report.
SECTIONS = (*PARTS, "peers")
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
PASSED, FAILED, UNFINISHED = 0, 1, 3
Place = tuple[str, str]


class Kit:
    def __init__(self, options: argparse.Namespace, manifest: Entry, prefix: Path) -> None:
        """`prefix` is an empty folder to install the wheels in."""
        self.options, self.prefix = options, prefix
        self.emulate: bool = options.emulate
        self.catalogue = cases.Catalogue(small=self.emulate, quick=manifest["quick"])
        self.target = manifest["target"]
        self.report: Entry = {
            "kit": manifest,
            "emulated": self.emulate,
            "platform": platform.platform(),
            "ok": False,
            "notes": [],
            "left": [],
            **{part: {} for part in SECTIONS},
        }
        seconds, each = SECONDS[self.emulate]
        seconds = seconds if options.seconds is None else options.seconds
        self.steps = Steps(self.report, options.output, seconds, options.filter, each)
        self.emulator = emulated_gpu(self.target) if self.emulate else {}
        device = "cpu" if self.emulate else "cuda"
        self.bench = Bench(device, self.emulator, options.jobs, self.steps.timeout)
        self.is_sanitizable = True

    def resume(self) -> None:
        earlier = json.loads(self.options.output.read_text())
        if not isinstance(earlier, dict) or any(
            earlier.get(key) != self.report[key] for key in ("kit", "emulated")
        ):
            raise ValueError("it is of another kit, or differs in --emulate")
        self.report |= {part: earlier.get(part, {}) for part in SECTIONS}

    def commands(self, launcher: Sequence[str] = ()) -> Commands:
        variables = host.runtime_variables() | self.emulator
        return Commands(self.prefix / "bin", variables, self.steps.timeout(), launcher)

    def compiler(self, variant: tuning.Variant | None = None) -> Compiler:
        return Compiler(self.commands(), self.target, variant)

    def check(
        self, program: cases.Check, communicator: str, variant: tuning.Variant | None = None
    ) -> Entry:
        inputs = program.random_inputs()
        with self.compiler(variant).artifact(program) as artifact:
            options = "--poison", f"--communicator={communicator}"
            given = artifact, inputs, program.result_count, *options
            run = self.commands().run(*given, emulate=self.emulate, trace=True)
            repeatable = not cases.is_repeatable(program) or run.equals(
                self.commands().run(*given, emulate=self.emulate)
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
            f"{group}/{name}": partial(self.check, program, communicator)
            for name, program in programs.items()
        }
        self.steps.run("checks", actions, jobs)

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

    def sanitize(self, program: cases.Check, launcher: Sequence[str]) -> Entry:
        if self.is_sanitizable:
            try:
                with self.compiler().artifact(program) as artifact:
                    given = artifact, program.random_inputs(), program.result_count
                    self.commands(launcher).run(*given, emulate=self.emulate)
                return {"ok": True}
            except CommandError as error:
                if "Device not supported" not in str(error):
                    raise
                self.is_sanitizable = False
        raise Unavailable("compute-sanitizer did not run: it does not support this device.")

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
        if self.options.jobs == 1:
            # An idle worker would keep a GPU in exclusive mode from the checks that follow.
            self.bench.close()

    def time_beside(self, programs: Mapping[str, cases.Timed], peers: Sequence[str]) -> None:
        timed = {peer: self.catalogue.timed_by(peer) for peer in peers}
        ours: dict[str, Compiler | str] = {"meshattn": self.compiler()}
        jobs = {
            name: Job(program, ours | {x: x for x in timed if name in timed[x]})
            for name, program in programs.items()
        }
        self.time_all(
            jobs,
            lambda name, side: ("peers", f"{side}/{name}") if side in timed else ("timings", name),
        )

    def check_attention(self) -> None:
        self.check_all("kernels", self.catalogue.kernels())

    def time_attention(self) -> None:
        dense = {name: x for name, x in self.catalogue.timed().items() if not x.ops[0].segments}
        self.time_beside(dense, [peer for peer in self.options.peers if peer in FIRST_PEERS])

    def do_checks(self) -> None:
        self.check_all("kernels", self.catalogue.kernels() | self.catalogue.features())
        self.check_all("kernels", self.catalogue.caches() | self.catalogue.around_attention())
        self.check_all("in-process", self.catalogue.on_one_gpu())
        if not self.options.filter.pattern:
            # It does not start unless there was time for all of the above.
            self.steps.run("checks", {"coverage": self.coverage})
        self.check_all("nccl", self.catalogue.over_nccl(self.report["nccl_ranks"]))

    def do_tests(self) -> None:
        tests, listed = suite.Suite(self.emulate, self.steps.each), self.report["tests"]
        if "collection" not in listed:
            # Whatever the filter, which is for the names that this finds.
            self.steps.attempt("tests", "collection", lambda: tests.collect(self.steps.timeout()))
        actions = {
            name: partial(lambda name: tests.run(name, self.steps.timeout()), name)
            for name in listed.get("collection", {}).get("tests", [])
            if not self.catalogue.quick or suite.FEW.search(name)
        }
        self.steps.run("tests", actions, self.options.jobs)

    def do_sanitizer(self) -> None:
        sanitizer = self.options.sanitizer or (None if self.emulate else host.sanitizer())
        if not sanitizer:
            self.steps.note("compute-sanitizer did not run. Name it with --sanitizer.")
            return
        actions = {
            f"{tool}/{name}": partial(
                self.sanitize, program, (sanitizer, f"--tool={tool}", "--error-exitcode=1")
            )
            for name, program in self.catalogue.sanitized().items()
            for tool in SANITIZER_TOOLS
        }
        self.steps.run("sanitizer", actions, self.options.jobs)

    def do_timings(self) -> None:
        peers = self.options.peers
        if "fa4" in peers and (self.emulate or not host.has_flash_attention_4()):
            self.steps.note("FlashAttention-4 was not timed: it needs a GPU and flash-attn-4.")
            peers = [peer for peer in peers if peer != "fa4"]
        self.time_beside(self.catalogue.all_timed(), peers)

    @cached_property
    def variants(self) -> dict[str, list[tuning.Variant]]:
        # With no time limit, as it builds no kernel, and `left` needs these names.
        compiler = Compiler(Commands(self.prefix / "bin"), self.target)
        return {
            name: [*own[: 2 if self.catalogue.quick else None], own[0] | {"tuning": None}]
            for name, subject in tuning.subjects(self.catalogue).items()
            if (own := compiler.variants(subject))
        }

    def do_tuning(self) -> None:
        subjects = tuning.subjects(self.catalogue)
        checks = {
            f"{name}/{n}/check": partial(self.check, subjects[name].check, "in-process", variant)
            for name, listed in self.variants.items()
            for n, variant in enumerate(listed)
        }
        self.steps.run("tuning", checks, self.options.jobs)
        jobs = {
            f"{name}/s{length}": Job(
                program,
                {
                    f"{name}/{n}/s{length}": self.compiler(variant)
                    for n, variant in enumerate(listed)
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
            save_json(self.options.table, table)
            self.report["table"] = str(self.options.table)

    def do_everything(self) -> int:
        self.report["nccl_ranks"] = self.nccl_ranks()
        if not self.report["nccl_ranks"]:
            return FAILED
        try:
            wheels.install(self.prefix)
            replace(self.commands(), timeout=None).call("meshattn-compile", "--help")
        except (OSError, ImportError, CommandError) as error:
            self.steps.note(f"The wheel does not run on this host, from {self.prefix}: {error}")
            return FAILED
        parts = [part for part in PARTS if part in (self.options.only or PARTS)]
        # The two answers that matter most. Neither can take all the time by hanging.
        for part, answer in ("checks", self.check_attention), ("timings", self.time_attention):
            if part in parts:
                self.steps.allot(0.5)
                answer()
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
        print()
        for part in SECTIONS:
            if entries := self.report[part]:
                failed = [name for name, entry in entries.items() if not entry["ok"]]
                print(f"{part}: {len(entries) - len(failed)} passed, {len(failed)} failed", *failed)
        print(*self.report["notes"], sep="\n")
        ran = {name for part in (*SECTIONS, "left") for name in self.report[part]}
        if ran <= {"collection"}:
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
    parser.add_argument("--seconds", type=float, help="stop after this long (450 on a GPU)")
    parser.add_argument("--resume", action="store_true", help="run the steps that the report lacks")
    jobs = min(len(os.sched_getaffinity(0)), 16)
    parser.add_argument("--jobs", type=int, default=jobs, help="untimed steps to run at once")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.table.is_dir() or not os.access(options.table.parent, os.W_OK):
        parser.error(f"cannot write the table {options.table}")

    manifest = json.loads((wheels.KIT / wheels.MANIFEST).read_text())
    if (own := f"3.{sys.version_info.minor}") != manifest["python"]:
        parser.error(
            f"this kit is for Python {manifest['python']}, and {sys.executable} is {own}; set"
            f" PYTHON, or make a kit with `tools/dev gpu-kit --python {own}`"
        )

    with tempfile.TemporaryDirectory(prefix="meshattn-kit-") as prefix:
        kit = Kit(options, manifest, Path(prefix))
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
