"""Programs of maps, reductions, insertions and lookups, with NumPy as their reference.

Their inputs are small integers, so every order of a sum gives the same result, exactly.
"""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.floats import EPSILON, Array, round_to
from harness.reference import Verdict, judge
from harness.sizes import Resize, evaluate, filled, tensor_type, varying

_HELD_AS = {"i1": np.bool_, "i8": np.int8, "i32": np.int32, "i64": np.int64}
# For each reduction, its op and identity on floats, and on integers.
_COMBINERS = {
    "sum": (("addf", "0.0"), ("addi", "0")),
    "product": (("mulf", "1.0"), ("muli", "1")),
    "max": (("maxnumf", "-1000.0"), ("maxsi", "-128")),
    "any": (("", ""), ("ori", "false")),
}


def _element(tensor: str) -> str:
    return tensor.rpartition("x")[2]


def _dimensions(tensor: str) -> list[str]:
    return tensor.split("x")[:-1]


def _shape(tensor: str, resize: Resize = int) -> tuple[int, ...]:
    return tuple(evaluate(size, resize) for size in _dimensions(tensor))


def _type(tensor: str) -> str:
    return tensor_type(_element(tensor), _dimensions(tensor))


def _held(element: str, values: Any) -> Array:
    for dtype in EPSILON:
        if dtype == element:
            return round_to(dtype, np.asarray(values))
    return np.asarray(values).astype(_HELD_AS[element])


@dataclass(frozen=True)
class Case:
    """Ops that make `%r` of `%a`, `%b`, ... Types are written as "3x4xf32", and `!a` is `%a`'s."""

    name: str
    inputs: Sequence[str]
    result: str
    text: str
    expected: Callable[..., Any]

    def function(self, name: str) -> str:
        types = dict(zip("abcdefgh", self.inputs, strict=False))
        arguments = ", ".join(f"%{letter}: !{letter}" for letter in types)
        text = f"func.func private @{name}({arguments}) -> !r {{\n{self.text}\nreturn %r : !r\n}}"
        types["r"] = self.result
        return re.sub(r"!(\w)\b", lambda match: _type(types[match[1]]), text)


def nest(
    name: str,
    loops: str,
    inputs: Sequence[tuple[str, str]],
    result: str,
    term: str,
    expected: Callable[..., Any],
    combiner: str = "sum",
) -> Case:
    """A `linalg.generic` whose `term` makes `%t` of `%x`, `%y` and `%z`, or is "" for `%x`.

    Each input is its type and its indices. The result has the first of the one-letter loops.
    """
    rank, element = len(_shape(result)), _element(result)
    maps = [*(indices for _, indices in inputs), ", ".join(loops[:rank])]
    kinds = ['"parallel"'] * rank + ['"reduction"'] * (len(loops) - rank)
    elements = [f"%{x}: {_element(tensor)}" for x, (tensor, _) in zip("xyz", inputs, strict=False)]
    letters = "abc"[: len(inputs)]
    operands = f"{', '.join(f'%{x}' for x in letters)} : {', '.join(f'!{x}' for x in letters)}"
    initial, value = None, "%t" if term else "%x"
    if rank < len(loops):
        op, initial = _COMBINERS[combiner][element in _HELD_AS]
        term, value = f"{term} %next = arith.{op} %sofar, {value} : {element}", "%next"
    text = f"""{filled("start", element, _dimensions(result), initial)}
%r = linalg.generic {{
    indexing_maps = [{", ".join(f"affine_map<({', '.join(loops)}) -> ({m})>" for m in maps)}],
    iterator_types = [{", ".join(kinds)}]}} {f"ins({operands})" * bool(inputs)} outs(%start : !r) {{
^bb0({", ".join([*elements, f"%sofar: {element}"])}):
  {term}
  linalg.yield {value} : {element}
}} -> !r"""
    return Case(name, [tensor for tensor, _ in inputs], result, text, expected)


def varying_nest(
    name: str, loops: str, inputs: Sequence[tuple[str, str]], result: str, *rest: Any
) -> Case:
    """The same, with a run-time size for each loop that runs forwards through all of an input."""
    tensors = [*inputs, (result, ", ".join(loops[: len(_shape(result))]))]
    # Each index that has one loop and runs forwards, as its step, its loop and its start.
    simple = re.compile(r"(?:(\d+) \* )?([a-z])(?: \+ (\d+))?")
    typical: dict[str, int] = {}
    for tensor, indices in inputs:
        for size, index in zip(_shape(tensor), indices.split(", "), strict=False):
            if (match := simple.fullmatch(index)) and match[0] in (match[2], f"1 * {match[2]} + 0"):
                typical[match[2]] = size
    for index in (index for _, indices in inputs for index in indices.split(", ")):
        if not simple.fullmatch(index):
            typical = {loop: size for loop, size in typical.items() if loop not in index}

    def resized(tensor: str, indices: str) -> str:
        dimensions = _dimensions(tensor)
        for dim, index in zip(range(len(dimensions)), indices.split(", "), strict=False):
            if (match := simple.fullmatch(index)) and (turns := typical.get(match[2])) is not None:
                step = int(match[1] or 1)
                dimensions[dim] = varying(
                    match[2], turns, step, int(dimensions[dim]) - step * turns
                )
        return "x".join([*dimensions, _element(tensor)])

    *inputs, (result, _) = [(resized(*tensor), tensor[1]) for tensor in tensors]
    return nest(name, loops, inputs, result, *rest)


@dataclass(frozen=True)
class Cases:
    """A program for one device, with a result for each case."""

    cases: Sequence[Case]
    resize: Resize = int

    @property
    def result_count(self) -> int:
        return len(self.cases)

    def __str__(self) -> str:
        arguments: list[str] = []
        calls, results = [], [_type(case.result) for case in self.cases]
        for i, case in enumerate(self.cases):
            types = list(map(_type, case.inputs))
            names = [f"%in{len(arguments) + n}" for n in range(len(types))]
            arguments += map(": ".join, zip(names, types, strict=True))
            signature = f"({', '.join(types)}) -> {results[i]}"
            calls.append(f"  %{i} = call @case{i}({', '.join(names)}) : {signature}")
        lines = [
            *(case.function(f"case{i}") for i, case in enumerate(self.cases)),
            f"func.func @main({', '.join(arguments)}) -> ({', '.join(results)}) {{",
            *calls,
            f"  return {', '.join(f'%{i}' for i in range(len(calls)))} : {', '.join(results)}",
            "}\n",
        ]
        return "\n".join(lines)

    def random_inputs(self, seed: int = 0) -> list[Array]:
        """From -9 to 99, or for booleans rarely true."""
        random = np.random.default_rng(seed)
        inputs = []
        for tensor in (tensor for case in self.cases for tensor in case.inputs):
            values = random.integers(-9, 100, _shape(tensor, self.resize))
            inputs.append(_held(_element(tensor), values > 95 if tensor.endswith("i1") else values))
        return inputs

    def verdicts(self, inputs: Sequence[Array], results: Sequence[Array]) -> dict[str, Verdict]:
        verdicts, rest = {}, iter(inputs)
        for case, result in zip(self.cases, results, strict=True):
            exact = _held(_element(case.result), case.expected(*(next(rest) for _ in case.inputs)))
            if exact.dtype != np.float32:
                result, exact = np.where(result == exact, 0.0, 1.0), np.zeros(exact.shape)
            is_due = np.isnan(exact) & np.isnan(result)
            result, exact = np.where(is_due, 0, result), np.where(is_due, 0, exact)
            verdicts[case.name] = Verdict(judge(result, exact, exact, "f32").error, tolerance=0)
        return verdicts


def maps(nest: Callable[..., Case] = nest) -> list[Case]:
    def difference(
        name: str,
        loops: str,
        a: tuple[str, str],
        b: tuple[str, str],
        result: str,
        expected: Callable[..., Any],
    ) -> Case:
        element = _element(result)
        term = f"%t = arith.sub{'i' if element in _HELD_AS else 'f'} %x, %y : {element}"
        return nest(name, loops, [a, b], result, term, expected)

    def moved(
        name: str, loops: str, a: tuple[str, str], result: str, how: Callable[..., Any]
    ) -> Case:
        return nest(name, loops, [a], result, "", how)

    counted = """%i = linalg.index 0 : index %j = linalg.index 1 : index
      %row = arith.constant 1000 : index %first = arith.muli %i, %row : index
      %n = arith.addi %first, %j : index %t = arith.index_cast %n : index to i32"""
    chosen = """%more = arith.cmpf ogt, %y, %z : bf16 %t = arith.xori %x, %more : i1"""
    return [
        difference("many tasks", "i", ("40003xf32", "i"), ("f32", ""), "40003xf32", np.subtract),
        difference("rank 0", "", ("f16", ""), ("f16", ""), "f16", np.subtract),
        difference("empty", "ij", ("0x5xf32", "i, j"), ("5xf32", "j"), "0x5xf32", np.subtract),
        *(
            difference(
                f"bias of {n}x{t}",
                "ij",
                (f"9x{n}x{t}", "i, j"),
                (f"{n}x{t}", "j"),
                f"9x{n}x{t}",
                np.subtract,
            )
            for n, t in [(44, "f16"), (37, "bf16"), (36, "i8"), (20, "i64")]
        ),
        difference(
            "short rows",
            "ij",
            ("300x2xi32", "i, j"),
            ("300xi32", "i"),
            "300x2xi32",
            lambda a, b: a - b[:, None],
        ),
        moved(
            "tiled transpose",
            "bij",
            ("2x96x64xf32", "b, j, i"),
            "2x64x96xf32",
            lambda a: a.swapaxes(1, 2),
        ),
        moved("ragged transpose", "ij", ("37x21xbf16", "j, i"), "21x37xbf16", np.transpose),
        moved("unaligned slice", "ij", ("5x64xf32", "i, j + 3"), "5x32xf32", lambda a: a[:, 3:35]),
        moved("reversal", "i", ("80xi8", "79 - 2 * i"), "40xi8", lambda a: a[::-2]),
        nest(
            "counters",
            "ij",
            [],
            "7x36xi32",
            counted,
            lambda: np.add.outer(1000 * np.arange(7), np.arange(36)),
        ),
        *(
            nest(
                f"{n} booleans",
                "i",
                [(f"{n}xi1", "i"), *[(f"{n}xbf16", "i")] * 2],
                f"{n}xi1",
                chosen,
                lambda a, b, c: a ^ (b > c),
            )
            for n in (100, 101)
        ),
    ]


def _less_row_sums(tensor: str) -> Case:
    """A sum and a map over the same rows, as in a norm."""
    sums = f"{_dimensions(tensor)[0]}x{_element(tensor)}"
    first = nest("", "ij", [(tensor, "i, j")], sums, "", np.sum).text
    term = f"%t = arith.subf %x, %y : {_element(tensor)}"
    then = nest("", "ij", [(tensor, "i, j"), (sums, "i")], tensor, term, np.subtract).text
    first = first.replace("%r ", "%b ").replace("%start", "%zeros").replace("!r", "!b")
    text = f"{first}\n{then}".replace("!b", _type(sums))
    return Case(
        f"{tensor} less sums", [tensor], tensor, text, lambda a: a - a.sum(1, keepdims=True)
    )


def reductions(nest: Callable[..., Case] = nest) -> list[Case]:
    def reduced(tensor: str, axes: tuple[int, ...], combiner: str = "sum") -> Case:
        shape = _shape(tensor)
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        result = "x".join([*(str(shape[axis]) for axis in kept), _element(tensor)])
        least = -128 if _element(tensor) in _HELD_AS else -1000
        greatest = functools.partial(np.max, initial=least)
        reduce: Any = {"sum": np.sum, "product": np.prod, "max": greatest, "any": np.any}[combiner]
        return nest(
            f"{combiner} of {tensor} over {axes}",
            "".join("ijkl"[axis] for axis in (*kept, *axes)),
            [(tensor, ", ".join("ijkl"[: len(shape)]))],
            result,
            "",
            lambda a: reduce(a.astype(np.int64), axes),
            combiner,
        )

    place = """%j = linalg.index 1 : index %n = arith.index_cast %j : index to i32
      %t = arith.muli %x, %n : i32"""
    return [
        reduced("70x260xf32", (1,)),
        _less_row_sums("70x260xf32"),
        reduced("9x77xbf16", (1,)),
        reduced("37x1100xf32", (0,)),
        reduced("5x1xf32", (1,)),
        reduced("5x0xf32", (1,)),
        # In parts, of which the last is short.
        reduced("20001xf32", (0,)),
        reduced("3x9004xf16", (1,), "max"),
        reduced("301x50xbf16", (0,)),
        reduced("9001x3xi32", (0,)),
        reduced("3x5x4100xf32", (0, 2)),
        reduced("20x3x30x16xf32", (0, 2)),
        reduced("6x130xi8", (1,), "max"),
        reduced("6x64xi1", (1,), "any"),
        reduced("21x40xi1", (0,), "any"),
        reduced("40x16xi64", (1,), "product"),
        nest(
            "counted",
            "ij",
            [("3x9001xi32", "i, j")],
            "3xi32",
            place,
            lambda a: a @ np.arange(a.shape[1]),
        ),
        nest(
            "windows",
            "ij",
            [("60xf32", "i + j"), ("7xf32", "j")],
            "54xf32",
            "%t = arith.mulf %x, %y : f32",
            np.correlate,
        ),
    ]


def tables() -> list[Case]:
    def one_hot(ids: Array, rows: int) -> Array:
        return np.where(ids[..., None] == np.arange(rows), 1.0, 0.0)

    def lookups(table: str, ids: str) -> list[Case]:
        count = _shape(table)[0]
        rows = ids.removesuffix(_element(ids)) + table.partition("x")[2]
        return [
            Case(
                f"rows of {table}",
                [table, ids],
                rows,
                "%r = attn.embed %a, %b : !a, !b -> !r",
                lambda a, b: np.tensordot(
                    np.where(b[..., None] < count, one_hot(b, count), np.nan), a, 1
                ),
            ),
            Case(
                f"sums for {table}",
                [rows, ids],
                table,
                "%r = attn.embed_grad %a, %b : !a, !b -> !r",
                lambda a, b: np.tensordot(one_hot(b, count), a, (range(b.ndim), range(b.ndim))),
            ),
        ]

    def constant(tensor: str, values: Array) -> Case:
        text = f"%r = arith.constant dense<{str(values.tolist()).lower()}> : !r"
        return Case(f"constant {tensor}", [], tensor, text, lambda: values)

    def inserted(a: Array, b: Array) -> Array:
        b = b.copy()
        b[1:4, 2:42:2] = a
        return b

    insertion = "%r = tensor.insert_slice %a into %b[1, 2] [3, 20] [1, 2] : !a into !b"
    halves = """%minus = arith.negf %a : !a
      %r = tensor.concat dim(1) %minus, %b : (!a, !b) -> !r"""
    return [
        *lookups("90x300xf32", "2x75xi32"),
        *lookups("70x3xbf16", "41xi64"),
        *lookups("5xf16", "0xi32"),
        constant("3x8xf32", np.arange(24.0).reshape(3, 8) % 11 * (np.arange(8) < 6)),
        constant("5xbf16", np.array([1.5, -2, 0, 7, 0])),
        constant("11xi1", np.arange(11) % 3 == 0),
        constant("9xi64", np.full(9, 2**40)),
        Case("strided insertion", ["3x20xf16", "5x50xf16"], "5x50xf16", insertion, inserted),
        Case(
            "halves", ["6x20xf32", "6x12xf32"], "6x32xf32", halves, lambda a, b: np.hstack([-a, b])
        ),
    ]
