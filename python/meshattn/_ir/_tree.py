"""Trees: dicts, lists, tuples and registered classes around leaves. None is a tree with no leaf."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from meshattn._ir import _arguments

_Node = TypeVar("_Node")
_Children: TypeAlias = Mapping[Any, Any]

# Each level takes two frames of Python's stack, which has 1,000 by default.
MAX_DEPTH = 200

_registered: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {}


def register_node(
    kind: type[_Node],
    flatten: Callable[[_Node], tuple[Mapping[str, Any], Hashable]],
    unflatten: Callable[[dict[str, Any], Any], _Node],
) -> None:
    """Makes a class's instances trees.

    `flatten(node)` gives its children by name, and a hashable value for all the rest of it, which
    is part of a compiled function's signature. `unflatten(children, rest)` is the inverse.
    """
    if not isinstance(kind, type):
        raise _arguments.wrong_type("kind", "a class", kind)
    _arguments.function("flatten", flatten)
    _arguments.function("unflatten", unflatten)
    _registered[kind] = flatten, unflatten


def open_node(tree: Any) -> tuple[_Children, Hashable] | None:
    """None for a leaf."""
    if functions := _registered.get(type(tree)):
        children, rest = functions[0](tree)
        return children, rest
    if isinstance(tree, dict):
        return tree, None
    if isinstance(tree, (list, tuple)):
        return dict(enumerate(tree)), None
    return ({}, None) if tree is None else None


class Structure(NamedTuple):
    """A tree without its leaves. A leaf's own structure is None."""

    kind: type[Any]
    keys: tuple[Hashable, ...]
    children: tuple["Structure | None", ...]
    rest: Hashable


def flatten(tree: Any, name: str) -> tuple[list[tuple[str, Any]], Structure | None]:
    """Each leaf with its name, such as `weights['up'][0]`, and what is left."""
    leaves = []

    def visit(part: Any, path: str, depth: int) -> Structure | None:
        if (opened := open_node(part)) is None:
            leaves.append((path, part))
            return None
        if depth == MAX_DEPTH:
            raise ValueError(
                f"{name or 'a tree'} holds itself, or is nested more than {MAX_DEPTH} deep, which"
                " is the limit"
            )
        children, rest = opened
        inner = [visit(child, f"{path}[{key!r}]", depth + 1) for key, child in children.items()]
        return Structure(type(part), tuple(children), tuple(inner), rest)

    return leaves, visit(tree, name, 0)


def unflatten(structure: Structure | None, leaves: Iterable[Any]) -> Any:
    """Takes from an iterator only as many leaves as it needs."""
    remaining = iter(leaves)
    if structure is None:
        return next(remaining)
    kind, keys = structure.kind, structure.keys
    children = [unflatten(child, remaining) for child in structure.children]
    if functions := _registered.get(kind):
        return functions[1](dict(zip(keys, children, strict=True)), structure.rest)
    if issubclass(kind, dict):
        return dict(zip(keys, children, strict=True))
    if hasattr(kind, "_make"):
        return kind._make(children)
    return None if kind is type(None) else kind(children)


def align(
    structure: Structure | None, tree: Any, name: str, covers: Callable[[Any], bool] | None = None
) -> Iterator[Any]:
    """What `tree` has at each leaf of `structure`. A part that `covers` stands for all below it.

    A node that stands for one array has `_leaf_specs`, which shares out that array's spec.
    """
    if structure is None:
        yield tree
        return
    parts: Sequence[Any] = [tree] * len(structure.keys)
    if covers and isinstance(tree, (tuple, list)) and hasattr(structure.kind, "_leaf_specs"):
        parts = structure.kind._leaf_specs(structure.rest, tree)
    elif not (covers and covers(tree)):
        opened = open_node(tree)
        if opened is None or opened[0].keys() != set(structure.keys):
            found = _describe(type(tree), opened and tuple(opened[0]))
            wanted = _describe(structure.kind, structure.keys)
            raise ValueError(f"{name} must match {wanted}, but is {found}")
        parts = [opened[0][key] for key in structure.keys]
    for key, child, part in zip(structure.keys, structure.children, parts, strict=True):
        yield from align(child, part, f"{name}[{key!r}]", covers)


def _describe(kind: type, keys: tuple[Hashable, ...] | None) -> str:
    if kind is type(None):
        return "None"
    if keys is None:
        return f"one {kind.__name__}"
    return f"a {kind.__name__} of {len(keys) if issubclass(kind, (list, tuple)) else list(keys)}"


def tree_leaves(tree: Any) -> list[Any]:
    """The leaves, in order. A dict's order is that of its entries."""
    return [leaf for _, leaf in flatten(tree, "")[0]]


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`tree`, with each leaf replaced by `function` of it and of what `others` have there."""
    leaves, structure = flatten(tree, "")
    columns = [list(align(structure, each, f"tree {n}")) for n, each in enumerate(others, 2)]
    rows = zip((leaf for _, leaf in leaves), *columns, strict=True)
    return unflatten(structure, [function(*row) for row in rows])
