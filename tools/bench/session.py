"""What every suite is given, and how it reports."""

import re
import resource
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from bench.cases import Case
from harness.commands import Commands
from harness.floats import Array
from harness.reference import Verdict


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def processor_seconds() -> float:
    """Those of all the commands that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@dataclass
class Session:
    commands: Commands
    # For artifacts; it is removed afterwards.
    folder: Path
    threads: int
    rounds: int
    pattern: re.Pattern[str]
    # The wide suite's draw, or the cases that it runs instead.
    seed: int = 0
    count: int = 0
    cases: Sequence[Case] = ()
    # What is saved beside the suite's tables.
    figures: dict[str, Any] = field(default_factory=dict)
    wrong: list[str] = field(default_factory=list)

    @property
    def uncached(self) -> Commands:
        """The commands, with no kernel cache."""
        return replace(self.commands, variables={"MESHATTN_CACHE_DIR": ""})

    def selects(self, case: str) -> bool:
        return self.pattern.search(case) is not None

    def time(
        self, artifact: Path, inputs: Sequence[Array], repeat: int, count: int = 2
    ) -> tuple[float, list[Array]]:
        """The median seconds of a program, and its `count` results."""
        run = self.commands.run(artifact, inputs, count, f"--threads={self.threads}", repeat=repeat)
        return statistics.median(run.seconds), run.results

    def best(self, calls: Sequence[Callable[[], Any]], turns: int = 1) -> list[float]:
        """Each call's least seconds. They take so many turns in each round."""
        times = [[seconds(call) for call in calls] for _ in range(turns * self.rounds)]
        return [min(each) for each in zip(*times, strict=True)]

    def check(self, case: str, verdict: Verdict) -> None:
        if not verdict.holds:
            self.wrong.append(f"{case}: {verdict}")


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]

    def __str__(self) -> str:
        """Markdown, with every column after the first aligned to the right."""
        lines = self.columns, ["---", *["--:"] * (len(self.columns) - 1)], *self.rows
        return f"{self.title}:\n\n" + "\n".join(f"| {' | '.join(map(str, x))} |" for x in lines)


# The running suite's tables, for the page.
printed: list[Table] = []


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    printed.append(Table(title, columns, list(rows)))
    if printed[-1].rows:
        print(f"\n{printed[-1]}", flush=True)
