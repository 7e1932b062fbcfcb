"""What every suite is given, and how it reports."""

import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.commands import Commands
from harness.floats import Array
from harness.reference import Verdict


@dataclass
class Session:
    commands: Commands
    # For artifacts; it is removed afterwards.
    folder: Path
    threads: int
    rounds: int
    pattern: re.Pattern[str]
    wrong: list[str] = field(default_factory=list)

    @property
    def uncached(self) -> Commands:
        """The commands, with no kernel cache."""
        return replace(self.commands, variables={"MESHATTN_CACHE_DIR": ""})

    def selects(self, case: str) -> bool:
        return self.pattern.search(case) is not None

    def time(
        self, artifact: Path, inputs: Sequence[Array], repeat: int, warmup: int = 1, count: int = 2
    ) -> tuple[float, list[Array]]:
        """The median seconds of a program, and its `count` results."""
        options = (f"--threads={self.threads}", f"--warmup={warmup}")
        run = self.commands.run(artifact, inputs, count, *options, repeat=repeat)
        return statistics.median(run.seconds), run.results

    def check(self, case: str, verdict: Verdict) -> None:
        if not verdict.holds:
            self.wrong.append(f"{case}: {verdict}")


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints Markdown, with every column after the first aligned to the right."""
    print(f"\n### {title}\n")
    for cells in (columns, ["---", *["--:"] * (len(columns) - 1)], *rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
