"""Stands in front of the functions that transformers' model files call by name."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

Original: TypeAlias = Callable[..., Any]
Given: TypeAlias = dict[str, Any]
# It takes the original, and the call's arguments by name.
Wrapper: TypeAlias = Callable[[Original, Given], Any]


def wrap(model: torch.nn.Module, wrappers: Mapping[str, Wrapper]) -> None:
    """Once, in each file of the model's classes that has all of these functions."""
    files = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    for names in (vars(sys.modules[file]) for file in files & sys.modules.keys()):
        found = list(map(names.get, wrappers))
        if all(inspect.isfunction(x) and not hasattr(x, "takes_shares") for x in found):
            names.update({name: _wrapped(names[name], each) for name, each in wrappers.items()})


def _wrapped(original: Original, wrapper: Wrapper) -> Original:
    parameters = list(inspect.signature(original).parameters)

    @functools.wraps(original)
    def function(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, dict(zip(parameters, arguments, strict=False)) | keywords)

    function.takes_shares = True  # type: ignore[attr-defined]
    return function
