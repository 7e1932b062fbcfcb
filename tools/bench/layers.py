"""Cases of products, experts and norms: their inputs, their references, and each side's forms."""

import functools
from typing import Any

import numpy as np
import torch

import meshattn as ma
from bench import sides
from bench.cases import Case
from bench.session import Session
from bench.sides import PYTORCH, Form, Problem, aligned, in_torch, normal, tensor
from harness import peers
from harness.contractions import Einsum, Products
from harness.experts import Moe
from harness.floats import Array
from harness.reference import Verdict, judge, spread_rows

CHECKED_ROWS = 16


def _weight(case: Case, random: np.random.Generator, axis: int, *shape: int) -> tuple[Array, Any]:
    """What the peers are given, and we. Widened, an int8 weight has exactly the same values."""
    if not case.feature.endswith("int8"):
        return (normal(random, case.dtype, *shape, deviation=shape[axis] ** -0.5),) * 2
    values = aligned(random.integers(-127, 128, min(int(np.prod(shape)), 65537), np.int8), shape)
    scales = np.full(np.delete(shape, axis), 2 ** -round(np.log2(73 * shape[axis] ** 0.5)), "f")
    scales[..., ::3] /= 2
    wide = aligned((values * np.expand_dims(scales, axis)).astype(sides.DTYPES[case.dtype]))
    return wide, ma.Quantized(values, scales, axis, wide.dtype)


def _pytorch(case: Case, function: Any, inputs: list[Array]) -> Form:
    given = list(map(tensor, inputs))
    return Form(
        PYTORCH,
        in_torch(function, given[: len(given) - case.grad], given[-1] if case.grad else None),
    )


def _by_onnx(
    session: Session, case: Case, op: str, inputs: list[Array], **options: Any
) -> list[Form]:
    """All but the first input are weights, which both peers may pack beforehand."""
    if case.grad:
        return []
    named = {f"input{i}": x for i, x in enumerate(inputs)}
    model = sides.onnx_model(op, named, list(named)[1:], **options)
    openvino = sides.in_openvino(session, case.dtype, model, inputs[:1])
    return [openvino, *sides.in_onnx_runtime(session, model, named)]


def _traffic(case: Case, *arrays: Any) -> int:
    return sum(x.nbytes for x in ma.tree_leaves(arrays)) * (2 if case.grad else 1)


def product(session: Session, case: Case) -> Problem:
    (m, n, k, t), random = (case.sizes[letter] for letter in "mnkt"), np.random.default_rng(0)
    x, dout = normal(random, case.dtype, m, k), normal(random, case.dtype, m, n)
    stored, ours = _weight(case, random, t, *((n, k) if t else (k, n)))
    weight, rest = stored.T if t else stored, [dout] * case.grad

    def function(x: Any, weight: Any) -> Any:
        return x @ (weight.T if t else weight)

    def check(side: str, results: list[Array]) -> list[Verdict]:
        verdicts = list[Verdict]()
        factors = (x, weight), (dout, weight.T), (dout.T, x) if t else (x.T, dout)
        for (a, b), result in zip(factors, results, strict=case.grad):
            rows, columns = (spread_rows(size, CHECKED_ROWS) for size in result.shape)
            sizes = {"m": len(rows), "n": len(columns), "k": len(b)}
            sample = Products([Einsum("mk,kn->mn", sizes, (case.dtype,) * 3)])
            verdicts += sample.verdicts(
                [a[rows], b[:, columns]], [result[rows][:, columns]]
            ).values()
        return verdicts

    forms = [sides.jitted(session, case, function, x, ours, *rest)]
    for matrix in stored, aligned(stored.T).T:
        forms.append(_pytorch(case, function, [x, matrix, *rest]))
    forms += _by_onnx(session, case, "MatMul", [x, weight])
    return Problem((6 if case.grad else 2) * m * n * k, _traffic(case, x, ours, dout), forms, check)


def experts(session: Session, case: Case) -> Problem:
    (m, n, f, e, k), random = (case.sizes[letter] for letter in "mnfek"), np.random.default_rng(0)
    x, dout = normal(random, case.dtype, 1, m, n), normal(random, case.dtype, 1, m, n)
    router = normal(random, case.dtype, n, e, deviation=n**-0.5)
    pairs = [_weight(case, random, 1, e, *shape) for shape in ((n, f), (n, f), (f, n))]
    (wide, ours), rest = zip(*pairs, strict=True), [dout] * case.grad
    # With a cotangent for these tokens alone, the reference needs no others.
    rows = spread_rows(m, CHECKED_ROWS)
    dout[:, np.setdiff1d(np.arange(m), rows)] = 0
    op = Moe(tokens=len(rows), width=n, hidden=f, experts=e, top_k=k, dtype=case.dtype)
    given = dict(zip(op.inputs, [x[:, rows], router, *wide], strict=True))
    cotangents = [dout[:, rows], np.zeros(())] * case.grad
    exact, plain = (op.evaluate(given, cotangents, rounded) for rounded in (False, True))

    def check(side: str, results: list[Array]) -> list[Verdict]:
        verdicts = []
        for name, result in zip(["out", *op.inputs], results, strict=case.grad):
            at = np.s_[:, :: max(1, exact[name].shape[1] // CHECKED_ROWS)]
            sample = result[:, rows] if name in ("out", "x") else result
            factor = 2 if name == "out" else 3
            verdicts.append(judge(sample[at], exact[name][at], plain[name][at], case.dtype, factor))
        return verdicts

    forms = [
        sides.jitted(session, case, functools.partial(ma.moe, top_k=k), x, router, *ours, *rest)
    ]
    for matrices in wide, [aligned(w.swapaxes(1, 2)).swapaxes(1, 2) for w in wide]:
        loop = functools.partial(peers.expert_loop, top_k=k)
        forms.append(_pytorch(case, loop, [x, router, *matrices, *rest]))
    used = len(np.unique(op.route(x, router)[0])) / e
    traffic = _traffic(case, x, dout) + used * _traffic(case, *ours)
    return Problem((18 if case.grad else 6) * m * k * n * f, traffic, forms, check)


def norm(session: Session, case: Case) -> Problem:
    (m, n), random = (case.sizes[letter] for letter in "mn"), np.random.default_rng(0)
    name, op, count = (
        ("rms_norm", "RMS", 1) if "rms" in case.feature else ("layer_norm", "Layer", 2)
    )
    shapes = [(m, n), *[(n,)] * count, *[(m, n)] * case.grad]
    inputs = [normal(random, case.dtype, *shape) for shape in shapes]

    def function(x: Any, *weights: Any) -> Any:
        return getattr(torch.nn.functional, name)(x, (n,), *weights, eps=1e-5)

    def by_formula(x: Any, scale: Any, bias: Any = None) -> Any:
        centered = x if bias is None else x - x.mean(-1, keepdim=True)
        scaled = centered * (centered.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * scale
        return scaled if bias is None else scaled + bias

    exact, plain = (
        [x.detach().double().numpy() for x in _pytorch(case, by_formula, given).call()]
        for given in ([x.astype(np.float64) for x in inputs], inputs)
    )

    def check(side: str, results: list[Array]) -> list[Verdict]:
        rows, verdicts = spread_rows(m, CHECKED_ROWS), []
        for number, found in enumerate(zip(results, exact, plain, strict=True)):
            a, b, c = (x[rows] if x.ndim > 1 else x for x in found)
            verdicts.append(judge(a, b, c, case.dtype, factor=3 if number else 2))
        return verdicts

    forms = [sides.jitted(session, case, functools.partial(getattr(ma, name), eps=1e-5), *inputs)]
    forms.append(_pytorch(case, function, inputs))
    forms += _by_onnx(session, case, f"{op}Normalization", inputs, epsilon=1e-5)
    return Problem(0, _traffic(case, inputs[0], inputs[0]), forms, check)
