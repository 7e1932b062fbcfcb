"""Writes a module's IR as text.

Every op is pure, so one that is written again in the same scope gives its earlier results.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from meshattn._ir import _sizes
from meshattn._ir._mesh import CheckedLinks
from meshattn._ir._sizes import Dim, Shape, Size, is_natural
from meshattn._ir._specs import Annotation, Names, Partitioning
from meshattn._ir._text import (
    Attribute,
    Number,
    attributes_text,
    sharding_text,
    sizes_text,
    string,
    tensor_type,
)


@dataclass(eq=False)
class Scope:
    """The body of the function, or of a region within it."""

    # The op whose region it is.
    op: str = ""
    lines: list[str] = field(default_factory=list)
    # The names of each op's results, by its text.
    known: dict[str, list[str]] = field(default_factory=dict)


class Value:
    """A value of a traced function. As in NumPy, it takes over the functions that are given it."""

    __slots__ = ()
    __array_function__: Callable[..., Any]


class Port(NamedTuple):
    """An argument of `@main`, or a value that it returns."""

    name: str
    type: str
    annotation: Annotation
    attributes: Mapping[str, Attribute]
    # What messages call an argument.
    label: str = ""


class Builder:
    def __init__(self, partitioning: Partitioning, links: CheckedLinks, budget: int | None) -> None:
        self.partitioning = partitioning
        # Those that are open, outermost first.
        self.scopes = [Scope()]
        self.dimension_names: set[str] = set()
        speeds = attributes_text(
            (string(a), x if isinstance(x, str) else Number(x)) for a, x in links
        )
        self._machine = [_braced("links = ", speeds)] * bool(links)
        self._machine += attributes_text([("memory_budget", budget and Number(budget))])
        self._naturals: dict[Dim, None] = {}
        self._numbers = count()
        self._aliases: dict[str, str] = {}

    @contextlib.contextmanager
    def nested(self, op: str) -> Iterator[Scope]:
        self.scopes.append(Scope(op))
        try:
            yield self.scopes[-1]
        finally:
            self.scopes.pop()

    def new_name(self) -> str:
        return str(next(self._numbers))

    def add(self, text: str, results: int = 1) -> list[str]:
        """Writes an op, all but the names of its results, and gives those without their `%`."""
        scope = self.scopes[-1]
        if (names := scope.known.get(text)) is None:
            names = scope.known[text] = [self.new_name() for _ in range(results)]
            self.write(names, text)
        return names

    def write(self, names: Sequence[str], text: str) -> None:
        results = f"%{', %'.join(names)} = " if names else ""
        self.scopes[-1].lines.append(f"  {results}{text}{self.location()}")

    def index(self, size: Size) -> str:
        """A value of type index, with its `%`."""
        if isinstance(size, Dim):
            return "%" + self.add(f"spmd.size <{_sizes.text(size)}>")[0]
        return "%" + self.add(f"arith.constant {size} : index")[0]

    def mixed(self, sizes: Iterable[Size]) -> str:
        """A slice's offsets or sizes."""
        return f"[{', '.join(self.index(x) if isinstance(x, Dim) else str(x) for x in sizes)}]"

    def empty(self, shape: Shape, dtype: str) -> str:
        sizes = ", ".join(self.index(size) for size in shape if isinstance(size, Dim))
        return self.add(f"tensor.empty({sizes}) : {tensor_type(shape, dtype)}")[0]

    def require(self, size: Size) -> bool:
        """Has the program refuse a run in which `size` is negative. False if it always is."""
        if isinstance(size, Dim) and not is_natural(size):
            self._naturals[size] = None
        return not is_natural(-size - 1)

    def alias(self, attribute: str, prefix: str) -> str:
        if (name := self._aliases.get(attribute)) is None:
            name = self._aliases[attribute] = f"#{prefix}{len(self._aliases)}"
        return name

    def location(self) -> str:
        """What follows an op to say where it is from."""
        return ""

    def finish(
        self,
        arguments: Sequence[Port],
        results: Sequence[Port],
        any_order: bool = False,
        preamble: Sequence[str] = (),
    ) -> str:
        """The module. With `any_order`, the compiler picks the order of its ports' tokens.

        The lines of `preamble` come before the function's own.
        """
        parameters = [f"%{x.name}: {self._port(x)} loc({string(x.label)})" for x in arguments]
        ports = f"({_listed(parameters)}) -> ({_listed(map(self._port, results))})"
        attributes = ["spmd.any_order"] * any_order
        if self._naturals:
            attributes.append(f"spmd.requires = {sizes_text(self._naturals)}")
        names, types = ", ".join(f"%{x.name}" for x in results), ", ".join(x.type for x in results)
        lines = [
            *self.partitioning.declarations(self.dimension_names),
            f"func.func @main{ports}{_braced(' attributes ', attributes)} {{",
            *preamble,
            *self.scopes[0].lines,
            f"  return {names}{' : ' * bool(results)}{types}{self.location()}",
            f"}}{self.location()}",
        ]
        typicals = [f"{string(x)} = {n}" for x, n in _sizes.feasible(self._naturals).items()]
        settings = _braced("attn.machine = ", self._machine), _braced("spmd.typical = ", typicals)
        if any(settings):
            lines = [f"module attributes {{{', '.join(filter(None, settings))}}} {{", *lines, "}"]
        aliases = [f"{name} = {text}" for text, name in self._aliases.items()]
        return "\n".join([*aliases, *lines, ""])

    def _port(self, port: Port) -> str:
        attributes = attributes_text(port.attributes.items())
        if isinstance(port.annotation, Names):
            self.dimension_names.update(port.annotation.names)
            attributes.insert(0, f"spmd.names = {port.annotation}")
        elif port.annotation is not None:
            attributes.insert(0, f"spmd.sharding = #spmd.sharding{sharding_text(port.annotation)}")
        return port.type + _braced(" ", attributes)


def _listed(ports: Iterable[str]) -> str:
    return ",".join(f"\n    {port}" for port in ports)


def _braced(prefix: str, entries: Sequence[str]) -> str:
    return f"{prefix}{{{', '.join(entries)}}}" if entries else ""
