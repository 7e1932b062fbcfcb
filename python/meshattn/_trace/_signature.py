"""The arguments of a call to a jitted function, as leaves, and what its compilation depends on."""

import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshattn._attention._layout import Layout
from meshattn._ir import _arguments, _elements, _specs, _tree
from meshattn._ir._arguments import TENSOR_TYPES
from meshattn._ir._elements import Element
from meshattn._ir._mesh import Mesh, Sharding, check_rank
from meshattn._ir._sizes import Dim, Shape, Size
from meshattn._runtime._device import DeviceArray, ShapeDtype
from meshattn._runtime._sessions import CPU, CUDA, EMULATED_CUDA, device_for
from meshattn._trace._layouts import TRACED, find_layout, with_layout
from meshattn._trace._tensor import Tensor
from meshattn._trace._tracer import Options
from meshattn._trace._variable import Variable

_Kind = inspect.Parameter
_DEVICES = {CPU: "the CPU", CUDA: "a GPU", EMULATED_CUDA: "the emulator"}


class Leaf(NamedTuple):
    name: str
    # A NumPy array, a DeviceArray, a ShapeDtype or a Variable.
    value: Any
    shape: Shape
    element: Element
    donated: bool

    @property
    def sharding(self) -> Sharding | None:
        if isinstance(self.value, Variable):
            return self.value.sharding
        return self.value._sharding if isinstance(self.value, DeviceArray) else None

    def under(self, layout: Layout | None) -> "Leaf":
        """For a call with this layout. An array that lies in another goes by way of the host."""
        if isinstance(self.value, DeviceArray) and self.value.layout not in (None, layout):
            return self._replace(value=np.asarray(self.value))
        return self

    def declared(self, shape: Any) -> "Leaf":
        """With the Dims of its entry of `in_shapes`, where None stands for any constant."""
        if shape is None:
            return self
        name = f"the declared shape of {self.name}"
        if isinstance(self.value, Variable):
            raise ValueError(f"{name} must be None, as a KVCache has its own")
        check_rank(name, shape, len(self.shape))
        pairs = list(zip(shape, self.shape, strict=True))
        sizes = [own if x is None else _arguments.size(f"a size in {name}", x) for x, own in pairs]
        if not is_case_of(self.shape, sizes):
            raise ValueError(f"{name} is {tuple(shape)}, but it has {self.shape}")
        return self._replace(shape=tuple(sizes))


def is_case_of(shape: Shape, declared: Sequence[Size]) -> bool:
    """But for whether the sizes that Dims stand for agree, which the runtime checks."""
    pairs = zip(shape, declared, strict=True)
    return len(shape) == len(declared) and all(a == b or isinstance(b, Dim) for a, b in pairs)


def describe(name: str, value: Any, donated: bool = False) -> Leaf:
    if isinstance(value, Variable):
        return describe(name, value.value)._replace(value=value)
    if isinstance(value, DeviceArray):
        value._live(name)
        return Leaf(name, value, value.shape, Element(value._dtype), donated)
    if isinstance(value, Tensor):
        raise TypeError(f"{name} is a Tensor that has leaked out of its traced function")
    if isinstance(value, (int, float)):
        dtype = _elements.of_number(name, value).dtype
        with np.errstate(over="ignore"):
            return Leaf(name, np.array(value, dtype), (), Element(dtype, weak=True), donated)
    if isinstance(value := _arguments.imported(name, value), (np.ndarray, np.generic)):
        value = _arguments.array(name, np.asarray(value))
    elif not isinstance(value, ShapeDtype):
        raise TypeError(
            f"{name} must be an array, a number or a tree of those, not {type(value).__name__};"
            " name any other argument in jit's static"
        )
    # A float64 is refused where it is used, unless a score or mask function captures it.
    if (dtype := _arguments.dtype(name, value)) not in _arguments.ELEMENTS:
        _arguments.dtype(name, value, TENSOR_TYPES)
    return Leaf(name, value, value.shape, Element(dtype), donated)


def glance(trees: Iterable[Any], values: list[Any], kind: list[Any], depth: int = 0) -> bool:
    """Lists the leaves, and all that their checks depend on. False if any is unusual."""
    for x in trees:
        kind.append(own := type(x))
        if own is Variable:
            kind += x.options.target, x.options.emulate, x.options.partitioning.mesh
        if type(held := x.value if own is Variable else x) is DeviceArray and held.layout is None:
            kind += held.shape, held._dtype, held._session.device, held.mesh
        elif type(held) is np.ndarray and held.dtype.isnative:
            kind += held.shape, held.dtype
        elif own not in (int, float, bool):
            if depth > 16 or isinstance(x, Layout) or (node := _tree.open_node(x)) is None:
                return False
            kind += tuple(node[0]), node[1]
            if not glance(node[0].values(), values, kind, depth + 1):
                return False
            continue
        values.append(x)
    return True


def is_on(array: DeviceArray | Variable, options: Options) -> bool:
    return _home(array) == _home(options)


def _home(of: DeviceArray | Variable | Options) -> tuple[int, Mesh | None]:
    if isinstance(of, DeviceArray):
        return of._session.device, of.mesh
    options = of.options if isinstance(of, Variable) else of
    return device_for(options.target, options.emulate), options.partitioning.mesh


class Signature:
    """A function's parameters, and what `jit` was told of each."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        try:
            self._signature = inspect.signature(function)
        except ValueError:
            self._signature = inspect.signature(lambda *arguments, **keywords: None)
        parameters = self._signature.parameters
        self._positional = [
            name for name, each in parameters.items() if each.kind < _Kind.VAR_POSITIONAL
        ]
        kinds = {each.kind: name for name, each in parameters.items()}
        self._more, self._more_keywords = map(kinds.get, (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD))
        self.donate, self.static = (
            self._names(x, options.get(x, ())) for x in ("donate", "static")
        )
        if both := self.donate & self.static:
            raise ValueError(f"{min(both)!r} is in both donate and static")
        # Of the options that are given as tuples, the lengths.
        self._counts: dict[str, int] = {}
        self.trees = {x: self._by_name(x, options.get(x)) for x in ("in_specs", "in_shapes")}

    def _by_name(self, option: str, given: Any) -> Mapping[str, Any]:
        if isinstance(given, (tuple, list)):
            self._counts[option] = len(given)
            if not self._more and len(given) > len(self._positional):
                raise self._wrong_count(option, len(self._positional))
            return {self._name_at(number): each for number, each in enumerate(given)}
        if given is not None and not isinstance(given, Mapping):
            raise _arguments.wrong_type(option, "a tuple or a dict of arguments", given)
        self._names(option, list(given or ()))
        return given or {}

    def _names(self, option: str, given: Any) -> frozenset[str]:
        names = [given] if isinstance(given, str) else given
        if not isinstance(names, Collection) or not all(isinstance(x, str) for x in names):
            raise TypeError(f"{option} must hold names of arguments, but is {given!r}")
        for name in names:
            if name not in self._signature.parameters and not self._more_keywords:
                raise ValueError(f"{option} names {name!r}, which the function does not take")
        return frozenset(names)

    def _wrong_count(self, option: str, arguments: int) -> ValueError:
        return ValueError(
            f"{option} must have an entry for each of {arguments} positional arguments, but has"
            f" {self._counts[option]}"
        )

    def _name_at(self, number: int) -> str:
        extra = number - len(self._positional)
        return self._positional[number] if extra < 0 else f"{self._more}[{extra}]"

    def bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> "Arguments":
        bound = self._signature.bind(*arguments, **keywords)
        named = [(self._name_at(number), x) for number, x in enumerate(bound.args)]
        count = len(named)
        for option, entries in self._counts.items():
            if any(
                name not in self.static and _tree.flatten(x, name)[0] for name, x in named[entries:]
            ):
                raise self._wrong_count(option, count)
        return Arguments(self, [*named, *bound.kwargs.items()], count)

    def is_in(self, names: Collection[str], argument: str) -> bool:
        """The name of a `*` or `**` parameter stands for all that it takes."""
        if names and argument not in names and argument not in self._signature.parameters:
            return (self._more if argument.endswith("]") else self._more_keywords) in names
        return argument in names


class Arguments:
    """Those of one call."""

    def __init__(self, signature: Signature, named: list[tuple[str, Any]], positional: int) -> None:
        self._signature = signature
        self._named = named
        self._positional = positional
        self._trees = {
            name: _tree.flatten(value, name)
            for name, value in named
            if not signature.is_in(signature.static, name)
        }
        self.layout: Layout | None = None

    def take_layout(self) -> "Arguments":
        """Leaves `TRACED` in its place, so that no signature depends on it."""
        self.layout = find_layout({name: tree for name, (_, tree) in self._trees.items()})
        for name, (leaves, tree) in self._trees.items() if self.layout else ():
            self._trees[name] = leaves, with_layout(tree, self.layout, TRACED)
        return self

    def values(self) -> list[tuple[str, Any]]:
        return [leaf for leaves, _ in self._trees.values() for leaf in leaves]

    def for_leaves(self, option: str) -> list[Any]:
        given = self._signature.trees[option]
        return [
            entry
            for name, (_, structure) in self._trees.items()
            for entry in _specs.for_leaves(structure, given.get(name), f"{option} for {name}")
        ]

    def leaves(self, options: Options) -> list[Leaf]:
        leaves = []
        for argument, (values, _) in self._trees.items():
            donated = self._signature.is_in(self._signature.donate, argument)
            leaves += [describe(name, value, donated) for name, value in values]
        home = _home(options)
        for name, value, _, _, _ in leaves:
            if isinstance(value, (DeviceArray, Variable)) and _home(value) != home:
                found, wanted = (
                    f"{_DEVICES[device]} with mesh={mesh}"
                    for device, mesh in map(_home, (value, options))
                )
                remedy = "; move it with ma.device_put" if isinstance(value, DeviceArray) else ""
                raise ValueError(f"{name} is on {found}, but the function is for {wanted}{remedy}")
        return [leaf.under(self.layout) for leaf in leaves]

    def key(self, leaves: Sequence[Leaf]) -> Hashable:
        parts: list[Hashable] = []
        for name, value in self._named:
            part = self._trees[name][1] if name in self._trees else _exactly(value)
            try:
                hash(part)
            except TypeError:
                raise TypeError(f"what is static in {name} must be hashable") from None
            parts.append((name, part))
        return tuple(parts), tuple([leaf[2:4] for leaf in leaves])

    def call(self, function: Callable[..., Any], tensors: Sequence[Tensor | Variable]) -> Any:
        """With `tensors` in place of the leaves."""
        remaining = iter(tensors)
        named = [
            (name, _tree.unflatten(self._trees[name][1], remaining) if name in self._trees else x)
            for name, x in self._named
        ]
        count = self._positional
        return function(*(value for _, value in named[:count]), **dict(named[count:]))


def _exactly(value: Any) -> Any:
    """Python takes 1, 1.0 and True for one key, but they trace differently."""
    if type(value) is tuple:
        return tuple(map(_exactly, value))
    return type(value), value.hex() if isinstance(value, float) else value
