"""Calls meshattn-compile and meshattn-run as a user would: with files and options."""

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from harness.floats import Array

# For more processes than cores, on this machine alone.
MPIRUN = (
    *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    *("--mca", "pml", "ob1", "--mca", "btl", "self,vader"),
    *("--mca", "oob_tcp_if_include", "lo", "--mca", "mpi_yield_when_idle", "1"),
)


def emulated_gpu(target: str) -> dict[str, str]:
    """Settings for the target's own GPU, so small that a persistent block takes several tiles."""
    if target == "cpu":
        return {}
    return {
        "MESHATTN_EMULATOR_ARCH": target.removeprefix("sm_"),
        "MESHATTN_EMULATOR_MULTIPROCESSORS": "3",
        "MESHATTN_SPARE_MULTIPROCESSORS": "1",
    }


def tuning_option(file: Path, *entries: Mapping[str, Any]) -> str:
    """Writes a tuning table, and gives the option that reads it."""
    file.write_text(json.dumps({"entries": entries}))
    return f"--tuning={file}"


class CommandError(subprocess.SubprocessError):
    """A command failed. The message holds what it printed."""


@dataclass(frozen=True)
class Run:
    results: list[Array]
    # With `trace`, the trace's events.
    events: list[dict[str, Any]]
    # With `repeat`, the time of each run.
    seconds: list[float]
    # With `emulate`, the emulator's counts of instructions, launches and NCCL calls.
    emulator: dict[str, dict[str, int]]

    def spans(self, category: str) -> list[dict[str, Any]]:
        """The events of one category: "kernel", "collective" or "copy"."""
        return [event for event in self.events if event.get("cat") == category]

    def bytes_sent(self, name: str = "") -> dict[int, int]:
        """By rank, in the collectives whose name starts with `name`."""
        sent = {event["pid"]: 0 for event in self.events}
        for event in self.spans("collective"):
            if event["name"].startswith(name):
                sent[event["pid"]] += event["args"]["bytes_sent"]
        return sent

    def executed(self, prefix: str) -> int:
        """How many instructions the emulator ran whose opcode starts with `prefix`."""
        counts = self.emulator["instructions"]
        return sum(counts[opcode] for opcode in counts if opcode.startswith(prefix))

    def equals(self, other: "Run") -> bool:
        """Whether the results are the same bit for bit."""
        return [a.tobytes() for a in self.results] == [b.tobytes() for b in other.results]


def _read_json(file: Path) -> Any:
    return json.loads(file.read_text()) if file.exists() else {}


@dataclass(frozen=True)
class Commands:
    folder: Path
    variables: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None
    # Words that go before each command, such as mpirun's.
    launcher: Sequence[str] = ()

    def call(
        self, name: str, *arguments: str | Path, variables: Mapping[str, str] | None = None
    ) -> str:
        """Returns the command's standard output."""
        done = subprocess.run(
            [*self.launcher, self.folder / name, *arguments],
            env={**os.environ, **self.variables, **(variables or {})},
            timeout=self.timeout,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        if done.returncode != 0:
            # A launcher, such as compute-sanitizer, may give its findings as output.
            said = done.stderr + (done.stdout[:8000] if self.launcher else "")
            raise CommandError(f"{name} exited with status {done.returncode}: {said}")
        return done.stdout

    def compile(self, source: object, target: str, artifact: Path, *options: str) -> Path:
        """`source` is a file, or something that prints as IR, which is left beside the artifact.

        Any `compile_options` that it has are passed too.
        """
        options = (*options, *getattr(source, "compile_options", ()))
        if not isinstance(source, Path):
            text, source = str(source), artifact.with_suffix(".mlir")
            source.write_text(text)
        self.call("meshattn-compile", source, f"--target={target}", "-o", artifact, *options)
        return artifact

    def tunings(self, source: Path, target: str, *options: str) -> list[dict[str, Any]]:
        """A table's entry for each variant of each kernel, the default first."""
        arguments: list[str | Path] = [source, f"--target={target}", "--emit=tunings", *options]
        return list(json.loads(self.call("meshattn-compile", *arguments))["entries"])

    def plan(self, source: Path, target: str, *options: str) -> Any:
        return json.loads(
            self.call("meshattn-compile", source, f"--target={target}", "--explain=json", *options)
        )

    def run(
        self,
        artifact: Path,
        inputs: Sequence[Array],
        result_count: int,
        *options: str,
        emulate: bool = False,
        schedule_seed: int = 0,
        trace: bool = False,
        repeat: int = 0,
    ) -> Run:
        with tempfile.TemporaryDirectory(prefix="meshattn-") as name:
            folder = Path(name)
            arguments: list[str | Path] = [artifact, *options]
            for i, tensor in enumerate(inputs):
                np.save(folder / f"input{i}.npy", tensor)
                arguments += ["--input", folder / f"input{i}.npy"]
            outputs = [folder / f"output{i}.npy" for i in range(result_count)]
            for output in outputs:
                arguments += ["--output", output]

            events, times, counts = (folder / f"{n}.json" for n in ("trace", "times", "counts"))
            variables = {}
            if trace:
                arguments += ["--trace", events]
            if repeat:
                arguments += ["--benchmark", "--repeat", str(repeat), "--benchmark-json", times]
            if emulate:
                arguments.append("--emulate")
                variables["MESHATTN_EMULATOR_REPORT"] = str(counts)
                variables["MESHATTN_EMULATOR_SEED"] = str(schedule_seed)
            self.call("meshattn-run", *arguments, variables=variables)
            return Run(
                results=[np.load(output) for output in outputs],
                events=_read_json(events).get("traceEvents", []),
                seconds=_read_json(times).get("seconds", []),
                emulator=_read_json(counts),
            )
