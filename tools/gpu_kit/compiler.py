"""Compiles the kit's programs on the host, with the wheel's `meshattn-compile`."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpu_kit.cases import Check, Timed
from gpu_kit.tuning import Subject, Variant
from harness.commands import Commands, tuning_option


@dataclass(frozen=True)
class Compiler:
    commands: Commands
    target: str
    # Or else the default tunings.
    variant: Variant | None = None

    @contextlib.contextmanager
    def artifact(self, program: Check | Timed) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="meshattn-") as folder:
            entries = [self.variant] if self.variant else []
            option = tuning_option(Path(folder, "tuning.json"), *entries)
            yield self.commands.compile(program, self.target, Path(folder, "program.mattn"), option)

    def variants(self, subject: Subject) -> list[Variant]:
        """Those of the subject's own kernel, if the target has a tuned one."""
        with tempfile.NamedTemporaryFile("w", suffix=".mlir") as source:
            print(subject.check, file=source, flush=True)
            options = subject.check.compile_options
            listed = self.commands.tunings(Path(source.name), self.target, *options)
        return [entry for entry in listed if subject.suits(entry)]
