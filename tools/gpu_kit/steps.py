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


def save_json(file: Path, value: object) -> None:
    """A call that is killed, or fills the disk, leaves the last file whole.

    The report is saved even where the package, which has its own way, does not load.
    """
    is_stream = file.exists() and not file.is_file()
    draft = file if is_stream else Path(f"{file.resolve()}.part")
    draft.write_text(json.dumps(value, indent=1) + "\n")
    if not is_stream:
        draft.replace(file.resolve())


class Unavailable(Exception):
    """The host lacks what a step needs. That is a note in the report, and no failure."""


class Steps:
    """A step that is in the report does not run again. One that time did not allow is "left"."""

    def __init__(
        self, report: Entry, file: Path, seconds: float, wanted: re.Pattern[str], each: float
    ) -> None:
        """`seconds` are for all the steps, and no one of them gets more than `each`."""
        self.report, self.file, self.wanted, self.each = report, file, wanted, each
        self._deadline = self._last_start = time.monotonic() + seconds
        self._lock = threading.Lock()

    def seconds_left(self) -> float:
        return max(0, self._deadline - time.monotonic())

    def timeout(self) -> float:
        """For what starts now."""
        return min(self.each, self.seconds_left())

    def seconds_allotted(self) -> float:
        return max(0, self._last_start - time.monotonic())

    def allot(self, share: float) -> None:
        """Steps may start during this share of the time that is left."""
        self._last_start = time.monotonic() + share * self.seconds_left()

    def save(self) -> None:
        save_json(self.file, self.report)

    def note(self, text: str) -> None:
        with self._lock:
            if text not in self.report["notes"]:
                print(text, flush=True)
                self.report["notes"].append(text)

    def is_pending(self, part: str, name: str) -> bool:
        return bool(self.wanted.search(name)) and name not in self.report[part]

    def leave(self, part: str, names: Iterable[str]) -> None:
        with self._lock:
            left = [*self.report["left"], *(f"{part} {name}" for name in names)]
            self.report["left"] = list(dict.fromkeys(left))

    def record(self, part: str, name: str, entry: Entry) -> None:
        """Saves at once, so that whatever ends the script leaves the results so far."""
        outcome = "ok" if entry["ok"] else f"FAILED: {entry.get('failure', 'out of tolerance')}"
        with self._lock:
            self.report[part][name] = entry
            print(f"{part} {name}: {outcome}", flush=True)
            self.save()

    def attempt(self, part: str, name: str, action: Callable[[], Entry]) -> None:
        try:
            entry = action() if self.seconds_allotted() else None
        except Unavailable as reason:
            self.note(str(reason))
            return
        except Exception as error:
            is_cut = isinstance(error, subprocess.TimeoutExpired) and not self.seconds_left()
            failure = f"{type(error).__name__}: {error}"
            entry = None if is_cut else {"ok": False, "failure": failure}
        if entry is None:
            self.leave(part, [name])
        else:
            self.record(part, name, entry)

    def run(self, part: str, actions: Mapping[str, Callable[[], Entry]], jobs: int = 1) -> None:
        pending = [name for name in actions if self.is_pending(part, name)]
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(lambda name: self.attempt(part, name, actions[name]), pending))
