"""The small kernels of the backward pass, each launched alone, against NumPy."""

from dataclasses import dataclass

import numpy as np
import pytest

from harness.floats import EPSILON, random_normal, round_to


@dataclass
class Launch:
    # A kernel's op without its dialect and its name.
    declaration: str
    # Each input is its type and its values, and the output its name, type and shape.
    inputs: dict
    output: tuple
    scalars: dict


def tensor(dtype, shape):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{dtype}>"


def run(machine, launches, *options):
    """Returns the output of each launch."""
    kernels, parameters, arrays, lines, results = {}, [], [], [], []
    for i, launch in enumerate(launches):
        kernel = kernels.setdefault(launch.declaration, f"@kernel{i}")
        given = []
        for name, (dtype, values) in launch.inputs.items():
            parameters.append(f"%{name}_{i} : {tensor(dtype, values.shape)}")
            given.append(f"{name} = {parameters[-1]}")
            arrays.append(values)
        name, dtype, shape = launch.output
        result = tensor(dtype, shape)
        results.append(result)
        scalars = ", ".join(f"{key} = {value}" for key, value in launch.scalars.items())
        lines += [
            f"%empty{i} = tensor.empty() : {result}",
            f'%r{i} = exec.launch "test" {kernel} ins({", ".join(given)})',
            f"  outs({name} = %empty{i} : {result}) scalars() constants {{{scalars}}} -> {result}",
        ]
    types = ", ".join(results)
    program = [
        *("kernel." + text.replace(" ", f" {name} ", 1) for text, name in kernels.items()),
        f"func.func @main({', '.join(parameters)}) -> ({types}) attributes {{spmd.per_device}} {{",
        *lines,
        f"return {', '.join(f'%r{i}' for i in range(len(results)))} : {types}",
        "}",
    ]
    return machine.run(machine.compile("\n".join(program), *options), arrays, len(results)).results


def test_delta(machine):
    random = np.random.default_rng(0)
    launches, expected = [], []
    for dtype, shape, has_dlse in [
        ("f32", (2, 67, 3, 64), False),
        ("f32", (1, 5, 1, 1), True),
        ("f32", (3, 2, 2, 301), True),
        ("bf16", (2, 9, 5, 40), True),
        ("f16", (1, 33, 2, 19), False),
    ]:
        batch, queries, heads, width = shape
        inputs = {name: (dtype, random_normal(random, dtype, shape)) for name in ("out", "dout")}
        delta = np.einsum("bqhd,bqhd->bhq", *(np.float64(x) for _, x in inputs.values()))
        if has_dlse:
            inputs["dlse"] = ("f32", random_normal(random, "f32", delta.shape))
            delta -= inputs["dlse"][1]
        expected.append(delta)
        launches.append(
            Launch(
                f"delta {{type = {dtype}{', dlse' * has_dlse}}}",
                inputs,
                ("delta", "f32", delta.shape),
                {"batch": batch, "queries": queries, "heads": heads, "value_size": width},
            )
        )
    for actual, delta in zip(run(machine, launches), expected, strict=True):
        np.testing.assert_allclose(
            actual, delta, rtol=0, atol=2 * EPSILON["f32"] * abs(delta).max()
        )


def elementwise(body, result, count, **inputs):
    arguments = ", ".join(f"%{name}: {dtype}" for name, (dtype, _) in inputs.items())
    function = f"function {{ ^bb0({arguments}): {body} kernel.yield %r : {result} }}"
    buffers = ["target", *(f"in{i}" for i in range(len(inputs)))]
    return Launch(
        f'map {{type = {result}, kept = 1, access = "{"c" * len(inputs)}"}} {function}',
        {f"in{i}": value for i, value in enumerate(inputs.values())},
        ("target", result, (count,)),
        {"size0": count, "grain": 4096}
        | {f"{name}_offset": 0 for name in buffers}
        | {f"{name}_stride0": 1 for name in buffers},
    )


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_elementwise(machine, dtype):
    random = np.random.default_rng(0)
    # Several tasks or blocks, and a tail.
    count = 40_003
    wide = random_normal(random, "f32", (count,))
    wide[:6] = [np.inf, -np.inf, np.nan, 1e-7, 7e4, -0.0]
    x, y = round_to(dtype, wide), random_normal(random, dtype, (count,))
    both = {"x": (dtype, x), "y": (dtype, y)}
    cases = [
        (f"%r = arith.constant 1.5 : {dtype}", dtype, {}, np.full(count, 1.5)),
        (f"%r = arith.truncf %w : f32 to {dtype}", dtype, {"w": ("f32", wide)}, x),
        (
            f"%e = arith.extf %y : {dtype} to f32 %r = arith.addf %w, %e : f32",
            "f32",
            {"w": ("f32", wide), "y": (dtype, y)},
            wide + y,
        ),
        # Each op rounds.
        (
            f"%p = arith.mulf %x, %y : {dtype} %r = arith.subf %p, %y : {dtype}",
            dtype,
            both,
            round_to(dtype, round_to(dtype, x * y) - y),
        ),
    ]
    launches = [elementwise(body, result, count, **inputs) for body, result, inputs, _ in cases]
    for actual, (body, *_, expected) in zip(run(machine, launches), cases, strict=True):
        np.testing.assert_array_equal(actual, expected, err_msg=body)


NARROW_OPS = {
    "arith.addf %x, %y": np.add,
    "arith.divf %x, %y": np.divide,
    "arith.maxnumf %x, %y": np.fmax,
    "arith.minimumf %x, %y": np.minimum,
    "arith.select %less, %x, %y": lambda x, y: np.where(x < y, x, y),
    "arith.negf %x": lambda x, _: -x,
    "math.absf %x": lambda x, _: abs(x),
    "math.sqrt %x": lambda x, _: np.sqrt(x),
    "math.floor %x": lambda x, _: np.floor(x),
}


def check_narrow_ops(machine, dtype, *options):
    """LLVM may turn these back into ops on 16 bits, which a target can lack."""
    random = np.random.default_rng(0)
    x, y = (random_normal(random, dtype, (37,)) for _ in "xy")
    x[:3] = [np.nan, np.inf, 0]
    less = f"%less = arith.cmpf olt, %x, %y : {dtype}"
    launches = [
        elementwise(f"{less} %r = {op} : {dtype}", dtype, x.size, x=(dtype, x), y=(dtype, y))
        for op in NARROW_OPS
    ]
    with np.errstate(invalid="ignore"):
        for actual, op in zip(run(machine, launches, *options), NARROW_OPS, strict=True):
            np.testing.assert_array_equal(actual, round_to(dtype, NARROW_OPS[op](x, y)), err_msg=op)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_ops_on_narrow_floats(machine, dtype):
    check_narrow_ops(machine, dtype)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_ops_on_narrow_floats_need_no_extension(cpu, dtype):
    check_narrow_ops(cpu, dtype, "--cpu=x86-64")


def test_fold_is_the_transpose_of_spread(machine):
    random = np.random.default_rng(0)
    names = ["kv_heads", "pieces", "width", "heads_per_piece", "group", "head_offset"]
    launches, expected = [], []
    # Shared heads; groups that straddle pieces, clamped at each end; heads that no piece reads.
    for *sizes, kv_head_offset, inner in [
        (2, 4, 1, 2, 4, 0, 0, 64),
        (3, 5, 2, 2, 3, 0, 0, 19),
        (2, 3, 3, 4, 3, 2, 1, 150),
        (5, 2, 1, 1, 2, 4, 0, 1),
        (1, 3, 2, 1, 8, 0, 0, 33),
    ]:
        heads, pieces, width, heads_per_piece, group, head_offset = sizes
        source = random_normal(random, "f32", (7, pieces, width, inner))
        target = np.zeros((7, heads, inner), np.float32)
        for piece, place in np.ndindex(pieces, width):
            head = (head_offset + piece * heads_per_piece) // group - kv_head_offset + place
            target[:, np.clip(head, 0, heads - 1)] += source[:, piece, place]
        expected.append(target)
        scalars = dict(zip(names, sizes, strict=True), kv_head_offset=kv_head_offset)
        launches.append(
            Launch(
                "fold {}",
                {"source": ("f32", source)},
                ("target", "f32", target.shape),
                {**scalars, "outer": 7, "inner": inner},
            )
        )
    for actual, target in zip(run(machine, launches), expected, strict=True):
        np.testing.assert_array_equal(actual, target)


@pytest.mark.parametrize("has_sinks", [False, True])
def test_head_sums(machine, has_sinks):
    random = np.random.default_rng(0)
    shape = batch, heads, tokens = 3, 4, 77
    total = 11
    launches, expected = [], []
    for offset, real_batch, real_heads, rows in [
        (0, 3, 11, 1),
        (4, 9, 7, 3),
        (8, 2, 3, 3),
        (12, 3, -1, 1),
        (4, -2, 7, 1),
    ]:
        values = random_normal(random, "f32", shape)
        counts = np.zeros(shape, bool)
        counts[: max(real_batch, 0), : max(real_heads, 0)] = True
        inputs, terms = {"values": ("f32", values)}, np.float64(values)
        scalars = {"batch": batch, "heads": heads, "tokens": tokens, "total_heads": total}
        scalars |= {"head_offset": offset, "real_batch": real_batch, "real_heads": real_heads}
        if has_sinks:
            sinks = random_normal(random, "f32", (total,))
            sinks[1] = -np.inf
            own = sinks[np.minimum(offset + np.arange(heads), total - 1), None]
            # Some queries see no key.
            scores = np.where(random.random(shape) < 0.2, -np.inf, random.normal(size=shape))
            lse = np.float32(np.logaddexp(own, scores))
            tags = random.integers(-1, 3, (rows, 3, tokens), np.int32)
            counts &= (tags[:, 2:] >= 0) & (lse > -np.inf)
            terms *= -np.exp(own - np.where(counts, np.float64(lse), np.inf))
            inputs |= {"sinks": ("f32", sinks), "lse": ("f32", lse), "tags": ("i32", tags)}
            scalars["tag_rows"] = rows
        values[~counts] = np.nan
        sums = np.zeros(offset + heads + total)
        sums[offset : offset + heads] = np.where(counts, terms, 0).sum((0, 2))
        expected.append(sums[:total])
        declaration = "head_sums {sinks}" if has_sinks else "head_sums {}"
        launches.append(Launch(declaration, inputs, ("sums", "f32", (total,)), scalars))
    for actual, sums in zip(run(machine, launches), expected, strict=True):
        np.testing.assert_allclose(actual, sums, rtol=0, atol=5e-7 * abs(sums).max())
        np.testing.assert_array_equal(actual == 0, sums == 0)
