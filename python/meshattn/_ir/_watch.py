"""Under a jit, the arrays whose values a score or mask function uses while it is traced.

An array that the function only indexes is an operand, which is read in each run. But of
`(table + 1)[pq]` or `pq < limits[0]`, the program has only the result, so it holds only while the
array stays as it was.
"""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from meshattn._ir import _arguments
from meshattn._ir._arguments import Array


def _on_host(array: Any) -> Array:
    return np.asarray(_arguments.imported("a captured array", array))


class Snapshot:
    def __init__(self, array: Any) -> None:
        self.array, self.values = array, _on_host(array).copy()

    def has_changed(self) -> bool:
        now = _on_host(self.array)
        return now.shape != self.values.shape or now.tobytes() != self.values.tobytes()


class Watch:
    def __init__(self) -> None:
        # What the functions can reach, by id, and the libraries that have computed from each.
        self._arrays: dict[int, Any] = {}
        self._users: dict[int, set[str]] = {}

    def add(self, array: Any) -> None:
        self._arrays[id(array)] = array
        self._users.setdefault(id(array), set())

    def view(self, array: Array, kind: type["Watched"]) -> Any:
        self.add(array)
        view = array.view(kind)
        view.on_use = self._users[id(array)].add
        return view

    def note_use(self, array: Any, library: str) -> None:
        """Of one of the arrays, or of a view of it."""
        for key, each in self._arrays.items():
            with contextlib.suppress(TypeError):
                if np.may_share_memory(_on_host(each), _on_host(array)):
                    self._users[key].add(library)

    def for_jax(self, array: Any) -> Any:
        """What JAX's functions should have in place of an array of the host."""
        return array

    def again_with_jaxs(self, run: Callable[[], None]) -> None:
        """May `run` a function of JAX's again, with JAX's arrays in place of NumPy's."""

    def snapshots(self, operands: Sequence[Any]) -> list[Snapshot]:
        """Not every use can be seen, so an array that no operand is a view of counts as used."""
        views, found = [], []
        # What is not on the host cannot be looked at.
        for each in operands:
            with contextlib.suppress(TypeError):
                if not isinstance(each, getattr(sys.modules.get("jax"), "Array", ())):
                    views.append(_on_host(each))
        for key, array in self._arrays.items():
            with contextlib.suppress(TypeError):
                own = _on_host(array)
                if self._users[key] or not any(np.may_share_memory(own, x) for x in views):
                    found.append(Snapshot(array))
        return found


def _use(x: Any) -> None:
    if isinstance(x, Watched):
        x.on_use("numpy")
    for each in x if isinstance(x, (list, tuple)) else ():
        _use(each)


def _using(function: Callable[..., Any]) -> Callable[..., Any]:
    def noting(*arguments: Any, **keywords: Any) -> Any:
        _use((*arguments, *keywords.values()))
        return function(*arguments, **keywords)

    return noting


# They tell an array nothing, so a watched function gets these in their place, by id.
CONVERTERS = {
    id(each): _using(each)
    for each in (np.asarray, np.array, np.ascontiguousarray, np.asfortranarray, np.frombuffer)
}


class Watched(np.ndarray[Any, Any]):
    """A view that calls `on_use` when anything but another view is made of it."""

    on_use: Callable[[str], None] = staticmethod(lambda library: None)
    flat: Any = property(_using(lambda x: np.asarray(x).flat))

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, Watched):
            self.on_use = source.on_use
            if not np.may_share_memory(np.asarray(self), np.asarray(source)):
                caller = sys._getframe(1).f_globals.get("__name__", "")
                self.on_use("jax" if caller.startswith("jax.") else "numpy")

    def __getitem__(self, key: Any) -> Any:
        if not any(map(_takes_over, key if type(key) is tuple else (key,))):
            _use(key)
        if isinstance(found := super().__getitem__(key), np.generic):
            self.on_use("numpy")
        return found

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if any(_takes_over(x) for x in inputs):
            return NotImplemented

        def plain(x: Any) -> Any:
            if isinstance(x, Watched):
                x.on_use("numpy")
                return np.asarray(x)
            return x

        if "out" in keywords:
            keywords["out"] = tuple(map(plain, keywords["out"]))
        result = getattr(ufunc, method)(*map(plain, inputs), **keywords)
        return result.view(type(self)) if type(result) is np.ndarray else result

    def __array_function__(self, function: Any, types: Any, inputs: Any, keywords: Any) -> Any:
        result = super().__array_function__(function, types, inputs, keywords)
        if isinstance(result, (np.ndarray, np.generic, tuple, list, bool)):
            for x in (*inputs, *keywords.values()):
                for each in x if isinstance(x, (list, tuple)) else (x,):
                    if not isinstance(each, Watched) or not _is_view(result, each):
                        _use(each)
                    elif not isinstance(result, Watched):
                        result = np.asarray(result).view(type(each))
                        vars(result)["on_use"] = each.on_use
        return result


for _name in (
    *("item", "tolist", "tobytes", "argmin", "argmax", "nonzero", "searchsorted", "dot", "take"),
    *("view", "__bool__", "__index__", "__int__", "__float__", "__contains__"),
):
    setattr(Watched, _name, _using(getattr(np.ndarray, _name)))


def _takes_over(x: Any) -> bool:
    return not isinstance(x, np.ndarray) and hasattr(x, "__array_ufunc__")


def _is_view(result: Any, of: Array) -> bool:
    return isinstance(result, np.ndarray) and np.may_share_memory(
        np.asarray(result), np.asarray(of)
    )
