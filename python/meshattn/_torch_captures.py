"""`score_mod` and `mask_mod` under torch.compile, which cannot see what they read.

Dynamo does not trace them: we do, into text that the graph holds as a constant. So a guard traces
them again before each run of the graph, and has it compiled anew if the text differs.
"""

import functools
import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch._dynamo import guards, source, variables
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.functions import FunctoolsPartialVariable
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._guards import Guard

from meshattn._shards import trace_shards

# Makes an object from the values that a compiled frame starts with.
_Recipe: TypeAlias = Callable[[Sequence[Any]], Any]


def trace_to_json(sizes: Sequence[Any], score_mod: Any, mask_mod: Any) -> str:
    """The result of `trace_shards`."""
    if torch.compiler.is_dynamo_compiling() and (text := _trace_with_guard(sizes)):
        return str(text)
    return str(_trace_outside_graph(sizes, score_mod, mask_mod))


def _trace(sizes: Sequence[Any], *functions: Any) -> str:
    return json.dumps(trace_shards(*sizes, *functions))


_trace_outside_graph = torch.compiler.disable(  # type: ignore[no-untyped-call]
    _trace,
    reason="score_mod or mask_mod raises an error, or reads something that the compiled function"
    " has computed or changed; make that change outside it, or pass tensors as bias or mask",
)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _trace_with_guard(sizes: Sequence[Any]) -> str:
    """Traces the caller's two functions, or gives "" if that must wait until the graph has run."""
    output = InstructionTranslator.current_tx().output
    caller, sources = output.current_tx.symbolic_locals, list[str]()
    scope = guards._get_closure_vars()
    try:
        recipes = [_recipe(caller[name], output, sources) for name in ("score_mod", "mask_mod")]
        inputs = f"[{', '.join(sources)}]"
        values = eval(inputs, {**scope, "L": output.local_scope, "G": output.global_scope})
        functions = [make(values) for make in recipes]
        if _reads_a_pending_change(functions, output):
            return ""
        text = _trace(sizes, *functions)
    except Exception:
        # The call outside the graph raises any error that is the user's.
        return ""

    def traces_alike(values: Sequence[Any]) -> bool:
        try:
            return _trace(sizes, *(make(values) for make in recipes)) == text
        except Exception:
            return False

    def add_guard(builder: Any, _: Guard) -> None:
        builder.add_python_lambda_leaf_guard_to_root(
            [f"traces_alike({inputs})"],
            ["score_mod and mask_mod read the same values"],
            {**scope, "traces_alike": traces_alike},
        )

    guards.install_guard(Guard(source.GlobalStateSource(), add_guard))
    return text


def _recipe(variable: Any, output: Any, sources: list[str]) -> _Recipe:
    """For the object that Dynamo's variable stands for. Adds the inputs that it needs to `sources`.

    An object that the compiled function makes does not exist yet, so it is made here.
    """

    def of(part: Any) -> _Recipe:
        return (lambda _: None) if part is None else _recipe(part, output, sources)

    def call(function: Callable[..., Any], *parts: _Recipe) -> _Recipe:
        return lambda values: function(*(part(values) for part in parts))

    if variable.source is not None:
        sources.append(variable.source.name)
        number = len(sources) - 1
        return lambda values: values[number]
    if isinstance(variable, variables.NestedUserFunctionVariable):
        cells = getattr(variable.closure, "items", ())
        parts = variable.defaults, variable.kwdefaults, *map(output.side_effects.load_cell, cells)
        make = functools.partial(_function, variable.get_code(), variable.f_globals)
        return call(make, *map(of, parts))
    if isinstance(variable, variables.UserMethodVariable):
        bind = functools.partial(MethodType, variable.get_function())
        return call(bind, *map(of, variable.self_args()))
    if isinstance(variable, FunctoolsPartialVariable):
        function, positional = of(variable.func), list(map(of, variable.args))
        named = {name: of(each) for name, each in variable.keywords.items()}
        return lambda values: functools.partial(
            function(values),
            *(part(values) for part in positional),
            **{n: part(values) for n, part in named.items()},
        )
    if type(variable) in (variables.ListVariable, variables.TupleVariable):
        kind = variable.python_type()
        return call(lambda *items: kind(items), *map(of, variable.items))
    if isinstance(variable, SymNodeVariable):
        constant = variable.evaluate_expr(output)
    else:
        constant = variable.as_python_constant()
    return lambda _: constant


def _function(code: CodeType, names: Any, defaults: Any, named: Any, *captured: Any) -> Any:
    function = FunctionType(code, names, None, defaults, tuple(map(CellType, captured)))
    function.__kwdefaults__ = named
    return function


def _reads_a_pending_change(functions: Sequence[Any], output: Any) -> bool:
    """Dynamo puts off the compiled function's assignments until its graph has run."""
    reached, names = _reachable(functions)
    effects = output.side_effects
    for identity, variable in effects.id_to_variable.items():
        is_global = isinstance(variable, variables.NewGlobalVariable)
        if (is_global or identity in reached) and effects.is_modified(variable):
            attributes = effects.store_attr_mutations.get(variable)
            if not attributes or not names.isdisjoint(attributes):
                return True
    has_arrays = any(isinstance(x, np.ndarray) for x in reached.values())
    storages = {x.untyped_storage() for x in reached.values() if isinstance(x, torch.Tensor)}
    for node in output.root_tracer.graph.find_nodes(op="placeholder"):
        argument = node.meta["grapharg"]
        if (fake := argument.fake_tensor) is None or fake.is_inference() or not fake._version:
            continue
        if isinstance(argument.source, source.NumpyTensorSource):
            if has_arrays:
                return True
        elif argument.example.untyped_storage() in storages:
            return True
    return False


def _reachable(functions: Sequence[Any]) -> tuple[dict[int, Any], set[str]]:
    """By id, the objects that the functions may read; and the names that their code mentions."""
    reached = {id(each): each for each in functions}
    names = {"__call__", "__getattr__", "__getitem__", "forward", "cell_contents"}
    size = 0
    while size < (size := len(reached) + len(names)):
        for each in list(reached.values()):
            if isinstance(each, CodeType):
                names.update(each.co_names)
            elif isinstance(each, str):
                names.add(each)
            reached |= {id(part): part for part in _parts(each, names)}
    return reached, names


def _parts(value: Any, names: set[str]) -> Iterator[Any]:
    home = value.__name__ if isinstance(value, ModuleType) else type(value).__module__
    if isinstance(value, FunctionType):
        home = value.__module__ or ""
    if isinstance(value, torch.nn.Module):
        registries = value._buffers, value._parameters, value._modules
        yield from (each for each in registries if not names.isdisjoint(each))
    elif home.partition(".")[0] in ("numpy", "torch"):
        return
    if isinstance(value, FunctionType):
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__)
        yield from (value.__globals__[name] for name in names & value.__globals__.keys())
    elif isinstance(value, CodeType):
        yield from value.co_consts
    elif isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, (list, tuple)):
        yield from value
    # What is wrapped: by a method, a partial, a property or a cache.
    for name in *names, "__func__", "__self__", "func", "args", "keywords", "fget", "__wrapped__":
        found = inspect.getattr_static(value, name, None)
        if inspect.ismemberdescriptor(found) or isinstance(value, CellType):
            try:
                found = getattr(value, name) if name != "__class__" and found else None
            except (AttributeError, ValueError):
                continue
        if found is not None:
            yield found
    yield type(value)
