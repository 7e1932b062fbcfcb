"""Each op that a score function may use, against NumPy.

A row with one key has its score as its log-sum-exp, which shows the function's result. The head
picks the op. Its first operand varies with the query, and its second with the batch row. The
gradient of that log-sum-exp by the bias likewise shows the function's derivative.
"""

import numpy as np
import pytest

from harness.functions import Function
from harness.program import Attention, Program

GREATEST = np.finfo(np.float32).max
SPECIAL = [0, 1, -1, 2, -2, 0.5, -2.5, 3, 8, 1e-40, 3e38, -3e38, np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, 3, -3, 7, -7, 31, 32, 40, 1000, 2**30, -(2**30)]


def literal(value):
    return f"0x{np.float32(value).view(np.uint32):08X}"


def evaluate(machine, cases, setup, firsts, rows, *options, grad=False):
    """Returns [row, case, first]. Each case is IR that defines %r from what `setup` does."""
    lines = ["^bb0(%x: f32, %b: i32, %h: i32, %pq: i32, %pk: i32):", *setup]
    picked = "%x"
    for i, case in enumerate(cases):
        lines += [
            case.replace("%r", f"%r{i}").replace("%t", f"%t{i}"),
            f"%c{i} = arith.constant {i} : i32",
            f"%is{i} = arith.cmpi eq, %h, %c{i} : i32",
            f"%p{i} = arith.select %is{i}, %r{i}, {picked} : f32",
        ]
        picked = f"%p{i}"
    lines += [
        f"%greatest = arith.constant {literal(GREATEST)} : f32",
        f"%finite = arith.minimumf {picked}, %greatest : f32",
        "attn.yield %finite : f32",
    ]
    op = Attention(
        batch=len(rows),
        heads=len(cases),
        queries=len(firsts),
        keys=1,
        head_size=4,
        positions=True,
        bias="bhq",
        score_mod=Function("\n".join(lines), evaluate=None),
    )
    given = {name: np.zeros(op.shape(name), np.float32) for name in op.inputs}
    given["q_positions"] = given["q_positions"].astype(np.int32)
    given["kv_positions"] = np.int32(rows)[:, None]
    given["bias" if firsts.dtype == np.float32 else "q_positions"] += firsts.reshape(
        (-1, 1) if firsts.dtype == np.float32 else -1
    )
    program, inputs = Program([op], grad=grad), list(given.values())
    if grad:
        inputs += [np.zeros(op.shape("out"), np.float32), np.ones(op.shape("lse"), np.float32)]
    artifact = machine.compile(str(program), *program.compile_options, *options)
    results = program.named(machine.run(artifact, inputs, program.result_count).results)
    return results["dbias0"][..., 0] if grad else results["lse0"]


def check(cases, results, x, y, ulps):
    with np.errstate(all="ignore"):
        for (case, reference), actual in zip(cases.items(), results.swapaxes(0, 1), strict=True):
            exact = np.broadcast_to(reference(x, y), actual.shape).astype(np.float32)
            # The softmax flushes nothing, but sin and cos have an absolute error at their zeros.
            floor = 2e-7 if "sin" in case or "cos" in case else 2e-45
            np.testing.assert_allclose(
                actual, np.minimum(exact, GREATEST), ulps * 2.0**-23, floor, err_msg=case
            )


def via_integer(kind, bits):
    def reference(x, _):
        limit = np.float32(2.0 ** (bits - 1))
        return np.trunc(np.clip(np.nan_to_num(x), -limit, np.nextafter(limit, np.float32(0))))

    return {f"%t = arith.fptosi %x : f32 to {kind} %r = arith.sitofp %t : {kind} to f32": reference}


def unary(name, reference):
    return {f"%r = {name} %x : f32": lambda x, _: reference(x)}


def binary(name, reference):
    return {f"%r = {name} %x, %y : f32": reference}


EXACT = {
    **unary("arith.negf", np.negative),
    **unary("math.absf", np.abs),
    **unary("math.floor", np.floor),
    **unary("math.ceil", np.ceil),
    **unary("math.sqrt", np.sqrt),
    **binary("arith.addf", np.add),
    **binary("arith.subf", np.subtract),
    **binary("arith.mulf", np.multiply),
    **binary("arith.divf", np.divide),
    **binary("arith.minimumf", np.minimum),
    **binary("arith.maximumf", np.maximum),
    **binary("arith.minnumf", np.fmin),
    **binary("arith.maxnumf", np.fmax),
    "%t = arith.cmpf ult, %x, %y : f32 %r = arith.uitofp %t : i1 to f32": lambda x, y: ~(x >= y),
    **via_integer("i32", 32),
    **via_integer("i64", 64),
}
ROUNDED = {
    **unary("math.exp", np.exp),
    **unary("math.exp2", np.exp2),
    **unary("math.log", np.log),
    **unary("math.log2", np.log2),
    **unary("math.tanh", np.tanh),
    **unary("math.rsqrt", lambda x: 1 / np.sqrt(x)),
    **unary("math.sin", np.sin),
    **unary("math.cos", np.cos),
    **binary("math.powf", np.power),
}


def check_floats(machine, cases, ulps, *options):
    random = np.random.default_rng(0)
    spread = random.choice([-1, 1], 128) * np.exp2(random.uniform(-30, 30, 128))
    x = np.float32([*SPECIAL, *spread, *random.normal(0, 1, 64), *random.normal(0, 50, 49)])
    y = np.float32([0, 2, -3, 0.5, 17.3, np.inf, np.nan])
    setup = ["%y0 = arith.constant 0.0 : f32"]
    for i, value in enumerate(y):
        setup += [
            f"%value{i} = arith.constant {literal(value)} : f32",
            f"%row{i} = arith.constant {i} : i32",
            f"%at{i} = arith.cmpi eq, %b, %row{i} : i32",
            f"%y{i + 1 if i + 1 < len(y) else ''} = arith.select %at{i}, %value{i}, %y{i} : f32",
        ]
    results = evaluate(machine, cases, setup, x, range(len(y)), *options)
    check(cases, results, np.float64(x), np.float64(y)[:, None], ulps)


@pytest.mark.parametrize(("cases", "ulps"), [(EXACT, 0), (ROUNDED, 2)], ids=["exact", "rounded"])
def test_float_ops(machine, cases, ulps):
    check_floats(machine, cases, ulps)


def test_float_ops_need_no_extension(cpu):
    check_floats(cpu, EXACT | ROUNDED, 2, "--cpu=x86-64")


def test_derivatives(machine):
    """Each head also computes, and does not take, every other case, whose slope is often NaN."""
    cases = EXACT | ROUNDED
    cases |= {
        f"%r = {op} %y, %x : f32": lambda x, y, f=cases[f"%r = {op} %x, %y : f32"]: f(y, x)
        for op in ("arith.subf", "arith.divf", "arith.maximumf", "math.powf")
    }
    x, y, step = np.float32([-4.3, -0.61, 0.13, 0.83, 1.4, 3.7, 20.2]), 2.5, 1e-6
    setup = [f"%y = arith.constant {y} : f32"]
    slopes = evaluate(machine, cases, setup, x, [0], grad=True)[0]
    with np.errstate(invalid="ignore"):
        for (case, f), actual in zip(cases.items(), slopes, strict=True):
            above, below = (np.float64(f(np.float64(x) + by, y)) for by in (step, -step))
            expected = (above - below) / (2 * step)
            defined = np.isfinite(expected)
            assert defined.sum() >= 5
            np.testing.assert_allclose(actual[defined], expected[defined], 1e-6, 2e-7, err_msg=case)


def truncated(x, y):
    return np.where(np.fmod(x, y) == np.mod(x, y), x // y, x // y + 1)


@pytest.mark.parametrize("kind", ["i32", "i64"])
def test_integer_ops(machine, kind):
    references = {
        "arith.addi %i, %j": np.add,
        "arith.subi %i, %j": np.subtract,
        "arith.muli %i, %j": np.multiply,
        "arith.divsi %i, %j": truncated,
        "arith.floordivsi %i, %j": np.floor_divide,
        "arith.remsi %i, %j": np.fmod,
        "arith.minsi %i, %j": np.minimum,
        "arith.maxsi %i, %j": np.maximum,
        "arith.andi %i, %j": np.bitwise_and,
        "arith.ori %i, %j": np.bitwise_or,
        "arith.xori %i, %j": np.bitwise_xor,
        "arith.shli %i, %j": np.left_shift,
        "arith.shrsi %i, %j": np.right_shift,
        "math.absi %i": lambda x, _: np.abs(x),
    }
    cases = {
        f"%t = {op} : {kind} %r = arith.sitofp %t : {kind} to f32": reference
        for op, reference in references.items()
    }
    # The factor takes the least position to the least integer.
    dtype, factor = (np.int32, 2) if kind == "i32" else (np.int64, 2**33)
    setup = [
        f"%factor = arith.constant {factor} : {kind}",
        "%wide = arith.extui %pq : i32 to i64",
        "%same = arith.trunci %wide : i64 to i32",
        "%i = arith.muli %same, %factor : i32 %j = arith.maxsi %pk, %pk : i32"
        if kind == "i32"
        else "%long = arith.extsi %same : i32 to i64 %i = arith.muli %long, %factor : i64 "
        "%j = arith.extsi %pk : i32 to i64",
    ]
    results = evaluate(machine, cases, setup, np.int32(INTEGERS), INTEGERS)
    check(cases, results, dtype(INTEGERS) * dtype(factor), dtype(INTEGERS)[:, None], 0)
