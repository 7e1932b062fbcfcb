"""The function that is being traced: its builder, which knows where in Python each op is from."""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import islice
from types import CodeType
from typing import Any

from meshattn._ir._builder import Builder
from meshattn._ir._mesh import CheckedLinks
from meshattn._ir._specs import Partitioning
from meshattn._ir._text import string
from meshattn._ir._watch import Snapshot
from meshattn._trace._python_integers import PythonIntegers

_LIBRARIES = ("meshattn._", "numpy.")


@dataclass(frozen=True)
class Options:
    """What `jit` was told of the machine."""

    partitioning: Partitioning
    target: str
    emulate: bool
    links: CheckedLinks = ()
    memory_budget: int | None = None


class Tracer(Builder):
    def __init__(self, options: Options) -> None:
        super().__init__(options.partitioning, options.links, options.memory_budget)
        self.options = options
        # By a gradient's name, that of the value whose gradient it is.
        self.primals: dict[str, str] = {}
        # By an argument's name, what messages call it.
        self.labels: dict[str, str] = {}
        self.integers = PythonIntegers()
        # The Variables that the function has at this point.
        self.variables: list[Any] = []
        # The arrays that its score and mask functions close over, and what they compute from.
        self.closed_over: list[Any] = []
        self.snapshots: list[Snapshot] = []
        self._locations: dict[tuple[int, int], tuple[str, CodeType]] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def location(self) -> str:
        """That of the innermost call that is neither ours nor NumPy's."""
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
            frame = frame.f_back
        code = frame.f_code
        key = id(code), frame.f_lasti
        if key not in self._locations:
            column = next(islice(code.co_positions(), frame.f_lasti // 2, None))[2] or 0
            place = f"loc({string(code.co_filename)}:{frame.f_lineno}:{column + 1})"
            # Holding the code keeps its id from being reused.
            self._locations[key] = f" loc({self.alias(place, 'loc')})", code
        return self._locations[key][0]


_current: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


def is_tracing() -> bool:
    return _current.get() is not None


def current() -> Tracer:
    if (tracer := _current.get()) is None:
        raise TypeError(
            "this works only while ma.jit traces a function; to use a Tensor after its function"
            " has ended, return it"
        )
    return tracer
