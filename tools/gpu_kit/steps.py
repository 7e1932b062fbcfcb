"""Runs named steps against a time limit, and keeps what became of each in a report on disk."""

import json
import re
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Entry = dict[str, Any]


class Steps:
    """A step that is in the report does not run again. One that time did not allow is "left"."""

    def __init__(self, report: Entry, file: Path, seconds: float, wanted: re.Pattern[str]) -> None:
        self.report, self.file, self.wanted = report, file, wanted
        self._deadline = self._last_start = time.monotonic() + seconds
        self._lock = threading.Lock()

    def seconds_left(self) -> float:
        return max(0, self._deadline - time.monotonic())

    def seconds_allotted(self) -> float:
        return max(0, self._last_start - time.monotonic())

    def allot(self, share: float) -> None:
        """Steps may start during this share of the time that is left."""
        self._last_start = time.monotonic() + share * self.seconds_left()

    def save(self) -> None:
        self.file.write_text(json.dumps(self.report, indent=1) + "\n")

    def note(self, text: str) -> None:
        if text not in self.report["notes"]:
            print(text, flush=True)
            self.report["notes"].append(text)

    def is_pending(self, part: str, name: str) -> bool:
        return bool(self.wanted.search(name)) and name not in self.report[part]

    def leave(self, part: str, names: Iterable[str]) -> None:
        with self._lock:
            self.report["left"] += [f"{part} {name}" for name in names]

    def record(self, part: str, name: str, entry: Entry) -> None:
        """Saves at once, so that whatever ends the script leaves the results so far."""
        outcome = "ok" if entry["ok"] else f"FAILED: {entry.get('failure', 'out of tolerance')}"
        with self._lock:
            self.report[part][name] = entry
            print(f"{part} {name}: {outcome}", flush=True)
            self.save()

    def run(self, part: str, actions: Mapping[str, Callable[[], Entry]], jobs: int = 1) -> None:
        def attempt(name: str) -> None:
            try:
                entry = actions[name]() if self.seconds_allotted() else None
            except Exception as error:
                is_cut = isinstance(error, subprocess.TimeoutExpired) and not self.seconds_left()
                failure = f"{type(error).__name__}: {error}"
                entry = None if is_cut else {"ok": False, "failure": failure}
            if entry is None:
                self.leave(part, [name])
            else:
                self.record(part, name, entry)

        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(attempt, [name for name in actions if self.is_pending(part, name)]))
