"""`jit`, which traces and compiles a function once for each signature, and `device_put`."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any, TypedDict, Unpack, overload

import numpy as np

from meshattn._ir import _arguments, _specs, _tree
from meshattn._ir._mesh import Links, Mesh, check_budget, check_links
from meshattn._ir._sizes import Dim
from meshattn._ir._specs import Annotation, Partitioning, Rules
from meshattn._runtime._device import DeviceArray
from meshattn._runtime._recent import Kinds, Recent
from meshattn._runtime._sessions import TARGETS, choose_target
from meshattn._trace import _tracer
from meshattn._trace._layouts import find_layout
from meshattn._trace._lowered import Lowered, Trace, place
from meshattn._trace._signature import (
    Arguments,
    Leaf,
    Signature,
    describe,
    glance,
    is_case_of,
    is_on,
)
from meshattn._trace._tensor import Tensor, as_tensor, constrain
from meshattn._trace._tracer import Options
from meshattn._trace._variable import Variable

# How many ways of sharding its arguments a signature keeps programs for.
_MOST_SHARDINGS = 8


class JitKeywords(TypedDict, total=False):
    mesh: Mesh | None
    rules: Rules | None
    in_specs: Any
    in_shapes: Any
    out_specs: Any
    donate: str | Sequence[str]
    static: str | Sequence[str]
    links: Links | None
    memory_budget: float | None
    target: str | None
    emulate: bool


class Jitted:
    """A function from `jit`."""

    def __init__(self, function: Callable[..., Any], /, **keywords: Unpack[JitKeywords]) -> None:
        if unknown := keywords.keys() - JitKeywords.__optional_keys__:
            raise TypeError(f"jit() got an unexpected keyword argument {min(unknown)!r}")
        _arguments.function("function", function)
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._signature = Signature(function, keywords)
        self._out_specs = keywords.get("out_specs")
        mesh, links, target = keywords.get("mesh"), keywords.get("links"), keywords.get("target")
        self._partitioning = Partitioning.check(mesh, keywords.get("rules"))
        self._links = () if links is None else check_links(links, mesh)
        budget = keywords.get("memory_budget")
        self._budget = None if budget is None else check_budget(budget)
        self._target = None if target is None else _arguments.choice("target", target, TARGETS)
        self._emulate = _arguments.flag("emulate", keywords.get("emulate", False))
        # Captured arrays make a program large, but a few such may well take turns.
        self._traces = Recent[list[Trace]](max_count=256, max_bytes=256 << 20, min_count=8)
        # By a `glance` at a call: its key among the traces, and its leaves without their values.
        self._calls = Kinds[tuple[Hashable, list[Leaf]]]()

    @functools.cached_property
    def _options(self) -> Options:
        """Looking for a GPU starts it, which a decorator should not do."""
        target = choose_target(self._target, self._emulate)
        return Options(self._partitioning, target, self._emulate, self._links, self._budget)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if _tracer.is_tracing():
            return self._inline(self._signature.bind(arguments, keywords))
        values, parts, kind, known = list[Any](), list[Any](), None, None
        if not (keywords or self._signature.static) and glance(arguments, values, parts):
            # What has no hash is refused below.
            with contextlib.suppress(TypeError):
                known = self._calls.get(kind := tuple(parts))
        if known:
            leaves = [
                describe(name, x, donated)
                if element.weak
                else Leaf(name, x, shape, element, donated)
                for (name, _, shape, element, donated), x in zip(known[1], values, strict=True)
            ]
            for trace in self._traces.find(known[0]) or ():
                if not trace.is_stale() and trace.fits(leaves):
                    return trace.program.run(leaves, None)
        given = self._signature.bind(arguments, keywords)
        leaves = given.take_layout().leaves(self._options)
        trace = self._trace(given, leaves)
        if kind is not None:
            self._calls.put(
                kind, (given.key(trace.leaves), [x._replace(value=None) for x in leaves])
            )
        return trace.program.run(leaves, given.layout)

    def lower(self, /, *arguments: Any, **keywords: Any) -> Lowered:
        """Traces the function, and runs nothing. A `ShapeDtype` may stand for any array."""
        given = self._signature.bind(arguments, keywords).take_layout()
        trace = self._trace(given, given.leaves(self._options))
        key = given.key(trace.leaves)

        def call(*arguments: Any, **keywords: Any) -> Any:
            given = self._signature.bind(arguments, keywords).take_layout()
            leaves = given.leaves(self._options)
            fitted = [
                x._replace(shape=own.shape) if is_case_of(x.shape, own.shape) else x
                for x, own in zip(leaves, trace.leaves, strict=False)
            ]
            if given.key(fitted) != key:
                raise TypeError(
                    "these arguments differ from those that were lowered, in their trees, shapes,"
                    " types or static values"
                )
            current = self._trace(given, fitted) if trace.is_stale() else trace
            return current.program.run(leaves, given.layout)

        return Lowered(trace, call)

    def _trace(self, given: Arguments, leaves: Sequence[Leaf]) -> Trace:
        if self._signature.trees["in_shapes"]:
            leaves = list(map(Leaf.declared, leaves, given.for_leaves("in_shapes")))
        key = given.key(leaves)
        traces = [each for each in self._traces.find(key) or [] if not each.is_stale()]
        for trace in traces:
            if trace.fits(leaves):
                return trace
        body = functools.partial(self._body, given)
        named = [(leaf.name, leaf.value) for leaf in leaves]
        trace = Trace(
            body, leaves, self._resolve(named, given.for_leaves("in_specs")), self._options
        )
        traces = [*traces[1 - _MOST_SHARDINGS :], trace]
        self._traces.put(key, traces, sum(len(each.ir) for each in traces))
        return trace

    def _resolve(self, leaves: Sequence[tuple[str, Any]], specs: Any) -> list[Annotation]:
        def resolve(name: str, value: Any, spec: Any) -> Annotation:
            if not isinstance(value, Variable):
                return self._partitioning.resolve(f"the spec of {name}", spec, len(value.shape))
            if spec is not None:
                raise ValueError(f"the spec of {name} must be None, as a KVCache has its own")
            return None

        return [resolve(*leaf, spec) for leaf, spec in zip(leaves, specs, strict=True)]

    def _body(self, given: Arguments, tensors: list[Any]) -> tuple[Any, list[Annotation]]:
        named, structure = _tree.flatten(given.call(self._function, tensors), "the result")
        if any(isinstance(leaf, Variable) for _, leaf in named):
            raise TypeError("a KVCache is updated in place, so a function does not return it")
        results = [(name, as_tensor(name, leaf)) for name, leaf in named]
        specs = list(_specs.for_leaves(structure, self._out_specs, "out_specs"))
        return _tree.unflatten(structure, (x for _, x in results)), self._resolve(results, specs)

    def _inline(self, given: Arguments) -> Any:
        """Inside another traced function it is part of that, and its specs are constraints."""
        own, outer = self._partitioning, _tracer.current().partitioning
        if own.mesh not in (None, outer.mesh) or own.rules not in (None, outer.rules):
            raise ValueError("a jitted function that another calls must share its mesh and rules")
        tensors: dict[str, Any] = {
            name: x if isinstance(x, Variable) else as_tensor(name, x) for name, x in given.values()
        }
        specs = self._resolve(list(tensors.items()), given.for_leaves("in_specs"))
        tree, wanted = self._body(given, list(map(constrain, tensors.values(), specs)))
        remaining = iter(wanted)
        return _tree.tree_map(lambda x: constrain(x, next(remaining)), tree)


@overload
def jit(function: Callable[..., Any], /, **keywords: Unpack[JitKeywords]) -> Jitted: ...
@overload
def jit(**keywords: Unpack[JitKeywords]) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(function: Callable[..., Any] | None = None, /, **keywords: Unpack[JitKeywords]) -> Any:
    """Compiles a function on trees of Tensors. It then takes arrays, and returns DeviceArrays.

    If a spec or a rule is `balanced`, a `Layout` is among its arguments, anywhere in their trees.

    Args:
        mesh: The devices; by default, one.
        rules: For each logical name of a dimension, the mesh axes that split it.
        in_specs: A tree of specs for each positional argument, or a dict of those by name.
        in_shapes: Likewise, trees of shapes. One program serves all the sizes of a `Dim` in them,
            and None stands for the size that a call has.
        out_specs: A tree of specs for the result. None, anywhere, leaves it to the compiler.
        donate: The names of arguments whose buffers the results may take.
        static: The names of arguments that are passed as they are. Each value is compiled anew.
        links: As for `attention`, and so are `memory_budget`, `target` and `emulate`.
    """
    if function is None:
        return lambda function: Jitted(function, **keywords)
    return Jitted(function, **keywords)


def device_put(
    tree: Any,
    specs: Any = None,
    *,
    mesh: Mesh | None = None,
    rules: Rules | None = None,
    target: str | None = None,
    emulate: bool = False,
) -> Any:
    """Copies each array of a tree to a new DeviceArray. A `ShapeDtype` gives zeros.

    With no spec an array is replicated, unless it is already split over these devices. A
    `balanced` spec takes the `Layout` that the tree holds, or else the array's own.
    """
    options = Options(Partitioning.check(mesh, rules), choose_target(target, emulate), emulate)
    named, structure = _tree.flatten(tree, "tree")
    shared = find_layout({"tree": structure})
    placed = []
    for (name, value), spec in zip(
        named, _specs.for_leaves(structure, specs, "specs"), strict=True
    ):
        if isinstance(value, Tensor):
            raise TypeError(f"{name} is a Tensor; inside a jitted function, use ma.shard")
        if isinstance(value, Variable):
            raise TypeError(f"{name} is part of a KVCache, which never moves")
        leaf = describe(name, value)
        if any(isinstance(size, Dim) for size in leaf.shape):
            raise TypeError(f"{name} has a Dim in its shape, {leaf.shape}, but zeros need a size")
        layout = shared
        if isinstance(value, DeviceArray):
            layout = shared or value.layout
            if not is_on(value, options):
                leaf = leaf._replace(value=np.asarray(value))
        wanted = options.partitioning.resolve(f"the spec of {name}", spec, len(leaf.shape))
        placed.append(place(leaf.under(layout), wanted, options, layout))
    return _tree.unflatten(structure, placed)
