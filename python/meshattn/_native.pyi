"""The C interfaces of the compiler and the runtime. Integers stand for their enumerators."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

# Whether it is an error, its location, and its message.
_Diagnostic = tuple[bool, str, str]
# Its name, element type and global shape.
_Tensor = tuple[str, int, list[int]]

class Error(Exception): ...

class Compiler:
    def compile(
        self, source: bytes, name: str, target: str, tuning: bytes, grad: bool, stage: int, /
    ) -> tuple[tuple[bytes, str, str] | None, list[_Diagnostic]]:
        """The stage's output and the plan, as JSON and as text; or None after an error."""

    def cache_counts(self) -> tuple[int, int, int]:
        """How many kernels were built, found in memory and found on disk."""

class Artifact:
    def __init__(self, data: bytes, /) -> None: ...
    @property
    def target(self) -> int: ...
    @property
    def rank_count(self) -> int: ...
    @property
    def workspace_bytes(self) -> int: ...
    @property
    def arguments(self) -> list[_Tensor]: ...
    @property
    def results(self) -> list[_Tensor]: ...

class Session:
    def __init__(self, device: int, rank_count: int, /) -> None: ...
    @property
    def best_target(self) -> int: ...

class Buffer:
    def __init__(self, session: Session, artifact: Artifact, slot: int, /) -> None:
        """Undefined shards that fit `slot`, which counts arguments and then results."""

    def clear(self) -> None: ...
    def scatter(self, array: NDArray[Any], /) -> None: ...
    def gather(self, array: NDArray[Any], /) -> None: ...

class Program:
    def __init__(self, session: Session, artifact: Artifact, /) -> None: ...
    def run(self, arrays: Sequence[NDArray[Any] | Buffer], /) -> int:
        """Takes the arguments, then the results. Returns how many of them it had to copy."""

def register_step(name: str, artifact: Artifact, /) -> None: ...
def release_step(name: str) -> None: ...
def xla_handler(device: int, /) -> object:
    """A capsule."""
