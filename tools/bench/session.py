"""What every suite is given, and how it reports."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.commands import Commands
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

    def selects(self, case: str) -> bool:
        return self.pattern.search(case) is not None

    def check(self, case: str, verdict: Verdict) -> None:
        if not verdict.holds:
            self.wrong.append(f"{case}: {verdict}")


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints Markdown, with every column after the first aligned to the right."""
    print(f"\n### {title}\n")
    for cells in (columns, ["---", *["--:"] * (len(columns) - 1)], *rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
