"""Scalar expressions in the IR's ops and types, and their text.

Equal expressions are one object, so they are compared by identity and computed once.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

CASTS = frozenset(
    f"arith.{op}"
    for op in ("extsi", "extui", "trunci", "sitofp", "fptosi", "extf", "truncf", "index_cast")
)


@dataclass(frozen=True, eq=False)
class Expression:
    # An op's text up to its operands, or a region argument's name.
    op: str
    type: str
    operands: tuple["Expression", ...]


_live: weakref.WeakValueDictionary[object, Expression] = weakref.WeakValueDictionary()


def expression(op: str, type: str, *operands: Expression) -> Expression:
    return _live.setdefault((op, type, operands), Expression(op, type, operands))


def constant(number: float, type: str) -> Expression:
    if type != "f32":
        return expression(f"arith.constant {int(number)}", type)
    # Only bits can spell an infinity.
    with np.errstate(over="ignore"):
        bits = int(np.float32(number).view(np.uint32))
    return expression(f"arith.constant 0x{bits:08X}", type)


def switch(index: Expression, first: int, cases: Sequence[Expression]) -> Expression:
    """`cases[index - first]`. What the cases have in common is computed once, after choosing."""
    merged: dict[tuple[Expression, ...], Expression] = {}

    def merge(cases: tuple[Expression, ...]) -> Expression:
        if len(set(cases)) == 1:
            return cases[0]
        if cases in merged:
            return merged[cases]
        result = cases[0]
        if len({(case.op, *(each.type for each in case.operands)) for case in cases}) == 1:
            operands = zip(*(case.operands for case in cases), strict=True)
            result = expression(result.op, result.type, *map(merge, operands))
        else:
            for number in range(1, len(cases)):
                if cases[number] is not cases[number - 1]:
                    start = constant(first + number, index.type)
                    reached = expression("arith.cmpi sge,", "i1", index, start)
                    result = expression("arith.select", result.type, reached, cases[number], result)
        merged[cases] = result
        return result

    return merge(tuple(cases))


def region(arguments: Sequence[Expression], result: Expression, end: str = "attn.yield") -> str:
    names = {argument: argument.op for argument in arguments}
    lines = [f"^bb0({', '.join(f'{each.op}: {each.type}' for each in arguments)}):"]
    # A table's chain of selects is deeper than Python's stack.
    pending = [result]
    while pending:
        top = pending[-1]
        if missing := [operand for operand in top.operands if operand not in names]:
            pending += reversed(missing)
        elif pending.pop() not in names:
            names[top] = f"%t{len(lines)}"
            operands = ", ".join(names[operand] for operand in top.operands)
            type = top.operands[-1].type if top.operands else top.type
            if top.op in CASTS:
                type += f" to {top.type}"
            lines.append(f"{names[top]} = {top.op} {operands} : {type}")
    return "\n".join(["{", *lines, f"{end} {names[result]} : {result.type}", "}"])
