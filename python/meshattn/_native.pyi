"""The C interfaces of the compiler and the runtime. Integers stand for their enumerators."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

# Whether it is an error, its location, and its message.
_Diagnostic = tuple[bool, str, str]
# Its name, element type and global shape.
_Tensor = tuple[str, int, tuple[int, ...]]

class Error(Exception): ...

class Planned:
    """A program from the stage that only plans, or its plan for a batch."""

    @property
    def json(self) -> str: ...
    def draw(self) -> bytes:
        """As a web page, with no batch."""

class Batch:
    def __init__(self, rows: int, queries: int, keys: int, /, *arrays: NDArray[Any] | None) -> None:
        """Dense int32: the positions and the segments of each side, and the lengths."""

    def balance(
        self,
        levels: Sequence[int],
        causal: bool,
        window: Sequence[int] | None,
        program: Planned | None,
        layout: NDArray[Any],
        /,
    ) -> None: ...
    def count(
        self, programs: Sequence[Planned], layout: NDArray[Any] | None, /
    ) -> tuple[int, Planned]:
        """The number of the fastest, and its plan."""

    def draw(self, counted: Planned, layout: NDArray[Any] | None, /) -> bytes: ...

class Compiler:
    def compile(
        self, source: bytes, name: str, target: str, tuning: bytes, grad: bool, stage: int, /
    ) -> tuple[tuple[bytes, str, str, Planned | None] | None, list[_Diagnostic]]:
        """The stage's output and the plan, as JSON and as text; or None after an error."""

    def cache_counts(self) -> tuple[int, int, int]:
        """How many kernels were built, found in memory and found on disk."""

class Artifact:
    """Its tensors and workspace are for `sizes`: the typical ones, unless `bind` has made it."""

    def __init__(self, data: bytes, /) -> None: ...
    @property
    def target(self) -> int: ...
    @property
    def rank_count(self) -> int: ...
    @property
    def workspace_bytes(self) -> int: ...
    @property
    def arguments(self) -> tuple[_Tensor, ...]: ...
    @property
    def results(self) -> tuple[_Tensor, ...]: ...
    @property
    def shard_shapes(self) -> tuple[tuple[int, ...], ...]: ...
    @property
    def orders(self) -> tuple[tuple[int, ...], ...]: ...
    @property
    def layout_argument(self) -> int:
        """The argument that orders balanced dimensions, or -1."""

    @property
    def size_names(self) -> tuple[str, ...]: ...
    @property
    def sizes(self) -> tuple[int, ...]: ...
    def bind(
        self,
        shapes: Sequence[Sequence[int] | None] | None,
        /,
        sizes: Sequence[int | None] | None = None,
    ) -> Artifact:
        """At the sizes that are given, or that the arguments' shapes show; or a ValueError."""

    def indices(self, slot: int, rank: int, dimension: int, /) -> NDArray[Any]:
        """The global index of each item of a shard, or -1 for padding."""

class Session:
    def __init__(self, device: int, rank_count: int, /) -> None: ...
    @property
    def best_target(self) -> int: ...

class Buffer:
    def __init__(self, session: Session, artifact: Artifact, slot: int, /) -> None:
        """Undefined shards that fit `slot`, which counts arguments and then results."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def set_layout(self, layout: Buffer, /) -> None:
        """Takes the order that a layout argument's buffer holds now. No token moves."""

    def clear(self) -> None: ...
    def copy_within(
        self, source: Sequence[int], target: Sequence[int], extents: Sequence[int], /
    ) -> None: ...
    def scatter(self, array: NDArray[Any], /) -> None: ...
    def gather(self, array: NDArray[Any], /) -> None: ...

class Program:
    def __init__(self, session: Session, artifact: Artifact, /) -> None: ...
    @property
    def workspace_bytes(self) -> int: ...
    def run(self, arrays: Sequence[NDArray[Any] | Buffer], /, bound: Artifact | None = None) -> int:
        """Takes the arguments, then the results. Returns how many of them it had to copy."""

class Collective:
    kind: int
    type: int
    reduction: int
    members: list[int]
    member_count: int
    send_to: int
    receive_from: int
    source: int
    source_bytes: int
    target: int
    target_bytes: int
    stream: int
    stream_index: int
    followers: int
    send_bytes: list[int] | None
    receive_bytes: list[int] | None

class RankSession:
    def __init__(
        self, device: int, ordinal: int, threads: int, rank: int, rank_count: int, spare: int, /
    ) -> None: ...
    @property
    def target(self) -> int: ...

class RankProgram:
    def __init__(self, session: RankSession, data: bytes, /) -> None: ...
    @property
    def artifact(self) -> Artifact: ...
    @property
    def size_names(self) -> tuple[str, ...]: ...
    def run(
        self,
        sizes: Sequence[int],
        shards: Sequence[int],
        /,
        workspace: Callable[[int], int] | None = None,
        stream: int = 0,
        communicate: Callable[[Collective], None] | None = None,
    ) -> None:
        """Takes the addresses of the arguments, then the results. On a GPU it only issues work.

        `workspace` gives the address of so many bytes, if any are needed. The CPU needs none.
        """

def groups(digits: Sequence[tuple[int, int]], rank_count: int, /) -> tuple[tuple[int, ...], ...]:
    """The ranks that differ only in these digits, each a stride and a size, in member order."""

def shard_size(order: int, size: int, count: int, /) -> int: ...
def order_indices(order: int, size: int, count: int, index: int, /) -> NDArray[Any]: ...
def from_dlpack(capsule: object, /) -> tuple[NDArray[Any], str]:
    """A view, and the name of any type that its unsigned integers stand for."""

def as_bfloat16(bits: NDArray[Any], /) -> object: ...
def as_float8_e4m3fn(bits: NDArray[Any], /) -> object: ...
def load_library(name: bytes, path: bytes, /) -> None:
    """Loads `path`, unless the process has a library called `name`."""

def register_step(name: str, artifact: Artifact, /) -> None: ...
def release_step(name: str) -> None: ...
def xla_handler(device: int, /) -> object:
    """A capsule."""

def default_tuning() -> bytes: ...
def kind_of(
    value: object, array_type: type | None, tensor_types: tuple[type, ...], /
) -> bytes | None:
    """Equal for values that differ only in what their arrays hold. None if that cannot be told."""
