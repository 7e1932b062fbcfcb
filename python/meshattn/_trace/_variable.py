"""State that a jitted call updates in place, with no donation and no result to pass back in."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from meshattn._ir._arguments import Array
from meshattn._ir._elements import Element
from meshattn._ir._mesh import Sharding
from meshattn._ir._sizes import Dim, Shape, Size, evaluate
from meshattn._trace import _closures, _tracer
from meshattn._trace._tensor import Tensor, name_of
from meshattn._trace._tracer import Options


class Note(NamedTuple):
    """An append of a traced function to a cache, for the keeper of its lengths to follow."""

    tokens: Size
    restarts: bool
    # How many of the tokens each request keeps. A keeper gets an array in place of a Tensor or a
    # Dim, or None until the run has computed it.
    value: Any


class Keeper(Protocol):
    """Follows a variable on the host. Either of the first two may refuse a call by raising."""

    def begin(self, notes: Sequence[Note]) -> None: ...
    def finish(self, notes: Sequence[Note]) -> None: ...
    def commit(self) -> None: ...
    def undo(self) -> None: ...
    def answer(self, what: int) -> Array: ...


@dataclass(eq=False, slots=True)
class Variable:
    """A leaf of a tree. A traced function gets a copy that holds a Tensor, and may rebind that."""

    # The next call moves a NumPy array to the devices, and takes a ShapeDtype for zeros.
    value: Any
    sharding: Sharding | None
    options: Options
    # Among a scan's xs, each step has its own slice of one that is "stacked". Of one that is
    # "shared", each starts from the same value, and leaves the same.
    stacking: Literal["stacked", "shared"] | None = None
    keeper: Keeper | None = None
    notes: list[Note] = field(default_factory=list)
    questions: dict[Size, Tensor] = field(default_factory=dict)
    # In a scan's carry, its notes are only those of the step.
    is_carried: bool = False

    def ask(self, what: Size, shape: Shape, dtype: str) -> Tensor:
        """One more argument of the program, which the keeper answers before each call."""
        if what not in self.questions:
            builder = _tracer.current()
            self.questions[what] = Tensor(f"asked{builder.new_name()}", shape, Element(dtype))
            self.questions[what]._scope = builder.scopes[0]
        return self.questions[what]


class _Port(NamedTuple):
    """A place among a program's arguments and then its results."""

    number: int


class Updates:
    """What the host follows of a traced function: its variables, its Python integers and the
    arrays that it closes over.

    It needs more arguments and results for that.
    """

    def __init__(
        self, given: Sequence[Tensor | Variable], arguments: Sequence[Tensor], own_results: int
    ) -> None:
        self._integers = _tracer.current().integers
        self.closed_over = _closures.settled()
        variables = {n: x for n, x in enumerate(given) if isinstance(x, Variable)}
        changed = [n for n, x in variables.items() if x.value is not arguments[n]]
        self.results: list[Tensor] = [variables[n].value for n in changed]
        # By result, the argument whose buffer it takes.
        self.aliases = dict(enumerate(changed, own_results))
        self._questions = [(n, what) for n, x in variables.items() for what in x.questions]
        self.arguments = [variables[n].questions[what] for n, what in self._questions]
        self.arguments += [x.tensor for x in self.closed_over]
        first_result = len(arguments) + len(self.arguments)
        ports = {x._name: n for n, x in enumerate(arguments) if n not in variables}

        def located(note: Note) -> Note:
            if not isinstance(note.value, Tensor):
                return note
            if (name := name_of(note.value)) not in ports:
                ports[name] = first_result + own_results + len(self.results)
                self.results.append(note.value)
            return note._replace(value=_Port(ports[name]))

        self._notes = {n: list(map(located, x.notes)) for n, x in variables.items() if x.notes}

    def answers(self, arguments: Sequence[Any], sizes: Mapping[str, int]) -> list[Array]:
        """The values of the arguments that variables have asked for, given the function's."""
        return [arguments[n].keeper.answer(evaluate(what, sizes)) for n, what in self._questions]

    @contextlib.contextmanager
    def kept(
        self, arguments: Sequence[Any], results: Sequence[Any], sizes: Mapping[str, int]
    ) -> Iterator[None]:
        """Around a run that fills in `results`. If one keeper refuses it, all undo it."""
        self._integers.check(arguments, sizes)
        fetched: dict[int, Any] = {}

        def read(note: Note) -> Note:
            tokens, restarts, value = note
            if isinstance(value, Dim):
                value = np.array(evaluate(value, sizes))
            elif isinstance(value, _Port):
                if value.number not in fetched and value.number < len(arguments) + len(results):
                    fetched[value.number] = np.asarray([*arguments, *results][value.number])
                value = fetched.get(value.number)
            return Note(evaluate(tokens, sizes), restarts, value)

        begun = []
        try:
            for number, notes in self._notes.items():
                begun.append(arguments[number].keeper)
                begun[-1].begin(list(map(read, notes)))
            yield
            for keeper, notes in zip(begun, self._notes.values(), strict=True):
                keeper.finish(list(map(read, notes)))
        except BaseException:
            for keeper in begun:
                keeper.undo()
            raise
        for keeper in begun:
            keeper.commit()
