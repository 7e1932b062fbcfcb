"""The process's compiler, whose errors become exceptions and whose remarks become warnings."""

import functools
import os
import sys
import warnings
from collections.abc import Hashable, Iterable
from typing import TypeVar

from meshattn._native import Compiler, Error

_Output = TypeVar("_Output")


@functools.cache
def compiler() -> Compiler:
    return Compiler()


# A compiler's threads do not come along.
os.register_at_fork(after_in_child=compiler.cache_clear)


def default_tuning() -> bytes:
    return os.environb.get(b"MESHATTN_TUNING", b"")


def tuning_stamp() -> Hashable:
    """Changes when the default tuning table does."""
    if not (path := default_tuning()):
        return None
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        # The compiler says what is wrong.
        return path
    return path, status.st_ino, status.st_size, status.st_mtime_ns


def build_artifact(
    source: bytes, name: str | None, target: str, grad: bool = False, tuning: bytes | None = None
) -> bytes:
    """`name` is the source's in messages. IR that the user never saw has none."""
    tuning = default_tuning() if tuning is None else tuning
    compiled = compiler().compile(source, name or "", target, tuning, grad, False)
    return _report(*compiled, located=bool(name))


def build_plan(source: bytes, target: str) -> str:
    """The plan as JSON."""
    compiled = compiler().compile(source, "", target, default_tuning(), False, True)
    return _report(*compiled, located=False)


def _report(
    output: _Output | None, diagnostics: Iterable[tuple[bool, str, str]], located: bool
) -> _Output:
    errors = []
    for is_error, location, message in diagnostics:
        text = f"{location}: {message}" if located and location else message
        if is_error:
            errors.append(text)
        else:
            warnings.warn(text, RuntimeWarning, stacklevel=_users_stack_level())
    if output is None:
        raise Error("\n".join(errors))
    return output


def _users_stack_level() -> int:
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    return level
