"""One program for calls that differ only in their batch, their tokens and their captures' sizes."""

import functools
import math
from collections.abc import Mapping, Sequence

from meshattn._attention._operands import FOLLOWS
from meshattn._ir._call import Call, Tensor
from meshattn._ir._captures import is_capture
from meshattn._ir._sizes import Dim, Size, evaluate

SIZES = ("batch", "queries", "keys")
_LEADERS = {("q", 0): 0, ("k", 0): 0, ("q", 1): 1, ("k", 1): 2}
# For each dimension of a tensor or of its gradient, which of `SIZES` it is, if any.
ROLES = {
    prefix + name: tuple(map(_LEADERS.get, leaders))
    for name, leaders in FOLLOWS.items()
    for prefix in ("", "d")
}
# The tensors of heads, whose strides the kernels take.
ROWS = "q", "k", "v", "out", "dout"
_BROADCAST = ("bias", "dbias", "mask")
_USUAL = 1, 4096, 4096


@functools.lru_cache(256)
def generalize(call: Call, branches: bool = True) -> Call:
    """Puts `SIZES` in the place of a checked call's own, unless its program depends on them.

    With `branches`, the program may choose its collectives in each run.
    """
    if (typical := _typical(call, branches)) is None:
        return call

    sizes = list(map(_named, SIZES, typical))
    if call.order == "balanced" and call.ops[0].operands[1].token_dimension:
        # One layout serves both.
        sizes[2] = sizes[1]

    def each(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple([_with_names(x, sizes, call.order) for x in tensors])

    ops = (op._replace(operands=each(op.operands), results=each(op.results)) for op in call.ops)
    return call._replace(ops=tuple(ops), returned=each(call.returned))


def named_sizes(shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """All those of a general call, from the shapes of its operands."""
    sizes = dict(zip(SIZES, (*shapes["q"][:2], shapes["k"][1]), strict=True))
    for name in filter(is_capture, shapes):
        sizes |= {f"{name}_{d}": n for d, n in enumerate(shapes[name])}
    return sizes


@functools.lru_cache(256)
def named_strides(x: Tensor, unit: int) -> tuple[list[str], tuple[Size, ...]]:
    """The names of a tensor's strides, which count in `unit` elements, and those strides."""
    names = [f"{x.name}_stride{d}" for d in range(3 if x.name in ROWS else 4)]
    usual = (evaluate(math.prod(x.shape[d + 1 :])) // unit for d in range(4))
    return names, (*(unit * Dim(*each) for each in zip(names, usual, strict=False)), 1)[:4]


def all_sizes_of(call: Call) -> dict[str, int]:
    return named_sizes({x.name: x.shape for x in call.ops[0].operands})


def with_any_size(capture: Tensor) -> Tensor:
    """Also takes its gradient."""
    name = capture.name.removeprefix("d")
    return capture._replace(shape=tuple(_named(f"{name}_{d}") for d in range(len(capture.shape))))


def _typical(call: Call, branches: bool) -> tuple[int, ...] | None:
    """What the planner chooses for. Earlier calls do not count, so all ranks find the same."""
    if call.memory_budget is not None:
        return None
    op = call.ops[0]
    if not call.mesh or not any(x.splits and x.splits[1] for x in op.operands[:2]):
        return _USUAL
    attributes, (batch, queries, keys, *_) = dict(op.attributes), all_sizes_of(call).values()
    if attributes["window"]:
        # A ring takes the steps that the typical size needs, if no shard is shorter than that.
        tokens = 1 << max(keys.bit_length() - 1, 0)
        return (_magnitude(batch), tokens, tokens) if branches and queries == keys else None
    if attributes["strategy"] in ("auto", "hybrid"):
        return _magnitude(batch), _magnitude(queries), _magnitude(keys)
    return _USUAL


def _magnitude(size: int) -> int:
    """The nearest power of 16, and from 4,096 of 2: there the best strategy changes quickly."""
    base = 16 if size < 4096 else 2
    return int(min(base ** round(math.log(max(size, 1), base)), 2**24))


_named = functools.cache(Dim)


def _with_names(x: Tensor, sizes: list[Dim], order: str) -> Tensor:
    if is_capture(x.name):
        return with_any_size(x)
    # A balanced tensor has all the rows.
    broadcast = (1, 2) if x.token_dimension and order == "balanced" else (0, 1, 2)
    shape = [
        n
        if role is None or (n == 1 and x.name in _BROADCAST and role in broadcast)
        else sizes[role]
        for n, role in zip(x.shape, ROLES[x.name], strict=True)
    ]
    return Tensor(x.name, tuple(shape), *x[2:])
