"""A tensor survives the move from any sharding to any other."""

import random

import numpy as np
import pytest

from harness.program import ORDERS

# Each mesh with the axes, and factors of axes, that may be used together.
MESHES = {
    '"a"=2, "b"=3': ['"a"', '"b"'],
    '"a"=2, "b"=4': ['"a"', '"b":(1)2', '"b":(2)2'],
    '"a"=2, "b"=2, "c"=2': ['"a"', '"b"', '"c"'],
    '"a"=6': ['"a"'],
    '"a"=2, "b"=1, "c"=2, "d"=3': ['"a"', '"b"', '"c"', '"d"'],
}


def random_sharding(rng, axes, rank):
    dims = [[] for _ in range(rank)]
    for axis in rng.sample(axes, rng.randint(0, len(axes))):
        rng.choice(dims).append(axis)
    orders = rng.choices(ORDERS, weights=(3, 1, 1), k=rank)
    text = ", ".join(f"{{{', '.join(d)} {o}}}" for d, o in zip(dims, orders, strict=True))
    return f"{{spmd.sharding = #spmd.sharding<@mesh, [{text}]>}}"


@pytest.mark.parametrize("mesh", MESHES)
def test_random_pairs_of_shardings(machine, mesh):
    rng = random.Random(mesh)
    shapes = [rng.choices((1, 2, 5, 12, 13, 24, 32, 72), k=rng.randint(1, 3)) for _ in range(60)]
    types = [f"tensor<{'x'.join(map(str, shape))}xf32>" for shape in shapes]
    names = [f"%x{i}" for i in range(len(shapes))]

    def ports():
        shardings = (random_sharding(rng, MESHES[mesh], len(shape)) for shape in shapes)
        return [f"{t} {sharding}" for t, sharding in zip(types, shardings, strict=True)]

    arguments = ", ".join(f"{name}: {port}" for name, port in zip(names, ports(), strict=True))
    program = f"""
        spmd.mesh @mesh = <[{mesh}]>
        func.func @main({arguments}) -> ({", ".join(ports())}) {{
          return {", ".join(names)} : {", ".join(types)}
        }}"""
    inputs = [np.arange(1, np.prod(s) + 1, dtype=np.float32).reshape(s) for s in shapes]
    run = machine.run(machine.compile(program), inputs, len(inputs))
    for given, result in zip(inputs, run.results, strict=True):
        np.testing.assert_array_equal(result, given)
