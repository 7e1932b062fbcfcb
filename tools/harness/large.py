"""Programs of any size, each large in one way, for tests and timings of the compiler.

A model is a function of a size `n` and of arrays, which runs on NumPy's, PyTorch's and our tensors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.floats import Array

SHAPE = (4, 6)
TYPE = "tensor<4x6xf32>"


def chain(library: Any, n: int, xs: Sequence[Any]) -> Any:
    """No two stretches are alike, so none shares its kernel."""
    x = xs[0]
    for step in range(n // 2):
        x = x * (1 + (-1) ** step / 1024) + step / n**2
    return x


def curved_chain(library: Any, n: int, xs: Sequence[Any]) -> Any:
    """Its gradient needs every step's value."""
    x = xs[0]
    for _ in range(n // 4):
        x = x + x / (x * x + n)
    return x


def stack(library: Any, n: int, xs: Sequence[Any]) -> Any:
    return library.stack(list(xs))


def concatenation(library: Any, n: int, xs: Sequence[Any]) -> Any:
    return library.concatenate(list(xs), 1)


def pieces(library: Any, n: int, xs: Sequence[Any]) -> Any:
    whole = library.concatenate([xs[0]] * n)
    return [whole[start : start + SHAPE[0]] * 2 for start in range(0, n * SHAPE[0], SHAPE[0])]


def windows(library: Any, n: int, xs: Sequence[Any]) -> Any:
    """They overlap, so each one's gradient starts from the same zeros."""
    whole = library.concatenate([xs[0]] * (n // SHAPE[0] + 2))
    return [whole[start : start + SHAPE[0]] * 2 for start in range(n)]


def terms(library: Any, n: int, xs: Sequence[Any]) -> Any:
    return sum(xs[1:], xs[0])


def ports(library: Any, n: int, xs: Sequence[Any]) -> Any:
    return [x * x for x in xs]


def layers(library: Any, n: int, xs: Sequence[Any]) -> Any:
    """Every layer's result lives until the end."""
    results = [xs[0]]
    for _ in range(n):
        results.append(results[-1] + library.tanh(results[-1] @ xs[0].T) @ xs[0] / n)
    return sum(results[::-1]) / n


def reshapes(library: Any, n: int, xs: Sequence[Any]) -> Any:
    x = xs[0]
    for _ in range(n // 3):
        x = x.reshape(3, 8).reshape(2, 2, 6).reshape(6, 4)
    return x


def views(library: Any, n: int, xs: Sequence[Any]) -> Any:
    x = xs[0]
    for _ in range(n // 2 + 1):
        x = library.flip(x, (0,)).T
    return x


@dataclass(frozen=True)
class Model:
    function: Callable[[Any, int, Sequence[Any]], Any]
    # Whether it takes `n` arrays, and not one.
    is_wide: bool = False

    def arguments(self, n: int) -> list[Array]:
        count = n if self.is_wide else 1
        return list(np.random.default_rng(0).standard_normal((count, *SHAPE), np.float32))

    def loss(self, library: Any, n: int, xs: Sequence[Any]) -> Any:
        result = self.function(library, n, xs)
        return sum(library.sin(x).sum() for x in (result if isinstance(result, list) else [result]))


MODELS = {
    "chain": Model(chain),
    "curved chain": Model(curved_chain),
    "stack": Model(stack, is_wide=True),
    "concatenation": Model(concatenation, is_wide=True),
    "pieces": Model(pieces),
    "windows": Model(windows),
    "terms": Model(terms, is_wide=True),
    "ports": Model(ports, is_wide=True),
    "layers": Model(layers),
    "reshapes": Model(reshapes),
    "views": Model(views),
}


def _main(arguments: Sequence[str], lines: Sequence[str]) -> str:
    ports = ", ".join(f"{name}: {TYPE}" for name in arguments)
    head = f"func.func @main({ports}) -> {TYPE} {{"
    return "\n".join([head, *lines, f"return %y : {TYPE}", "}"])


def _generic(inputs: Sequence[str], body: Sequence[str]) -> list[str]:
    maps = ", ".join(["affine_map<(i, j) -> (i, j)>"] * (len(inputs) + 1))
    elements = "".join(f"%e{number}: f32, " for number in range(len(inputs)))
    loops = '["parallel", "parallel"]'
    return [
        f"%empty = tensor.empty() : {TYPE}",
        f"%y = linalg.generic {{indexing_maps = [{maps}], iterator_types = {loops}}}",
        f"ins({', '.join(inputs)} : {', '.join([TYPE] * len(inputs))}) outs(%empty : {TYPE}) {{",
        f"^bb0({elements}%unused: f32):",
        *body,
        f"}} -> {TYPE}",
    ]


def long_body(n: int) -> str:
    """One linalg op that gives `x * (n // 2 + 1) + column * (n // 2)`, a step at a time."""
    body = ["%j = linalg.index 1 : index", "%i0 = arith.constant 0 : index"]
    body += ["%v0 = arith.negf %e0 : f32"]
    for step in range(n // 2):
        body += [f"%v{step + 1} = arith.subf %v{step}, %e0 : f32"]
        body += [f"%i{step + 1} = arith.addi %i{step}, %j : index"]
    body += [
        f"%whole = arith.index_cast %i{n // 2} : index to i32",
        "%real = arith.sitofp %whole : i32 to f32",
        f"%sum = arith.subf %real, %v{n // 2} : f32",
        "linalg.yield %sum : f32",
    ]
    return _main(["%x"], _generic(["%x"], body))


def wide_body(n: int) -> str:
    """One linalg op that adds up `n` arguments."""
    names = [f"%x{number}" for number in range(n)]
    body = ["%v0 = arith.constant 0.0 : f32"]
    body += [f"%v{step + 1} = arith.addf %v{step}, %e{step} : f32" for step in range(n)]
    return _main(names, _generic(names, [*body, f"linalg.yield %v{n} : f32"]))


def index_chain(n: int) -> str:
    """`x + n`, where `n` is counted outside the linalg op."""
    lines = ["%one = arith.constant 1 : index", "%i0 = arith.constant 0 : index"]
    lines += [f"%i{step + 1} = arith.addi %i{step}, %one : index" for step in range(n)]
    body = [
        f"%whole = arith.index_cast %i{n} : index to i32",
        "%real = arith.sitofp %whole : i32 to f32",
        "%sum = arith.addf %e0, %real : f32",
        "linalg.yield %sum : f32",
    ]
    return _main(["%x"], lines + _generic(["%x"], body))


def scalar_chain(n: int) -> str:
    """`x + n * (n + 1) / 2`, by adding each value of a chain of scalars."""
    lines = ["%one = arith.constant 1.0 : f32", "%s0 = arith.constant 0.0 : f32"]
    for step in range(n):
        total = "%y" if step == n - 1 else f"%x{step + 1}"
        lines += [
            f"%s{step + 1} = arith.addf %s{step}, %one : f32",
            f"%t{step} = tensor.splat %s{step + 1} : {TYPE}",
            f"{total} = arith.addf %x{step}, %t{step} : {TYPE}",
        ]
    return _main(["%x0"], lines)


TEXTS = {
    "long body": long_body,
    "wide body": wide_body,
    "index chain": index_chain,
    "scalar chain": scalar_chain,
}
