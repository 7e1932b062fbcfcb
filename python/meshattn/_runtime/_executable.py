"""Compiled programs: made from IR, saved, loaded and called."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from meshattn import _native
from meshattn._ir import _arguments
from meshattn._ir._arguments import Array
from meshattn._native import Error
from meshattn._runtime import _files, _sessions
from meshattn._runtime._compiler import build_artifact

_DTYPES = tuple(_arguments.ELEMENTS)
# An artifact with its sizes bound, those sizes, and each result's name, type and shape.
_Sized = tuple[_native.Artifact, dict[str, int], list[tuple[str, str, tuple[int, ...]]]]


@runtime_checkable
class _Layout(Protocol):
    table: Array
    devices: int

    def fitted(self, rows: int, length: int, devices: int) -> Array: ...


class Executable:
    """A compiled program, from `compile` or `load`. It needs no device until it is called."""

    def __init__(self, data: bytes, emulate: bool) -> None:
        self._data = data
        self._emulate = emulate
        self._artifact = _native.Artifact(data)
        self._loaded: tuple[_sessions.Session, _native.Program] | None = None
        self._latest: tuple[object, _Sized] | None = None
        # For each device. With named sizes it follows the runs.
        self._workspace_bytes = 0 if self._artifact.sizes else self._artifact.workspace_bytes
        self._on_resize: Callable[[], None] | None = None

    @property
    def target(self) -> str:
        return _sessions.TARGETS[self._artifact.target]

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes that each call may choose, with the values that it was planned for."""
        return dict(zip(self._artifact.size_names, self._artifact.sizes, strict=True))

    @property
    def nbytes(self) -> int:
        """What it holds between calls: its code, and the workspace of all its devices."""
        return len(self._data) + self._workspace_bytes * self._artifact.rank_count

    def __call__(self, *arguments: Any, sizes: Mapping[str, int] | None = None) -> Any:
        """Takes and returns global arrays: one if the program has one result, or else a tuple.

        The arguments' shapes set its `sizes`. The keyword gives any that no shape shows.
        The last argument of a balanced program is a `Layout`, or its table.
        """
        ports, known = self._artifact.arguments, self.sizes
        slot = self._artifact.layout_argument
        if len(arguments) != len(ports):
            among = f", of which number {slot} is a Layout" * (slot >= 0)
            raise TypeError(
                f"the program takes {len(ports)} arguments{among}, but got {len(arguments)}"
            )
        has_layout = slot >= 0 and isinstance(arguments[slot], _Layout)
        arrays = []
        for number, (name, element, shape) in enumerate(ports):
            if has_layout and number == slot:
                continue
            array = _arguments.array(label := f"argument {number} ({name})", arguments[number])
            wanted = array.shape if known else shape
            arrays.append(_arguments.exactly(label, array, wanted, _DTYPES[element]))
        if not isinstance(sizes := {} if sizes is None else sizes, Mapping):
            raise _arguments.wrong_type("sizes", "a dict", sizes)
        for name, size in sizes.items():
            if name not in known:
                raise ValueError(f"the program has no size named {name!r}; it has {list(known)}")
            if not 0 <= _arguments.integer(name, size) < 2**63:
                raise ValueError(f"{name} must be from 0 to 2**63 - 1, but is {size}")
        values = list(map(sizes.get, known))
        if has_layout:
            arrays.insert(slot, self._table_of(arguments[slot], [x.shape for x in arrays], values))
        results = self._run(arrays, values)
        return results[0] if len(results) == 1 else tuple(results)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the artifact, for `load`, meshattn-run or the C interface."""
        _files.save(_files.as_path("path", path), self._data)

    def __reduce__(self) -> tuple[type["Executable"], tuple[bytes, bool]]:
        return Executable, (self._data, self._emulate)

    def _table_of(
        self,
        layout: _Layout,
        shapes: Sequence[Sequence[int]],
        sizes: Sequence[int | None] | None = None,
    ) -> Array:
        """The layout argument, for a run whose other arguments have these shapes."""
        slot = self._artifact.layout_argument
        sized = self._artifact.bind([*shapes[:slot], None, *shapes[slot:]], sizes)
        (rows, length), room = sized.arguments[slot][2], sized.shard_shapes[slot][1]
        if layout.table.shape not in ((rows, length), (1, length)):
            raise ValueError(f"the layout is {layout}, but there are {rows} x {length} tokens")
        if room != -(-length // layout.devices):
            raise ValueError(
                f"the layout is {layout}, but a device holds {room} of a row's tokens; give"
                " ma.balance the number of devices on the balanced axes"
            )
        return layout.fitted(rows, length, layout.devices)

    def _run(
        self, arguments: Sequence[Array], sizes: Sequence[int | None] | None = None
    ) -> list[Array]:
        """The arguments' types have been checked."""
        sized, _, ports = self._sized([x.shape for x in arguments], sizes)
        results = [
            _arguments.allocate(name, shape, _arguments.numpy_dtype(dtype))
            for name, dtype, shape in ports
        ]
        self._run_on(lambda _: [*arguments, *results], sized)
        return results

    def _sized(self, shapes: list[Any], sizes: Sequence[int | None] | None = None) -> _Sized:
        """For a run on arguments of these shapes."""
        if (latest := self._latest) is None or latest[0] != (shapes, sizes):
            bound = self._artifact.bind(shapes, sizes)
            named = dict(zip(bound.size_names, bound.sizes, strict=True))
            results = [(name, _DTYPES[element], shape) for name, element, shape in bound.results]
            self._latest = latest = (shapes, sizes), (bound, named, results)
        return latest[1]

    def _run_on(
        self,
        bind: Callable[[_sessions.Session], Sequence[Array | _native.Buffer]],
        sized: _native.Artifact | None = None,
    ) -> None:
        """`bind` gives the arguments and then the results, for the session that will run.

        The sizes are those of `sized`, or else those that the arguments show.
        """
        while True:
            session, program = self._load()
            with session.turn:
                if session.retired:
                    continue
                bound = bind(session)
                try:
                    program.run(bound, sized)
                except BaseException:
                    # NCCL cannot go on after a run that failed or was interrupted.
                    session.retired = session.device != _sessions.CPU
                    raise
                held, self._workspace_bytes = self._workspace_bytes, program.workspace_bytes
                break
        if self._on_resize and held != self._workspace_bytes:
            self._on_resize()

    def _load(self) -> tuple[_sessions.Session, _native.Program]:
        if self._loaded is None or self._loaded[0].retired:
            device = _sessions.device_for(self.target, self._emulate)
            session = _sessions.open_session(device, self._artifact.rank_count)
            with session.turn:
                self._loaded = session, _native.Program(session.native, self._artifact)
        return self._loaded


def compile(
    mlir_text_or_path: str | bytes | os.PathLike[str],
    target: str | None = None,
    emulate: bool = False,
    grad: bool = False,
    tuning: str | os.PathLike[str] | None = None,
) -> Executable:
    """Compiles `@main` of an MLIR module: a file, its text, or its text or bytecode as bytes.

    A string is a path unless it has a line break or a brace and names no file. `target` and
    `emulate` are as for `attention`. With `grad`, the program takes a cotangent for each float
    result after its arguments, and returns the gradient of each float argument after its results.
    `tuning` is the file of a tuning table, by default MESHATTN_TUNING's.
    """
    target = _sessions.choose_target(target, emulate)
    grad = _arguments.flag("grad", grad)
    table = None if tuning is None else os.fsencode(_files.as_path("tuning", tuning))
    if table and b"\0" in table:
        raise ValueError("tuning must be a path, which holds no null character")
    given = mlir_text_or_path
    if isinstance(given, str) and {"\n", "{"} & set(given) and not os.path.isfile(given):  # noqa: PTH113
        given = given.encode(errors="surrogateescape")
    if isinstance(given, bytes):
        source, name = given, "<text>"
    else:
        file = _files.as_path("mlir_text_or_path", given)
        source, name = _files.read(file), os.fsencode(file).decode(errors="replace")
    return Executable(build_artifact(source, name, target, grad, table), emulate)


def load(path: str | os.PathLike[str], *, emulate: bool = False) -> Executable:
    """Reads an artifact. It holds native code: trust it as you would a shared library.

    With `emulate`, an artifact for a GPU runs on the CPU.
    """
    emulate = _arguments.flag("emulate", emulate)
    file = _files.as_path("path", path)
    data = _files.read(file)
    try:
        return Executable(data, emulate)
    except Error as error:
        raise Error(f"{file}: {error}") from None
