"""A function traced for one signature: its IR, and then its program, which runs on DeviceArrays."""

import copy
import functools
import os
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np

from meshattn import _native
from meshattn._attention._layout import Layout
from meshattn._attention._plan import ProgramPlan
from meshattn._ir import _specs, _tree
from meshattn._ir._arguments import Array
from meshattn._ir._builder import Port
from meshattn._ir._mesh import is_balanced
from meshattn._ir._sizes import Dim, Shape, names_in
from meshattn._ir._specs import Annotation
from meshattn._ir._text import Number
from meshattn._runtime import _compiler
from meshattn._runtime._device import DeviceArray, ShapeDtype
from meshattn._runtime._executable import Executable
from meshattn._runtime._sessions import Session
from meshattn._trace._layouts import TRACED, with_layout
from meshattn._trace._signature import Leaf, describe
from meshattn._trace._tensor import Tensor, dtype_of, name_of
from meshattn._trace._tracer import Options, Tracer
from meshattn._trace._variable import Updates, Variable

# Gives a traced function's result, and an annotation for each of its leaves.
Body = Callable[[list[Any]], tuple[Any, Sequence[Annotation]]]


class Trace:
    """An argument with no annotation keeps the sharding that it has, if it has one."""

    def __init__(
        self, body: Body, leaves: Sequence[Leaf], specs: Sequence[Annotation], options: Options
    ) -> None:
        self.options = options
        self.leaves = [leaf._replace(value=None) for leaf in leaves]
        names = sorted({x for leaf in leaves for size in leaf.shape for x in names_in(size)})
        for (name, one), (other_name, other) in pairwise(names):
            if name == other_name:
                raise ValueError(f"Dims named {name!r} have typical sizes {one} and {other}")

        self._has_spec = [spec is not None for spec in specs]
        self._found = [leaf.sharding for leaf in leaves]
        builder = Tracer(options)
        with builder.active():
            arguments = [Tensor(f"arg{n}", x.shape, x.element) for n, x in enumerate(leaves)]
            builder.labels = {x._name: leaf.name for x, leaf in zip(arguments, leaves, strict=True)}
            passed = [
                Variable(x, leaf.sharding, options, leaf.value.stacking)
                if isinstance(leaf.value, Variable)
                else x
                for x, leaf in zip(arguments, leaves, strict=True)
            ]
            builder.variables = [x for x in passed if isinstance(x, Variable)]
            tree, wanted = body(passed)
            named, self.structure = _tree.flatten(tree, "the result")
            results = [leaf for _, leaf in named]
            self.updates = Updates(passed, arguments, len(results))
            results += self.updates.results
            returned = list(map(name_of, results))
        given = [self._found[n] if spec is None else spec for n, spec in enumerate(specs)]
        self.aliases = _pair(leaves, specs, named, wanted)
        self.aliases |= self.updates.aliases
        wanted = [*wanted, *(None for _ in self.updates.results)]

        ports = []
        for number, (x, annotation) in enumerate(zip(results, wanted, strict=True)):
            primal, more = builder.primals.get(x._name, ""), {}
            if (argument := self.aliases.get(number)) is not None:
                more["spmd.alias"] = Number(argument)
                if annotation is not None:
                    given[argument], self._has_spec[argument] = annotation, True
            elif annotation is None and primal.startswith("arg"):
                more["spmd.like"] = Number(int(primal.removeprefix("arg")))
            ports.append(Port(returned[number], x._type, annotation, more))
        parameters = [
            Port(x._name, x._type, annotation, {}, leaf.name)
            for x, annotation, leaf in zip(arguments, given, leaves, strict=True)
        ]
        parameters += [Port(x._name, x._type, None, {}, x._name) for x in self.updates.arguments]
        self.ir = builder.finish(parameters, ports)
        self._snapshots = builder.snapshots
        self._parts = (builder, parameters, ports) if self.updates.closed_over else None

    def frozen(self) -> "Trace":
        """One that stands alone: the arrays that it closes over are constants, as they are now."""
        if self._parts is None:
            return self
        (builder, parameters, ports), arrays = self._parts, self.updates.closed_over
        trace = copy.copy(self)
        vars(trace).pop("program", None)
        own = parameters[: -len(arrays)]
        trace.ir = builder.finish(own, ports, preamble=[x.as_constant() for x in arrays])
        return trace

    def is_stale(self) -> bool:
        """Whether a score or mask function has computed from an array that has changed since."""
        return any(each.has_changed() for each in self._snapshots)

    def build(self, stage: int) -> _compiler.Built:
        return _compiler.build(self.ir.encode(), "<traced>", self.options.target, stage)

    @functools.cached_property
    def program(self) -> "Program":
        return Program(self)

    def fits(self, leaves: Sequence[Leaf]) -> bool:
        """Whether arguments of its shapes and types are also sharded as its own were.

        What the compiler chose for a host array counts too, so results can be passed back in.
        """
        return self.options.partitioning.mesh is None or all(
            self._has_spec[number]
            or leaf.sharding == self._found[number]
            or ("program" in vars(self) and leaf.sharding == self.program.arguments[number])
            for number, leaf in enumerate(leaves)
        )


def _pair(
    leaves: Sequence[Leaf],
    specs: Sequence[Annotation],
    results: Sequence[tuple[str, Tensor]],
    wanted: Sequence[Annotation],
) -> dict[int, int]:
    """By result, the donated argument whose buffer it takes.

    Of those that fit, it is the first whose path through its tree ends most alike.
    """
    free = {n: leaf.name.split("[")[1:] for n, leaf in enumerate(leaves) if leaf.donated}
    paths = [name.split("[")[1:] for name, _ in results]
    aliases: dict[int, int] = {}
    for length in range(max(map(len, free.values()), default=-1), -1, -1):
        candidates: dict[object, list[int]] = {}
        for number, path in free.items():
            key = (leaves[number].shape, leaves[number].element.dtype), *path[::-1][:length]
            candidates.setdefault(key, []).append(number)
        for result, path in enumerate(paths):
            if result in aliases:
                continue
            x = results[result][1]
            fitting = candidates.get(((x.shape, dtype_of(x)), *path[::-1][:length]), [])
            for number in fitting:
                if wanted[result] is None or specs[number] in (None, wanted[result]):
                    aliases[result] = number
                    fitting.remove(number)
                    del free[number]
                    break
    if free:
        _compiler.warn(
            f"{leaves[min(free)].name} is donated, but no result is left that has its shape,"
            " type and spec, so it is not updated in place"
        )
    return aliases


class Program:
    def __init__(self, trace: Trace) -> None:
        built = trace.build(_compiler.ARTIFACT)
        plan = built.read_plan()
        self.executable = Executable(built.output, trace.options.emulate)
        self.arguments = list(map(_specs.read_sharding, plan["arguments"]))
        self._shardings = list(map(_specs.read_sharding, plan["results"]))
        self._options, self._structure = trace.options, trace.structure
        self._leaves, self._aliases, self._updates = trace.leaves, trace.aliases, trace.updates

    def run(self, leaves: Sequence[Leaf], layout: Layout | None, zeros: bool = False) -> Any:
        """With `zeros`, a ShapeDtype stands for those."""
        for leaf in leaves:
            if isinstance(leaf.value, ShapeDtype) and not zeros:
                raise TypeError(f"{leaf.name} is a ShapeDtype, which has no values; see .lower")
        shapes = [leaf.shape for leaf in leaves] + [x.shape for x in self._updates.arguments]
        tables = []
        if self.executable._artifact.layout_argument >= 0:
            if layout is None:
                raise TypeError(
                    "tokens are balanced, so a Layout from ma.balance must be among the arguments;"
                    " one that is captured or static does not count"
                )
            tables.append(self.executable._table_of(layout, shapes))
        artifact, sizes, ports = self.executable._sized(shapes + [x.shape for x in tables])
        answers = self._updates.answers([leaf.value for leaf in leaves], sizes)
        leaves = [*leaves, *(describe("a cache's record", each) for each in answers)]
        leaves += [
            Leaf("a captured array", x.read(), x.tensor.shape, x.tensor._element, donated=False)
            for x in self._updates.closed_over
        ]
        leaves += [describe("the layout", each) for each in tables]
        ids = [id(leaf.value) for leaf in leaves]
        repeated = {x for x, n in Counter(ids).items() if n > 1} if len({*ids}) < len(ids) else ()
        values = []
        for slot, (leaf, sharding) in enumerate(zip(leaves, self.arguments, strict=True)):
            value = leaf.value
            if isinstance(value, Variable) and id(value) in repeated:
                raise ValueError(f"{leaf.name} is updated in place, so it cannot be passed twice")
            if isinstance(value, DeviceArray):
                if leaf.donated and id(value) in repeated:
                    raise ValueError(f"{leaf.name} is donated, so it cannot be passed twice")
                if leaf.sharding != sharding:
                    value = place(leaf, sharding, self._options, layout, self._leaves[slot].shape)
            values.append(value)
        results: list[DeviceArray] = []
        mesh = self._options.partitioning.mesh

        def bind(session: Session) -> list[Array | _native.Buffer]:
            def allocate(slot: int, initial: Any = None) -> _native.Buffer:
                if isinstance(initial, _native.Buffer):
                    return initial
                buffer = _native.Buffer(session.native, artifact, slot)
                if initial is not None:
                    if is_balanced(self.arguments[slot]):
                        buffer.set_layout(bound[len(leaves) - 1])
                    buffer.clear() if isinstance(initial, ShapeDtype) else buffer.scatter(initial)
                return buffer

            bound = [_in(session, x, leaf.name) for x, leaf in zip(values, leaves, strict=True)]
            if tables:
                bound[-1] = allocate(len(leaves) - 1, bound[-1])
            for slot, leaf in enumerate(leaves):
                if isinstance(leaf.value, Variable) and not isinstance(bound[slot], _native.Buffer):
                    bound[slot] = buffer = allocate(slot, bound[slot])
                    leaf.value.value = DeviceArray(
                        buffer, session, leaf.shape, leaf.element.dtype, mesh, self.arguments[slot]
                    )
            for number, (_, dtype, shape) in enumerate(ports):
                if (argument := self._aliases.get(number)) is None:
                    buffer = allocate(len(leaves) + number)
                else:
                    buffer = bound[argument] = allocate(argument, bound[argument])
                bound.append(buffer)
                sharding = self._shardings[number]
                results.append(DeviceArray(buffer, session, shape, dtype, mesh, sharding, layout))
            # From here on a donated buffer may be overwritten, even if the run fails.
            for leaf in leaves:
                if leaf.donated and isinstance(leaf.value, DeviceArray):
                    leaf.value._buffer = None
            return bound

        with self._updates.kept(values, results, sizes):
            self.executable._run_on(bind, artifact)
        structure = with_layout(self._structure, TRACED, layout) if layout else self._structure
        return _tree.unflatten(structure, results)


def _in(session: Session, value: Any, name: str) -> Any:
    if isinstance(value, Variable):
        value = value.value
    if not isinstance(value, DeviceArray):
        return value
    # An array outlives a session that a failed run has retired.
    return value._live(name) if value._session is session else np.asarray(value)


def place(
    leaf: Leaf, annotation: Annotation, options: Options, layout: Layout | None, like: Shape = ()
) -> DeviceArray:
    """A copy of an array that is on the host or already on these devices.

    One program serves all the sizes for which `like` has a Dim.
    """
    pairs = enumerate(zip_longest(leaf.shape, like))
    shape = tuple(Dim(f"size{n}") if isinstance(other, Dim) else size for n, (size, other) in pairs)
    options = Options(options.partitioning.only(annotation), options.target, options.emulate)
    source = leaf.sharding if isinstance(leaf.value, DeviceArray) else "host"
    program = _placer(shape, leaf.element.dtype, source, annotation, options)
    placed: DeviceArray = program.run([leaf._replace(donated=False)], layout, zeros=True)
    return placed


@functools.lru_cache(maxsize=256)
def _placer(shape: Shape, dtype: str, source: Any, wanted: Annotation, options: Options) -> Program:
    """A host array is scattered straight to the result, so that program does nothing."""
    leaf = describe("the array", ShapeDtype(shape, dtype), donated=source == "host")
    given = wanted if leaf.donated else source
    result = given if wanted is None else wanted
    return Trace(lambda tensors: (tensors[0], [result]), [leaf], [given], options).program


class Lowered:
    """A jitted function, traced for some arguments. Nothing is compiled until it is asked for."""

    def __init__(self, trace: Trace, call: Callable[..., Any]) -> None:
        self._trace = trace
        self._call = call

    @property
    def ir(self) -> str:
        """The global program, which `ma.compile` and meshattn-compile take."""
        return self._trace.frozen().ir

    @functools.cached_property
    def partitioned(self) -> str:
        """The program that each device runs."""
        return self._trace.build(_compiler.PARTITIONED).output.decode()

    @functools.cached_property
    def plan(self) -> ProgramPlan:
        return ProgramPlan(self._trace.build(_compiler.PLAN))

    def compile(self) -> Callable[..., Any]:
        """Compiles it now, and gives a function that takes only arguments like these."""
        _ = self._trace.program
        return self._call

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the artifact. Its arguments and results are the leaves of the function's.

        What it updates of a KVCache follows those results, each aliased to its argument.
        A balanced program's layout is its last argument. An array that a score or mask function
        closes over is saved as it is now.
        """
        self._trace.frozen().program.executable.save(path)
