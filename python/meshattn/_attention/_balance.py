"""Solving a layout for a batch, and deciding whether a call is faster with one."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from meshattn import _native
from meshattn._attention import _operands
from meshattn._attention._general import all_sizes_of, generalize
from meshattn._attention._keywords import ArrayLike, MaskMod, describe
from meshattn._attention._layout import Layout, balanced, levels_of, solved, token_axes
from meshattn._ir import _arguments
from meshattn._ir._arguments import Array
from meshattn._ir._call import Call
from meshattn._ir._mesh import Mesh
from meshattn._runtime._compiler import PLAN, build


def balance(
    devices: int | Sequence[int] | Mesh,
    *,
    causal: bool = False,
    window: Sequence[int | None] | None = None,
    q_segments: ArrayLike | None = None,
    kv_segments: ArrayLike | None = None,
    q_positions: ArrayLike | None = None,
    kv_positions: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    mask_mod: MaskMod | None = None,
    length: int | None = None,
    heads: int = 1,
) -> Layout:
    """Deals a batch's tokens out so that the devices have equal work, and fetch few keys.

    The mask's keywords are those of `attention`. A layout is right under any other mask too.

    Args:
        devices: How many split the tokens. With sizes such as `(nodes, devices_in_a_node)`, or a
            mesh of them, a document stays within a node where it can.
        length: The number of tokens, if no array shows it.
        heads: How many `mask_mod` tells apart.
    """
    sizes = list(devices.shape.values()) if isinstance(devices, Mesh) else devices
    levels = [_arguments.integer("devices", n) for n in np.ravel(np.array(sizes, object))]
    arrays = q_positions, kv_positions, q_segments, kv_segments, kv_lengths
    given = {
        name: _operands.as_array(name, x)
        for name, x in zip(_operands.INTEGERS, arrays, strict=True)
        if x is not None
    }
    shown = {name[0]: x.shape[-1] for name, x in given.items() if x.ndim and name != "kv_lengths"}
    if length is not None:
        shown["q"] = _arguments.integer("length", length)
    if min(shown.values(), default=-1) < 0:
        raise ValueError("balance needs segments or positions, or else a length of 0 or more")
    counts = [len(x) for name, x in given.items() if x.ndim == 1 + (name != "kv_lengths")]
    rows = next((n for n in counts if n != 1), 1)
    heads = _arguments.integer("heads", heads)
    q, k = (
        SimpleNamespace(shape=(rows, shown.get(side, shown.get(other)), heads, 1), dtype="float32")
        for side, other in ("qk", "kq")
    )
    call, _, _ = describe(
        "balance", q, k, k, given, causal=causal, window=window, mask_mod=mask_mod, target="cpu"
    )
    return solve(call, batch_of(call, given), levels)


def batch_of(call: Call, given: Mapping[str, Array]) -> _native.Batch:
    """`given` has the call's whole arrays of `INTEGERS`, by name."""
    operands = [x for x in call.ops[0].operands if x.name in _operands.INTEGERS]
    rows, queries, keys, *_ = all_sizes_of(call).values()
    bound = _operands.bind(given, operands, keys)
    arrays = {x.name: np.ascontiguousarray(y) for x, y in zip(operands, bound, strict=True)}
    for kind in "positions", "segments":
        # Self-attention takes half the time to go through.
        if (own := arrays.get(f"q_{kind}")) is not None and np.array_equal(
            own, arrays[f"kv_{kind}"]
        ):
            arrays[f"kv_{kind}"] = own
    return _native.Batch(rows, queries, keys, *map(arrays.get, _operands.INTEGERS))


def solve(call: Call, batch: _native.Batch, levels: Sequence[int]) -> Layout:
    op = call.ops[0]
    attributes: dict[str, Any] = dict(op.attributes)
    program = planned(generalize(call), "cpu") if "mask_mod" in dict(op.regions) else None
    table = _arguments.allocate("the layout", op.operands[0].shape[:2], np.dtype("int32"))
    batch.balance(levels, attributes["causal"], attributes["window"], program, table)
    return solved(table, math.prod(levels))


@functools.lru_cache(64)
def planned(call: Call, target: str) -> _native.Planned:
    found = build(call.source(), None, target, PLAN).planned
    assert found is not None
    return found


def depends_on_values(call: Call) -> bool:
    op = call.ops[0]
    return "mask_mod" in dict(op.regions) or any(x.name in _operands.INTEGERS for x in op.operands)


def may_be_balanced(call: Call) -> bool:
    """Whether "auto" has a layout to weigh."""
    if call.order != "auto" or not depends_on_values(call) or math.prod(levels_of(call)) == 1:
        return False
    q, k, *others = call.ops[0].operands
    # Each row would need a copy of a bias or a mask that they share.
    is_shared = any(
        x.name in ("bias", "mask") and x.shape[0] != q.shape[0] and x.shape[2] != 1 for x in others
    )
    sides = {(x.shape[1], x.splits and x.splits[1]) for x in (q, k)}
    return sides == {(q.shape[1], token_axes(call))} and not is_shared


class Choice(NamedTuple):
    call: Call
    # If the call is balanced.
    layout: Layout | None = None
    # With the batch's figures, if they were counted.
    plan: _native.Planned | None = None

    def with_layout(self, arguments: Sequence[Array]) -> list[Array]:
        return [*arguments, *([self.layout.table] if self.layout else [])]


def choose(
    call: Call,
    order: object,
    given: Mapping[str, Array],
    target: str,
    finish: Callable[[Call], Call] = generalize,
    counts: bool = False,
) -> Choice:
    """How to run a forward call, or what `finish` makes of it, on these arrays."""
    weighs = may_be_balanced(call)
    if not (weighs or counts or call.order == "balanced"):
        return Choice(finish(call))
    calls = [call, balanced(call)] if weighs else [call]
    batch, levels, layout = batch_of(call, given), levels_of(call), None
    if call.order == "balanced" and isinstance(order, Layout):
        rows, length = call.ops[0].operands[0].shape[:2]
        table = order.fitted(rows, length, math.prod(levels))
        layout = solved(np.ascontiguousarray(table), order.devices)
    elif calls[-1].order == "balanced":
        layout = solve(call, batch, levels)
    calls = list(map(finish, calls))
    if not (weighs or counts):
        return Choice(calls[0], layout)
    plans = [planned(calls[0], target)]
    try:
        plans += [planned(each, target) for each in calls[1:]]
    except _native.Error:
        # A fetch has room for all the keys, which a memory budget may not allow.
        if call.memory_budget is None:
            raise
    fastest, plan = batch.count(plans, layout.table if layout else None)
    return Choice(calls[fastest], layout if calls[fastest].order == "balanced" else None, plan)
