"""Random meshes of up to 128 devices, and random shardings on them."""

import math
import random
from collections.abc import Sequence

from harness.program import ORDERS, Sharding, Split

Mesh = dict[str, int]
MOST_DEVICES = 128
_AXIS_SIZES = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 10, 12, 16, 24, 32, 60, 64, 128)


def large_mesh(rng: random.Random, most: int = MOST_DEVICES) -> Mesh:
    """Of one to four axes, not all of one size, and over a sixth of `most` devices."""
    names = "abcd"[: rng.choice([1, 2, 2, 2, 3, 3, 3, 4, 4])]
    while True:
        sizes = rng.choices(_AXIS_SIZES, k=len(names))
        if most // 6 < math.prod(sizes) <= most and (len(names) == 1 or len(set(sizes)) > 1):
            return dict(zip(names, sizes, strict=True))


def device_count(split: Split, mesh: Mesh) -> int:
    return math.prod(mesh.get(axis) or int(axis.rpartition(")")[2]) for axis in split.axes)


def _factored_axes(rng: random.Random, mesh: Mesh) -> list[str]:
    """The mesh's axes, with some cut into factors such as `a:(2)3`."""
    axes = []
    for name, size in mesh.items():
        major = 1
        if size == 1 or rng.random() < 0.65:
            axes.append(name)
            continue
        while major < size:
            factor = rng.choice([n for n in range(2, size + 1) if size // major % n == 0])
            axes.append(f"{name}:({major}){factor}")
            major *= factor
    return axes


def random_sharding(
    rng: random.Random, mesh: Mesh, weights: Sequence[float], factored: bool = True
) -> Sharding:
    """Gives each axis, or factor of one, to one dimension or, with the last weight, to none."""
    dims: list[list[str]] = [[] for _ in weights]
    axes = _factored_axes(rng, mesh) if factored else list(mesh)
    for axis in rng.sample(axes, len(axes)):
        rng.choices(dims, weights)[0].append(axis)
    return tuple(Split(tuple(names), rng.choice(ORDERS)) for names in dims[:-1])
