"""The process's compiler, whose errors become exceptions and whose remarks become warnings."""

import functools
import os
import sys
import warnings
from collections.abc import Iterable
from typing import TypeVar

from meshattn._native import Compiler, Error

_Output = TypeVar("_Output")


@functools.cache
def compiler() -> Compiler:
    return Compiler()


# A compiler's threads do not come along.
os.register_at_fork(after_in_child=compiler.cache_clear)


def build_artifact(source: bytes, name: str | None, target: str, grad: bool = False) -> bytes:
    """`name` is the source's in messages. IR that the user never saw has none."""
    compiled = compiler().compile(source, name or "", target, grad, False)
    return _report(*compiled, located=bool(name))


def build_plan(source: bytes, target: str) -> str:
    """The plan as JSON."""
    return _report(*compiler().compile(source, "", target, False, True), located=False)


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
