"""A program of an op or two, as a value that is quick to build and to hash, and as IR."""

from itertools import groupby
from typing import NamedTuple, TypeAlias

from meshattn._arguments import ELEMENTS
from meshattn._mesh import Mesh, Splits

# True is a unit attribute. An attribute that is False or None is left out.
Attribute: TypeAlias = bool | float | str | tuple[int, ...] | None


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    # None leaves the sharding to the compiler.
    splits: Splits | None = None
    # The dimension to which the program's order applies.
    token_dimension: int | None = None
    # An optional operand is written after this keyword, with its neighbours of the same group.
    group: str = ""

    @property
    def type(self) -> str:
        return f"tensor<{'x'.join([*map(str, self.shape), ELEMENTS[self.dtype]])}>"


class Op(NamedTuple):
    name: str
    operands: tuple[Tensor, ...]
    attributes: tuple[tuple[str, Attribute], ...]
    results: tuple[Tensor, ...]
    # Each region's keyword and text.
    regions: tuple[tuple[str, str], ...] = ()

    def lines(self) -> list[str]:
        attributes = ", ".join(
            _attribute(name, value)
            for name, value in self.attributes
            if value is not None and value is not False
        )
        groups = {
            group: tuple(tensors)
            for group, tensors in groupby(self.operands, lambda tensor: tensor.group)
        }
        required = groups.pop("")
        return [
            f"  {_values(self.results)} = {self.name} {_values(required)}",
            *(f"      {name}({_values(each)} : {_types(each)})" for name, each in groups.items()),
            *(f"      {name} {text}" for name, text in self.regions),
            f"      {{{attributes}}} : {_types(required)} -> {_types(self.results)}",
        ]


class Call(NamedTuple):
    """`@main`. Tensors of one name are one value."""

    ops: tuple[Op, ...]
    returned: tuple[Tensor, ...]
    mesh: Mesh | None
    # "auto" leaves the order of the arguments' and results' tokens to the compiler.
    order: str
    links: tuple[tuple[str, str | float], ...] = ()
    memory_budget: int | None = None

    @property
    def arguments(self) -> list[Tensor]:
        """The operands that no op defines, in the order of their first use."""
        defined = {result.name for op in self.ops for result in op.results}
        operands = {operand.name: operand for op in self.ops for operand in op.operands}
        return [operand for name, operand in operands.items() if name not in defined]

    def source(self) -> bytes:
        arguments = ", ".join(
            f'%{tensor.name}: {self._annotated(tensor)} loc("{tensor.name}")'
            for tensor in self.arguments
        )
        freedom = " attributes {spmd.any_order}" if self.mesh and self.order == "auto" else ""
        lines = [
            f"func.func @main({arguments})",
            f"    -> ({', '.join(map(self._annotated, self.returned))}){freedom} {{",
            *(line for op in self.ops for line in op.lines()),
            f"  return {_values(self.returned)} : {_types(self.returned)}",
            "}",
        ]
        if self.mesh is not None:
            axes = ", ".join(f"{_string(name)}={size}" for name, size in self.mesh.shape.items())
            lines.insert(0, f"spmd.mesh @mesh = <[{axes}]>")
        if machine := self._machine():
            lines = [f"module attributes {{attn.machine = {{{machine}}}}} {{", *lines, "}"]
        return "\n".join(lines).encode()

    def _machine(self) -> str:
        links = ", ".join(
            f"{_string(axis)} = {_string(link) if isinstance(link, str) else f'{link:.17e}'}"
            for axis, link in self.links
        )
        entries = [f"links = {{{links}}}"] if links else []
        if self.memory_budget is not None:
            entries.append(f"memory_budget = {self.memory_budget}")
        return ", ".join(entries)

    def _annotated(self, tensor: Tensor) -> str:
        if self.mesh is None or tensor.splits is None:
            return tensor.type
        dimensions = []
        for dimension, axes in enumerate(tensor.splits):
            ordered = axes and dimension == tensor.token_dimension and self.order != "auto"
            order = f" {self.order}" if ordered else ""
            dimensions.append(f"{{{', '.join(map(_string, axes))}{order}}}")
        return f"{tensor.type} {{spmd.sharding = #spmd.sharding<@mesh, [{', '.join(dimensions)}]>}}"


def _values(tensors: tuple[Tensor, ...]) -> str:
    return ", ".join(f"%{tensor.name}" for tensor in tensors)


def _types(tensors: tuple[Tensor, ...]) -> str:
    return ", ".join(tensor.type for tensor in tensors)


def _string(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _attribute(name: str, value: Attribute) -> str:
    if value is True:
        return name
    if isinstance(value, str):
        return f"{name} = {_string(value)}"
    if isinstance(value, tuple):
        return f"{name} = array<i64: {', '.join(map(str, value))}>"
    return f"{name} = {value:.17e} : f32"
