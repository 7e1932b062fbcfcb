"""Scalar expressions in the IR's ops and types, and their text.

Equal expressions are one object, so they are compared by identity and computed once.
"""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

CASTS = frozenset(
    f"arith.{op}"
    for op in ("extsi", "extui", "trunci", "sitofp", "fptosi", "extf", "truncf", "index_cast")
)
CAPTURED = "attn.captured"


@dataclass(frozen=True, eq=False)
class Expression:
    # An op's text up to its operands, or the name of a value that is given.
    op: str
    type: str
    operands: tuple["Expression", ...]
    # Whether it is an integer that is, or is computed from, a captured one.
    is_data: bool


_live: weakref.WeakValueDictionary[object, Expression] = weakref.WeakValueDictionary()


def expression(op: str, type: str, *operands: Expression) -> Expression:
    is_data = type in ("i32", "i64") and (
        op.startswith(CAPTURED) or any(each.is_data for each in operands)
    )
    return _live.setdefault((op, type, operands), Expression(op, type, operands, is_data))


def constant(number: float, type: str) -> Expression:
    if type not in ("f32", "f64"):
        return expression(f"arith.constant {int(number)}", type)
    # Only bits can spell an infinity.
    with np.errstate(over="ignore"):
        value = np.float32(number) if type == "f32" else np.float64(number)
    bits = int(value.view(f"u{value.itemsize}"))
    return expression(f"arith.constant 0x{bits:08X}", type)


def switch(index: Expression, first: int, cases: Sequence[Expression]) -> Expression:
    """`cases[index - first]`. What the cases have in common is computed once, after choosing."""
    merged: dict[tuple[Expression, ...], Expression] = {}

    def parts(cases: tuple[Expression, ...]) -> list[tuple[Expression, ...]] | None:
        """Each operand's cases, if all are of one op."""
        if len({(case.op, *(each.type for each in case.operands)) for case in cases}) > 1:
            return None
        return list(zip(*(case.operands for case in cases), strict=True))

    def choose(cases: tuple[Expression, ...]) -> Expression:
        result = cases[0]
        for number in range(1, len(cases)):
            if cases[number] is not cases[number - 1]:
                start = constant(first + number, index.type)
                reached = expression("arith.cmpi sge,", "i1", index, start)
                result = expression("arith.select", result.type, reached, cases[number], result)
        return result

    # What follows a table may be deeper than Python's stack.
    pending = [tuple(cases)]
    while pending:
        top = pending[-1]
        operands = parts(top) if len(set(top)) > 1 else None
        if operands is None:
            merged[pending.pop()] = choose(top)
        elif missing := [each for each in operands if each not in merged]:
            pending += missing
        else:
            chosen = (merged[each] for each in operands)
            merged[pending.pop()] = expression(top[0].op, top[0].type, *chosen)
    return merged[tuple(cases)]


def region(arguments: Sequence[Expression], result: Expression, end: str = "attn.yield") -> str:
    return _region(tuple(arguments), result, end)


@functools.lru_cache(256)
def _region(arguments: Sequence[Expression], result: Expression, end: str) -> str:
    names: dict[Expression, str] = {}
    lines = [f"^bb0({', '.join(f'{each.op}: {each.type}' for each in arguments)}):"]
    # A table's chain of selects is deeper than Python's stack.
    pending = [result]
    while pending:
        top = pending[-1]
        if missing := [operand for operand in top.operands if operand not in names]:
            pending += reversed(missing)
        elif top.op.startswith("%"):
            names[pending.pop()] = top.op
        elif pending.pop() not in names:
            names[top] = f"%t{len(lines)}"
            operands = ", ".join(names[operand] for operand in top.operands)
            type = top.operands[-1].type if top.operands else top.type
            if top.op in CASTS:
                type += f" to {top.type}"
            elif top.op.startswith(CAPTURED):
                operands = f"[{operands}]"
                type = f"({', '.join(each.type for each in top.operands)}) -> {top.type}"
            lines.append(f"{names[top]} = {top.op} {operands} : {type}")
    return "\n".join(["{", *lines, f"{end} {names[result]} : {result.type}", "}"])
