"""A copy of a function, in which the NumPy arrays that it can reach are replaced.

NumPy gives an index no say in `array[index]`, so only the array itself can notice a traced one.
"""

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from meshattn._ir._watch import CONVERTERS

_LIBRARIES = "meshattn", "numpy", "torch", "jax", "flax", "builtins"
# Bounds on the search, which a captured model would otherwise make slow.
_MAX_DEPTH, _MAX_ITEMS = 12, 1024


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def with_arrays_replaced(
    function: Any, replace: Callable[[Any], Any], note: Callable[[Any], None] | None = None
) -> Any:
    """Only what leads to an array is copied. Of objects, only attributes that some code names.

    `note` is shown each of PyTorch's tensors. With it, NumPy's `CONVERTERS` are replaced too.
    """
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    names = {"__call__", "forward"}
    done: dict[int, tuple[Any, Any]] = {}

    def visit(value: Any, depth: int) -> Any:
        if isinstance(value, (int, float, str, type)) or value is None or depth > _MAX_DEPTH:
            return value
        if id(value) not in done:
            # A cycle finds the original.
            done[id(value)] = value, value
            done[id(value)] = value, rebuild(value, depth + 1)
        return done[id(value)][1]

    def changes(items: Any, depth: int) -> dict[Any, Any]:
        return {key: new for key, old in items if (new := visit(old, depth)) is not old}

    def rebuild(value: Any, depth: int) -> Any:
        if isinstance(value, np.ndarray):
            return replace(value) if value.dtype != object else value
        if note and isinstance(value, tensor):
            note(value)
            return value
        if note and id(value) in CONVERTERS:
            return CONVERTERS[id(value)]
        if isinstance(value, FunctionType):
            return rebuild_function(value, depth)
        if isinstance(value, MethodType):
            parts = visit(both := (value.__func__, value.__self__), depth)
            return value if parts is both else MethodType(*parts)
        if isinstance(value, functools.partial):
            parts = visit(three := (value.func, value.args, value.keywords), depth)
            return value if parts is three else functools.partial(parts[0], *parts[1], **parts[2])
        if isinstance(value, (list, tuple, dict)):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            if len(value) > _MAX_ITEMS or not (new := changes(items, depth)):
                return value
            if isinstance(value, dict):
                (value := copy.copy(value)).update(new)
                return value
            make = getattr(value, "_make", type(value))
            return make([new.get(number, x) for number, x in enumerate(value)])
        return rebuild_object(value, depth)

    def rebuild_function(value: FunctionType, depth: int) -> Any:
        cells, scope = list(value.__closure__ or ()), value.__globals__
        own = set() if _is_library(scope.get("__name__")) else set(_names(value.__code__))
        names.update(own)
        filled = [(n, x.cell_contents) for n, x in enumerate(cells) if x != CellType()]
        contents = changes(filled, depth)
        variables = changes([(name, scope[name]) for name in own & scope.keys()], depth)
        defaults = visit(given := (value.__defaults__, value.__kwdefaults__), depth)
        if not contents and not variables and defaults is given:
            return value
        closure = tuple(CellType(contents[n]) if n in contents else x for n, x in enumerate(cells))
        scope = scope | variables if variables else scope
        made = FunctionType(value.__code__, scope, value.__name__, defaults[0], closure)
        made.__kwdefaults__ = defaults[1]
        vars(made).update(vars(value))
        return made

    def rebuild_object(value: Any, depth: int) -> Any:
        is_module, is_open = isinstance(value, ModuleType), note and value is np
        if not is_open and _is_library(value.__name__ if is_module else type(value).__module__):
            return value
        kind, fields = type(value), getattr(value, "__dict__", {})
        members = [(name, getattr(kind, name, None)) for name in names - fields.keys()]
        new = changes([(name, fields[name]) for name in names & fields.keys()], depth)
        slots = {name for name, x in members if type(x).__name__ == "member_descriptor"}
        new |= changes([(name, getattr(value, name, None)) for name in slots], depth)
        changes([(name, x.fget) for name, x in members if isinstance(x, property)], depth)
        shared = changes(
            [x for x in members if isinstance(x[1], (FunctionType, np.ndarray))], depth
        )
        if not new and not shared:
            return value
        made = ModuleType(value.__name__) if is_module else copy.copy(value)
        if is_module:
            vars(made).update(fields)
        for name, x in shared.items():
            is_method = isinstance(getattr(value, name), MethodType)
            new[name] = MethodType(x, made) if is_method else x
        for name, x in new.items():
            if name in slots:
                object.__setattr__(made, name, x)
            elif hasattr(made, "__dict__"):
                vars(made)[name] = x
        return made

    if not isinstance(function, (FunctionType, MethodType, functools.partial)):
        function = function.__call__
    # A function that is found late may name an attribute of an object that was found early.
    while True:
        known = len(names)
        found = visit(function, 0)
        if len(names) == known:
            return found
        done.clear()
