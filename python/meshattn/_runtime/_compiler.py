"""The process's compiler, whose errors become exceptions and whose remarks become warnings."""

import functools
import os
import sys
import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple

from meshattn._native import Compiler, Error, Planned, default_tuning

# In the order of MeshAttnStage.
ARTIFACT, PLAN, PARTITIONED = range(3)
STEPS = 6


class Built(NamedTuple):
    output: bytes
    plan_json: str
    plan_text: str
    # From the stage PLAN.
    planned: Planned | None = None

    def read_plan(self) -> Any:
        # Most processes never plan, and should not pay for this import.
        import json

        return json.loads(self.plan_json)


@functools.cache
def compiler() -> Compiler:
    return Compiler()


# A compiler's threads do not come along.
os.register_at_fork(after_in_child=compiler.cache_clear)


def tuning_stamp() -> Hashable:
    """Changes when the default tuning table does."""
    if not (path := default_tuning()):
        return None
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        # The compiler says what is wrong.
        return os.fsdecode(path)
    return os.fsdecode(path), status.st_ino, status.st_size, status.st_mtime_ns


def build(
    source: bytes,
    name: str | None,
    target: str,
    stage: int,
    grad: bool = False,
    tuning: bytes | None = None,
) -> Built:
    """`name` is the source's in messages. IR that the user never saw has none."""
    tuning = default_tuning() if tuning is None else tuning
    built, diagnostics = compiler().compile(source, name or "", target, tuning, grad, stage)
    errors = []
    for is_error, location, message in diagnostics:
        text = f"{location}: {message}" if name and location else message
        if is_error:
            errors.append(text)
        else:
            warn(text)
    if built is None:
        raise Error("\n".join(errors))
    return Built(*built)


def build_artifact(
    source: bytes, name: str | None, target: str, grad: bool = False, tuning: bytes | None = None
) -> bytes:
    return build(source, name, target, ARTIFACT, grad, tuning).output


def _is_ours(names: dict[str, Any]) -> bool:
    """Some of this package's calls pass through functools."""
    return names.get("__name__", "").partition(".")[0] == "meshattn" or names is vars(functools)


def warn(text: str) -> None:
    """At the line that called this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and _is_ours(frame.f_globals):
        level, frame = level + 1, frame.f_back
    warnings.warn(text, RuntimeWarning, stacklevel=level)
