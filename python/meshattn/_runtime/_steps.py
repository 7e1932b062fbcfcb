"""A per-device program as steps on values, for a host that owns the buffers and the collectives.

docs/embedding.md describes the format and the handler that runs a local step for XLA.
"""

import base64
import copy
import functools
import hashlib
import json
import math
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from meshattn import _native
from meshattn._ir._arguments import ELEMENTS
from meshattn._runtime._compiler import STEPS, build

_DTYPES = {element: dtype for dtype, element in ELEMENTS.items()}
_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": min,
    "max": max,
}
_groups = functools.lru_cache(maxsize=64)(_native.groups)


class Type(NamedTuple):
    shape: tuple[int, ...]
    # NumPy's name.
    dtype: str


class Group(NamedTuple):
    # The ranks of every such group, in member order.
    members: tuple[tuple[int, ...], ...]
    # Major first. None if one is only a factor of an axis.
    axes: tuple[str, ...] | None

    @property
    def size(self) -> int:
        return len(self.members[0])


class Split(NamedTuple):
    group: Group
    order: str


class Port(NamedTuple):
    """An argument or a result."""

    value: int
    # A shard's, padding included.
    type: Type
    # The whole tensor's.
    shape: tuple[int, ...]
    sharding: tuple[Split, ...]


class Local(NamedTuple):
    # As the handler knows it.
    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    types: tuple[Type, ...]
    # From a position in `inputs` to that of the output which is left in its buffer.
    aliases: dict[int, int]
    workspace_bytes: int
    # For the handler's attribute of that name.
    sizes: tuple[int, ...]


class Collective(NamedTuple):
    """Shapes do not matter to it: a buffer is equal pieces, one for each member in order."""

    kind: str
    input: int
    output: int
    type: Type
    group: Group
    reduction: str | None
    # A permute's member i of `group` sends to member i + shift of `receivers`.
    shift: int
    wraps: bool
    receivers: Group
    # An all-to-all's buffer is this many such buffers, each an all-to-all of its own.
    rows: int

    def pairs(self) -> list[tuple[int, int]]:
        """A permute's senders and receivers, as ranks."""
        size = self.group.size
        return [
            (senders[i], receivers[(i + self.shift) % size])
            for senders, receivers in zip(self.group.members, self.receivers.members, strict=True)
            for i in range(size)
            if self.wraps or 0 <= i + self.shift < size
        ]


class Steps:
    """Its shapes are for `sizes`: the typical ones, unless `at` has made it."""

    def __init__(self, data: Any) -> None:
        self.mesh: tuple[tuple[str, int], ...] = tuple((x["name"], x["size"]) for x in data["mesh"])
        self.rank_count = math.prod(size for _, size in self.mesh)
        self._programs = [(_register(x.pop("artifact")), x) for x in data["programs"]]
        self._data = data
        self._bind(data["sizes"])

    def at(self, sizes: Mapping[str, int]) -> "Steps":
        """The same program at other sizes. Names that it does not have are passed over."""
        other = copy.copy(self)
        other._bind({name: sizes[name] for name in self.sizes})
        return other

    def run(
        self,
        arguments: Sequence[Any],
        local: Callable[[Local, list[Any]], Sequence[Any]],
        collective: Callable[[Collective, Any], Any],
    ) -> list[Any]:
        """Takes the steps in order, on shards of any kind of array."""
        values = {port.value: x for port, x in zip(self.arguments, arguments, strict=True)}
        for step in self.steps:
            if isinstance(step, Local):
                outputs = local(step, [values[number] for number in step.inputs])
                values.update(zip(step.outputs, outputs, strict=True))
            else:
                values[step.output] = collective(step, values[step.input])
        return [values[port.value].reshape(port.type.shape) for port in self.results]

    def _bind(self, sizes: dict[str, int]) -> None:
        self.sizes, data = sizes, self._data
        for requirement in data["requirements"]:
            if self._size(requirement["margin"]) < 0:
                raise ValueError(f"{requirement['message']}, but the sizes are {sizes}")
        self._types = [Type(self._shape(x["shape"]), _DTYPES[x["type"]]) for x in data["values"]]
        self.arguments = tuple(map(self._port, data["arguments"]))
        self.results = tuple(map(self._port, data["results"]))
        self.steps: tuple[Local | Collective, ...] = tuple(
            self._local(x) if x["kind"] == "local" else self._collective(x) for x in data["steps"]
        )

    def _size(self, data: Any) -> int:
        if isinstance(data, list):
            return functools.reduce(_OPERATORS[data[0]], self._shape(data[1:]))
        return self.sizes[data] if isinstance(data, str) else int(data)

    def _shape(self, data: Any) -> tuple[int, ...]:
        return tuple(map(self._size, data))

    def _group(self, data: Any) -> Group:
        members = _groups(tuple((x["stride"], x["size"]) for x in data), self.rank_count)
        whole = all((x["axis"], x["size"]) in self.mesh for x in data)
        return Group(members, tuple(x["axis"] for x in data) if whole else None)

    def _port(self, data: Any) -> Port:
        shard = Type(self._shape(data["shard_shape"]), self._types[data["value"]].dtype)
        sharding = tuple(Split(self._group(x["group"]), x["order"]) for x in data["sharding"])
        return Port(data["value"], shard, self._shape(data["shape"]), sharding)

    def _local(self, data: Any) -> Local:
        name, program = self._programs[data["program"]]
        return Local(
            name,
            tuple(data["inputs"]),
            tuple(data["outputs"]),
            tuple(self._types[number] for number in data["outputs"]),
            {alias["input"]: alias["output"] for alias in program["aliases"]},
            self._size(program["workspace_bytes"]),
            self._shape(program["sizes"]),
        )

    def _collective(self, data: Any) -> Collective:
        return Collective(
            data["kind"],
            data["input"],
            data["output"],
            self._types[data["output"]],
            self._group(data["group"]),
            data.get("reduction"),
            data.get("shift", 0),
            data.get("wraps", True),
            self._group(data.get("receivers", data["group"])),
            # With no rows the buffer is empty, and so is one row of empty pieces.
            self._size(data.get("rows", 1)) or 1,
        )


class _Name(str):
    """Its step stays registered while anything, such as a traced function, holds it."""


def _register(encoded: str) -> str:
    """The name follows from the code, so XLA's caches of compiled programs stay sound."""
    artifact = base64.b64decode(encoded)
    digest = hashlib.sha256(artifact).hexdigest()
    _native.register_step(digest, _native.Artifact(artifact))
    name = _Name(digest)
    weakref.finalize(name, _native.release_step, digest).atexit = False
    return name


def export(source: bytes, target: str, grad: bool = False) -> Steps:
    """Compiles a module, and makes its local steps known to the handler."""
    return Steps(json.loads(build(source, None, target, STEPS, grad).output))


def handlers(device: int) -> dict[str, Any]:
    """The capsules that `jax.ffi.register_ffi_target` takes, for a kind of device."""
    return dict.fromkeys(("instantiate", "initialize", "execute"), _native.xla_handler(device))
